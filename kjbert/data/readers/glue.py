"""Reads a GLUE task, from TSV files or from TensorFlow Datasets."""

import functools
import logging
from collections.abc import Iterator

import numpy as np

from kjbert.data.checks.texts import token_findings
from kjbert.data.glue.tasks import find_task
from kjbert.data.glue.tsv import Row, find_file, parse_label, read_tsv
from kjbert.data.readers.reader import TABLE_FLAGS, Reader, ReadRequest, Source, Split
from kjbert.data.rows import TextRows
from kjbert.data.tfds import rows as tfds
from kjbert.data.tfrecord.file import expand_paths
from kjbert.errors import InputError
from kjbert.tasks import PooledTask

log = logging.getLogger(__name__)

LazyRows = tuple[str, Iterator[Row]]  # the name of their source, and the rows, not yet read


class GlueReader(Reader):
    """Reads the splits of --task_name. A split's own path flag replaces the task's file."""

    reads = "a GLUE task"
    unused_flags = (*TABLE_FLAGS, "tfds_name", "input_meta_data_path")

    def __init__(self, request: ReadRequest) -> None:
        self._settings, self.tokenizer = request.settings, request.tokenizer()
        self._glue = find_task(request.task_name or "")
        if not self._settings.eval_dataset_path:
            self.eval_keys = [key for key in self._glue.splits if key.startswith("eval")]

    def task(self) -> PooledTask:
        return self._glue.task(self.tokenizer.max_seq_length, self.tokenizer.truncation)

    def find(self, key: str) -> Source:
        # Predictions are matched to their rows by position, so those can lose none.
        rows = self._rows(key, skip=self._settings.skip_bad_rows and key != "test")
        return functools.partial(self._read, key, *rows)

    def _rows(self, key: str, skip: bool) -> LazyRows:
        settings, glue, split = self._settings, self._glue, self._glue.splits[key]

        def tsv(files: list[str]) -> Iterator[Row]:
            for file in files:
                yield from read_tsv(file, glue, split.layout, skip, settings.encoding)

        if given := getattr(settings, f"{key}_dataset_path", None):
            return given, tsv(expand_paths(given, f"{key}_dataset_path"))
        if settings.data_dir:
            try:
                path = find_file(glue, settings.data_dir, split.file)
                return path, tsv([path])
            except InputError:
                if key != "test":
                    raise
        elif key != "test" or not settings.eval_dataset_path:
            return self._tfds_rows(key)
        origin, rows = self._rows("eval", skip)
        log.info("There is no test set, so the predictions are for %s.", origin)
        return origin, rows

    def _tfds_rows(self, key: str) -> LazyRows:
        glue, folder = self._glue, self._settings.tfds_data_dir
        if not glue.tfds_texts:
            raise InputError(
                f"--task_name={glue.name} is read from files only. Set --data_dir to the folder "
                f"that holds {glue.splits[key].file}."
            )
        name, split = f"glue/{glue.name}", glue.splits[key].tfds_name
        origin = f"{name} ({split}) in TensorFlow Datasets"

        def rows() -> Iterator[Row]:
            for number, row in enumerate(tfds.read_tfds_rows(name, folder, split), 1):
                try:
                    label = None if key == "test" else parse_label(str(row["label"]), glue)
                    yield tuple(str(row[feature]) for feature in glue.tfds_texts), label
                except (KeyError, ValueError) as problem:
                    raise InputError(
                        f"{origin}, row {number} does not fit the task: {problem}. "
                        "Check --tfds_data_dir, or give GLUE's own files with --data_dir."
                    ) from None

        return origin, rows()

    def _read(self, key: str, origin: str, rows: Iterator[Row], labelled: bool) -> Split:
        """Tokenize rows as a stream, keeping only the validation texts, which the report shows."""
        labels, kept, blank = [], [], []

        def texts() -> Iterator[tuple[str, ...]]:
            for number, (row_texts, label) in enumerate(rows, 1):
                if not all(map(str.strip, row_texts)):
                    blank.append(number)
                if key == "eval":
                    kept.append(row_texts)
                labels.append(label)
                yield row_texts

        encoded = self.tokenizer.encode(texts())
        if not labels:
            raise InputError(f"{origin} has no examples. Check --data_dir and the file.")
        share = f"{encoded.truncated / len(labels):.1%}"
        cut = f"{encoded.truncated:,} ({share})" if encoded.truncated else "none"
        size, length = f"{len(labels):,}", self.tokenizer.max_seq_length
        log.info("Read %s examples from %s; %s cut to %d tokens.", size, origin, cut, length)
        if blank:
            message = "%d of them have an empty text, and are kept. The first is example %d."
            log.warning(message, len(blank), blank[0])
        label_array: np.ndarray | None = (
            np.array(labels, self.task().label_dtype) if labelled else None
        )
        findings = token_findings(origin, encoded, self.tokenizer)
        return Split(origin, label_array, TextRows(kept), encoded.examples, findings)
