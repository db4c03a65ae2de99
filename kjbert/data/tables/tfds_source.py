"""A split of a TensorFlow Datasets text set, as a table."""

from contextlib import nullcontext

from kjbert.config.settings import DataSettings
from kjbert.data import tfds
from kjbert.data.tables.records import table_from_records
from kjbert.data.tables.splits import Source
from kjbert.data.tables.table import Table
from kjbert.errors import InputError
from kjbert.wording import listing

# A test split is never validated on: that would spend it on choosing the model.
_PREFIXES = {"train": ("train",), "eval": ("validation", "dev", "val"), "test": ("test",)}


def tfds_source(settings: DataSettings, role: str) -> Source | None:
    """The split that serves as "train", "eval" or "test", if the set has one."""
    name, folder = settings.tfds_name or "", settings.tfds_data_dir
    splits = sorted(tfds.tfds_splits(name, folder))
    split = next((s for prefix in _PREFIXES[role] for s in splits if s.startswith(prefix)), None)
    if split is None:
        if role == "train":
            raise InputError(
                f"--tfds_name={name} has no training split, only {listing(splits)}. Choose "
                "another set."
            )
        return None
    classes = tfds.tfds_label_names(name, folder)
    key = settings.label_column or (next(iter(classes)) if len(classes) == 1 else "label")
    opener = [lambda _: nullcontext(tfds_table(name, folder, split))]
    return Source(f"{name} ({split})", opener, classes.get(key, ()))


def tfds_table(name: str, folder: str | None, split: str) -> Table:
    rows = enumerate(tfds.read_tfds_rows(name, folder, split), 1)
    records = ((number, row, None) for number, row in rows)
    return table_from_records(f"{name} ({split})", records, "record")
