"""Reads a text data set of TensorFlow Datasets (TFDS), each split as a table."""

from functools import cached_property

from kjbert.data.readers.table import TableReader, Tables
from kjbert.data.tables.formats.records import table_from_records
from kjbert.data.tables.table import Table
from kjbert.data.tfds import rows as tfds
from kjbert.errors import InputError
from kjbert.wording import listing

# A test split is never validated on: that would spend it on choosing the model.
_PREFIXES = {"train": ("train",), "eval": ("validation", "dev", "val"), "test": ("test",)}


class TfdsReader(TableReader):
    """Reads --tfds_name. A split's own path flag replaces the data set's split."""

    reads = "--tfds_name"
    unused_flags = ("train_dataset_path", "input_meta_data_path", "data_dir")

    def _has(self, key: str) -> bool:
        return super()._has(key) or self._split(key) is not None

    def _tables(self, key: str) -> Tables:
        if super()._has(key):
            return super()._tables(key)
        name, folder = self._settings.tfds_name or "", self._settings.tfds_data_dir
        split, classes = self._split(key) or "", tfds.tfds_label_names(name, folder)
        only = next(iter(classes)) if len(classes) == 1 else "label"
        order = classes.get(self._settings.label_column or only, ())
        return Tables(f"{name} ({split})", lambda _: [tfds_table(name, folder, split)], order)

    @cached_property
    def _splits(self) -> list[str]:
        name = self._settings.tfds_name or ""
        return sorted(tfds.tfds_splits(name, self._settings.tfds_data_dir))

    def _split(self, key: str) -> str | None:
        matches = [s for prefix in _PREFIXES[key] for s in self._splits if s.startswith(prefix)]
        if not matches and key == "train":
            raise InputError(
                f"--tfds_name={self._settings.tfds_name} has no training split, only "
                f"{listing(self._splits)}. Choose another set."
            )
        return matches[0] if matches else None


def tfds_table(name: str, folder: str | None, split: str) -> Table:
    """Open one split of a TFDS data set as a table."""
    rows = enumerate(tfds.read_tfds_rows(name, folder, split), 1)
    records = ((number, row, None) for number, row in rows)
    return table_from_records(f"{name} ({split})", records, "record")
