"""Reads TFRecords, and checks that the flags, the metadata and the files agree."""

import dataclasses
import functools
import logging

import numpy as np

from kjbert import tasks
from kjbert.config.settings import DataSettings
from kjbert.data.glue.tasks import GlueTask, find_task, lookup_task
from kjbert.data.readers.reader import TABLE_FLAGS, Reader, ReadRequest, Source, Split
from kjbert.data.tfrecord.examples import Records, RecordSpec, read_examples
from kjbert.data.tfrecord.file import expand_paths
from kjbert.data.tfrecord.metadata import Metadata, read_metadata
from kjbert.errors import InputError
from kjbert.tasks import Task

log = logging.getLogger(__name__)

_TFDS_NLI_ORDER = ("entailment", "neutral", "contradiction")


class RecordReader(Reader):
    """Reads the splits that the path flags name, all of which are TFRecord files."""

    reads = "TFRecords"
    unused_flags = (
        *TABLE_FLAGS,
        *("tfds_name", "tfds_data_dir", "truncation", "skip_bad_rows", "encoding", "data_dir"),
    )

    def __init__(self, request: ReadRequest) -> None:
        self._settings, self._inherited = request.settings, request.inherited
        path = self._settings.input_meta_data_path
        self._meta = read_metadata(path) if path else None
        self._glue = _named_task(self._settings, self._meta)
        self._expected = _record_spec(request, self._meta, self._glue)
        self._labels: list[np.ndarray] = []  # of each labelled split that was read

    def find(self, key: str) -> Source | None:
        flag = f"{key}_dataset_path"
        if origin := getattr(self._settings, flag):
            return functools.partial(self._read, key, origin, expand_paths(origin, flag))
        if key == "test" and self._settings.eval_dataset_path:
            return None
        other = " To train without validation, pass --do_train." if key == "eval" else ""
        raise InputError(f"The data is TFRecords, so this job needs --{flag} too.{other}")

    def _read(self, key: str, origin: str, files: list[str], labelled: bool) -> Split:
        expected = self._expected
        records = read_examples(files, dataclasses.replace(expected, labelled=labelled))
        if records.length > (positions := expected.architecture.max_position_embeddings):
            raise InputError(
                f"{origin} has records of length {records.length}, but the model has only "
                f"{positions} positions. Write the records with a lower max_seq_length."
            )
        if self._meta:
            _check_against_metadata(records, origin, key, self._meta)
        if expected.length is None:
            self._expected = dataclasses.replace(
                expected, length=records.length, length_source=f"{origin} has"
            )
        _log_records(records, origin)
        labels = records.examples.labels
        if labels is not None:
            labels = labels.astype(np.float32) if expected.num_labels == 1 else labels
            self._labels.append(labels)
        return Split(origin, labels, tokens=records.examples)

    def task(self) -> Task:
        meta, glue, inherited = self._meta, self._glue, self._inherited
        count = self._expected.num_labels or _count_labels(self._labels, self._settings)
        named = glue or inherited
        tokenized_as = meta if meta and (meta.labels or meta.num_texts) else inherited
        task = tasks.numbered(
            count,
            labels=_label_names(count, meta, glue, inherited),
            name=named.name if named else None,
            metrics=named.metrics if named else (),
            max_seq_length=self._expected.length,
            truncation=tokenized_as.truncation if tokenized_as else "head",
            num_texts=glue.num_texts if glue else tokenized_as.num_texts if tokenized_as else None,
        )
        # Records cannot hold several labels, but a model of several can predict on them.
        if inherited and inherited.several_labels and not self._labels:
            return dataclasses.replace(inherited, **vars(task))
        return task


def _named_task(settings: DataSettings, meta: Metadata | None) -> GlueTask | None:
    if not settings.task_name:
        return lookup_task(meta.task_name) if meta else None
    glue = find_task(settings.task_name)
    if meta and (
        (lookup_task(meta.processor_type) or glue) is not glue
        or meta.num_labels != (len(glue.labels) or 1)
    ):
        raise InputError(
            f"--task_name={settings.task_name} does not fit {meta.path}, which has processor_type "
            f"{meta.processor_type!r} and num_labels {meta.num_labels}. Leave --task_name out."
        )
    return glue


