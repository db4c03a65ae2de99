"""Reads and writes Model Garden's JSON description of a set of TFRecords, with label names."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

from kjbert import formats
from kjbert.data.examples import JobData
from kjbert.data.glue.tasks import lookup_task
from kjbert.data.tfrecord.examples import MAX_LABELS
from kjbert.errors import InputError
from kjbert.storage import paths

_LARGEST_FILE = 1 << 24


@dataclass(frozen=True)
class Metadata:
    """The validated content of a metadata file."""

    path: str
    max_seq_length: int
    sizes: dict[str, int]  # by split, "train" and "eval", where given
    num_labels: int  # 1: regression
    label_type: str | None
    has_sample_weights: bool
    processor_type: str
    # Only `kjbert prepare` writes these.
    labels: tuple[str, ...]
    task_name: str | None
    truncation: str
    num_texts: int | None


def describe(data: JobData) -> dict[str, Any]:
    """Return the metadata for records written from `data`."""
    task, glue = data.task, lookup_task(data.task.name)
    is_regression = not task.labels
    return {
        "task_type": "bert_regression" if is_regression else "bert_classification",
        "processor_type": glue.folder.upper() if glue else "kjbert",
        "max_seq_length": task.max_seq_length,
        **{f"{key}_data_size": len(examples) for key, examples in data.splits.items()},
        "num_labels": task.num_outputs,
        "label_type": "float" if is_regression else "int",
        "has_sample_weights": data.train is not None and data.train.weights is not None,
        "format_version": formats.RECORDS_METADATA.version,
        "labels": list(task.labels),
        "task_name": task.name,
        "truncation": task.truncation,
        "num_texts": task.num_texts,
    }


def read_metadata(path: str) -> Metadata:
    fields = _read_json(path)

    def refuse(key: str, wanted: str) -> NoReturn:
        found = f"is {json.dumps(fields[key])[:60]}" if key in fields else "is missing"
        raise InputError(
            f"{path}: {key} {found}, but must be {wanted}. Fix the file, or leave "
            "--input_meta_data_path out to have the records inspected."
        )

    def integer(key: str, default: int | None, minimum: int = 1, maximum: int = 1 << 40) -> int:
        value = default if fields.get(key) is None else fields[key]
        if isinstance(value, bool) or not isinstance(value, int | float):
            refuse(key, "a whole number")
        if not minimum <= value <= maximum or value != int(value):
            refuse(key, f"a whole number from {minimum} to {maximum:,}")
        return int(value)

    def choice(key: str, options: tuple[Any, ...], default: Any = None) -> Any:
        if fields.get(key) is not None and fields[key] not in options:
            refuse(key, " or ".join(map(json.dumps, options)))
        return default if fields.get(key) is None else fields[key]

    formats.RECORDS_METADATA.check(integer("format_version", 1), path)
    choice("task_type", ("bert_classification", "bert_regression"))
    num_labels = integer("num_labels", 1, maximum=MAX_LABELS)
    kjbert_fields = fields if "format_version" in fields else {}
    labels = kjbert_fields.get("labels") or []
    are_names = isinstance(labels, list) and all(isinstance(name, str) for name in labels)
    if labels and not (are_names and len(labels) == len(set(labels)) == num_labels):
        refuse("labels", f"a list of {num_labels} different names")
    return Metadata(
        path=path,
        max_seq_length=integer("max_seq_length", None),
        sizes={
            split: integer(f"{split}_data_size", None, minimum=0)
            for split in ("train", "eval")
            if fields.get(f"{split}_data_size") is not None
        },
        num_labels=num_labels,
        label_type=choice("label_type", ("int", "float")),
        has_sample_weights=bool(choice("has_sample_weights", (True, False))),
        processor_type=str(fields.get("processor_type") or ""),
        labels=tuple(labels),
        task_name=str(kjbert_fields["task_name"]) if kjbert_fields.get("task_name") else None,
        truncation=choice("truncation", ("head", "head_tail"), "head") if kjbert_fields else "head",
        num_texts=choice("num_texts", (1, 2)) if kjbert_fields else None,
    )


def _read_json(path: str) -> dict[str, Any]:
    remedy = "Give --input_meta_data_path the JSON file that was written with the records."
    try:
        with open(paths.local(path), "rb") as file:
            fields = json.loads(file.read(_LARGEST_FILE))  # detects UTF-16 and a BOM
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). {remedy}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}). {remedy}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is not JSON text. {remedy}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not a JSON object. {remedy}")
    return fields
