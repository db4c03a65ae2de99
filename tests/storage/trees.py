from pathlib import Path

from kjbert.storage import bucket


def files_under(path):
    """Every file under a folder on a disk or in a bucket, hidden ones too, with its content."""
    path = str(path)
    if path.startswith("gs://"):
        return {n: bucket.read(f"{path}/{n}") for n in bucket.listing(path, recursive=True).files}
    files = [file for file in Path(path).rglob("*") if file.is_file()]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}
