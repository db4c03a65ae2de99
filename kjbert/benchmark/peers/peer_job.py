"""What the peers' scripts share: the job's description, its rows, scores and progress lines."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def read_job() -> dict[str, Any]:
    """Return the job in the script's argument. Without one, exit: the imports have worked."""
    if len(sys.argv) < 2:
        sys.exit(0)
    return json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))


def trainer_arguments(job: dict[str, Any]) -> dict[str, Any]:
    """Return the job's settings as keywords of transformers' `TrainingArguments`."""
    same = "learning_rate", "warmup_steps", "weight_decay", "max_grad_norm", "seed"
    return {name: job[name] for name in same} | {
        "output_dir": job["output"],
        "use_cpu": True,
        "bf16": job["precision"] == "bfloat16",
        "max_steps": job["steps"],
        "per_device_train_batch_size": job["train_batch_size"],
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def read_rows(path: str) -> tuple[list[list[str]], list[Any]]:
    """Return the one or two columns of text, and the labels."""
    with open(path, encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    columns = [list(column) for column in zip(*(row["texts"] for row in rows), strict=True)]
    return columns, [row.get("label") for row in rows]


def scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return Pearson's r for one output, and otherwise the accuracy, with MCC for two classes."""
    if logits.ndim == 1 or logits.shape[1] == 1:
        return {"pearson": _correlation(logits.ravel(), labels.ravel())}
    predicted = logits.argmax(axis=1)
    result = {"accuracy": float(np.mean(predicted == labels))}
    if logits.shape[1] == 2:
        result["mcc"] = _correlation(predicted, labels)
    return result


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if a.std() and b.std() else 0.0


class ProgressFile:
    """Appends lines like those of kjbert's history.jsonl, without buffering."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a", encoding="utf-8", buffering=1)  # noqa: SIM115

    def write(self, **line: Any) -> None:
        """Append the keyword arguments as one JSON object."""
        self._file.write(json.dumps(line) + "\n")
