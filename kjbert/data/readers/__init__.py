"""Chooses the reader for a job's data. A new reader is a file here and a row in `READERS`."""

import os
import pkgutil
from collections.abc import Callable

from kjbert.config.settings import DataSettings
from kjbert.data.readers.reader import Reader, ReadRequest
from kjbert.data.tfrecord.file import expand_paths, is_tfrecord
from kjbert.errors import InputError


def _gives_records(request: ReadRequest) -> bool:
    given = request.paths
    files = {flag: path for flag, path in given.items() if isinstance(path, str) and path != "-"}
    records = [flag for flag, path in files.items() if is_tfrecord(expand_paths(path, flag)[0])]
    other = next((flag for flag in given if flag not in records), None)
    if other and records:
        raise InputError(
            f"--{records[0]} is a TFRecord file, but --{other}={given[other]} is not one, "
            "or is damaged at its start. Give all the data as TFRecords, or all of it as text."
        )
    if other and request.settings.input_meta_data_path:
        raise InputError(
            f"--input_meta_data_path describes TFRecords, but {given[other]} is not a TFRecord "
            "file, or is damaged at its start. Check the file; a table of text needs no metadata."
        )
    return bool(records)


# Each reader, and a test of whether the data is for it. Only the first that passes is imported.
READERS: dict[str, Callable[[ReadRequest], object]] = {
    "records:RecordReader": _gives_records,
    "glue:GlueReader": lambda request: request.task_name,
    "tfds:TfdsReader": lambda request: request.settings.tfds_name,
    "table:TableReader": lambda request: request.paths,
}


def open_reader(request: ReadRequest) -> Reader:
    """Return the reader for the data that the flags name, and refuse flags that it cannot use."""
    for name, fits in READERS.items():
        if fits(request):
            reader = pkgutil.resolve_name(f"{__name__}.{name}")
            _refuse_unused_flags(request.settings, reader)
            return reader(request)
    if request.settings.data_dir:
        raise InputError("--data_dir needs --task_name, such as --task_name=rte.")
    raise InputError(
        "There is no data. Give --task_name for a GLUE task, --train_dataset_path and "
        "--eval_dataset_path for tables or TFRecords, or --tfds_name."
    )


def _refuse_unused_flags(settings: DataSettings, reader: type[Reader]) -> None:
    # --data_dir defaults to $GLUE_DIR, which the user did not ask for in this job.
    defaults = vars(DataSettings(data_dir=os.path.expanduser(os.getenv("GLUE_DIR", ""))))
    for flag in reader.unused_flags:
        # A --validation_fraction of 0, which --num_folds implies, holds for every reader.
        if getattr(settings, flag) not in (defaults[flag], None, "", 0):
            raise InputError(
                f"--{flag} has no effect when the data is {reader.reads}. Leave it out."
            )
    if settings.data_dir and settings.tfds_data_dir:
        raise InputError("--data_dir and --tfds_data_dir both say where the data is. Give one.")
