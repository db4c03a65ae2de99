"""Writes a job's examples as TFRecords, with their metadata."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator

import numpy as np

from kjbert.data.examples import Examples, JobData
from kjbert.data.tfrecord.file import frame_records
from kjbert.data.tfrecord.metadata import describe
from kjbert.data.tfrecord.tf_example import encode_example
from kjbert.errors import InputError
from kjbert.storage.folder import Folder

log = logging.getLogger(__name__)

_METADATA = "meta_data"
_FILES = {key: f"{key}.tf_record" for key in ("train", "eval", "eval_mismatched", "test")}


def check_output(output_dir: str, overwrite: bool) -> None:
    """Refuse a folder that cannot be written, or where files would be lost."""
    folder = Folder(output_dir)
    for name in (_METADATA, *_FILES.values()):
        if not overwrite and folder.exists(name):
            raise InputError(
                f"{folder.url(name)} exists. Give another --output_dir, or pass --overwrite."
            )
    folder.check_writable()


def write_job_records(data: JobData, output_dir: str) -> None:
    """Write a file for each split. The metadata comes last, so it marks a complete set."""
    if data.task.per_token:
        raise InputError(
            f"Model Garden's records hold one label a row, and the data is {data.task.problem_type}"
            ". Give `kjbert train` the files themselves."
        )
    if data.task.several_labels:
        raise InputError(
            "Model Garden's records hold one label each, so multi-label data cannot be written. "
            "Train on the table itself, with --train_dataset_path."
        )
    folder, metadata = Folder(output_dir), describe(data)
    folder.remove(_METADATA)
    for key, name in _FILES.items():
        examples = data.splits.get(key)
        if examples is None:
            folder.remove(name)  # of an earlier set, which the new metadata does not describe
            continue
        # Model Garden reads the same features from every split.
        if examples.labels is None:
            zeros: np.ndarray = np.zeros(len(examples), data.task.label_dtype)
            examples = dataclasses.replace(examples, labels=zeros)
        if examples.weights is None and metadata["has_sample_weights"]:
            examples = dataclasses.replace(examples, weights=np.ones(len(examples), np.float32))
        folder.write_chunks(name, frame_records(encode_records(examples, data.task.max_seq_length)))
        log.info("Wrote %s records to %s.", f"{len(examples):,}", folder.url(name))
    folder.write_text(_METADATA, json.dumps(metadata, indent=4) + "\n")
    log.info("Wrote %s.", folder.url(_METADATA))


def encode_records(examples: Examples, length: int) -> Iterator[bytes]:
    """Yield one record for each example, padded to `length`, as Model Garden writes them."""
    for i, (start, end) in enumerate(itertools.pairwise(examples.offsets.tolist())):
        padded = np.zeros((3, length), np.int64)
        padded[0, : end - start] = examples.token_ids[start:end]
        padded[1, : end - start] = 1
        padded[2, : end - start] = examples.segment_ids[start:end]
        features = dict(zip(("input_ids", "input_mask", "segment_ids"), padded, strict=True))
        if examples.labels is not None:
            features["label_ids"] = examples.labels[i : i + 1]
        if examples.weights is not None:
            features["weight"] = examples.weights[i : i + 1]
        yield encode_example({**features, "is_real_example": np.ones(1, np.int64)})