def _record_spec(request: ReadRequest, meta: Metadata | None, glue: GlueTask | None) -> RecordSpec:
    settings, architecture, inherited = request.settings, request.architecture, request.inherited
    length, length_source = settings.max_seq_length, "--max_seq_length is"
    if meta:
        if length not in (None, meta.max_seq_length):
            raise InputError(
                f"--max_seq_length={length}, but {meta.path} says {meta.max_seq_length}. "
                "Records keep the length that they were written with: leave the flag out."
            )
        return RecordSpec(
            architecture,
            length=meta.max_seq_length,
            length_source=f"max_seq_length in {meta.path} is",
            num_labels=meta.num_labels,
            labels_source=f"{meta.path} has",
            weighted=meta.has_sample_weights,
        )
    num_labels, source = None, ""
    if glue:
        num_labels, source = len(glue.labels) or 1, f"--task_name={glue.name} has"
    elif inherited:
        num_labels, source = inherited.num_outputs, "the model has"
    elif settings.problem_type and not tasks.TASKS[settings.problem_type].fewest_labels:
        num_labels = 1
    return RecordSpec(architecture, length, length_source, True, num_labels, source)


def _check_against_metadata(records: Records, origin: str, split: str, meta: Metadata) -> None:
    size = meta.sizes.get(split)
    if size not in (None, records.count, len(records.examples)):
        raise InputError(
            f"{origin} has {len(records.examples)} examples, but {split}_data_size in {meta.path} "
            f"is {size}. Check that no file is missing or cut short, or correct the metadata."
        )
    labels = records.examples.labels
    if labels is None:
        return
    stored = "float" if labels.dtype.kind == "f" else "int"
    if meta.label_type not in (None, stored):
        raise InputError(
            f"{origin} has {stored} labels, but label_type in {meta.path} is {meta.label_type}. "
            "Correct the metadata."
        )
    if meta.num_labels == 1 and stored == "int":
        log.warning(
            "%s gives no num_labels above 1, so the labels of %s are taken as scores (regression).",
            *(meta.path, origin),
        )
    if records.has_weights and not meta.has_sample_weights:
        log.warning(
            "The weights in %s are not used, since %s lacks has_sample_weights.", origin, meta.path
        )


def _count_labels(labels: list[np.ndarray], settings: DataSettings) -> int:
    """Count labels without metadata: floats mean regression, and integers run from 0."""
    if not labels:
        raise InputError(
            "The number of labels is not known from the test records or the model. "
            "Give --input_meta_data_path or --task_name."
        )
    if len({part.dtype.kind for part in labels}) > 1:
        raise InputError(
            f"One of {settings.train_dataset_path} and {settings.eval_dataset_path} has integer "
            "labels and the other has floats. Give records of one task."
        )
    if labels[0].dtype.kind == "f":
        return 1
    count = max(int(labels[0].max()) + 1, 2)
    if labels[-1].max() >= count:
        raise InputError(
            f"{settings.eval_dataset_path} has the label {labels[-1].max()}, but the training "
            f"records go up to {labels[0].max()} only. If that is right, give num_labels in "
            "--input_meta_data_path."
        )
    return count


def _label_names(
    count: int, meta: Metadata | None, glue: GlueTask | None, inherited: Task | None
) -> tuple[str, ...]:
    if count == 1:
        return ()
    if meta and meta.labels:
        return meta.labels
    if glue and len(glue.labels) == count:
        # Model Garden's processor for TFDS keeps TFDS's numbers, which differ for MNLI and XNLI.
        from_tfds = meta is not None and meta.processor_type.upper().startswith("TFDS")
        return _TFDS_NLI_ORDER if from_tfds and count == 3 else glue.labels
    if inherited and len(inherited.labels) == count:
        return inherited.labels
    return tuple(map(str, range(count)))


def _log_records(records: Records, origin: str) -> None:
    count = len(records.examples)
    dropped = records.count - count
    filler = f", and dropped {dropped} filler records" if dropped else ""
    full = np.mean(records.examples.lengths == records.length)
    message = "Read %s examples from %s%s; %.1f%% fill all %d tokens."
    log.info(message, f"{count:,}", origin, filler, 100 * full, records.length)
