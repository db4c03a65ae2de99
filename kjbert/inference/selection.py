"""What is kept of each prediction, for the command, the Python API and the server."""

import functools
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from kjbert.data.passages import encode_rows
from kjbert.data.tokenizers.tokenizer import Encoded
from kjbert.errors import InputError
from kjbert.inference.files.writers import TRUNCATED, Record, mark_truncated
from kjbert.inference.predictor import Predictor
from kjbert.tasks import Task


@dataclass(frozen=True)
class Selection:
    """A `Layout` of predictions."""

    task: Task
    top_k: int | None = None
    min_confidence: float | None = None

    @classmethod
    def of(
        cls, task: Task, top_k: int | None, min_confidence: float | None, flags: Mapping[str, Any]
    ) -> "Selection":
        """Refuses what does not fit the task. `flags` replace its own."""
        task.check_predicts()
        k, least = top_k, min_confidence
        if k is not None and not (isinstance(k, Integral) and k >= 1):
            raise InputError(f"top_k={k!r}, but it must be a whole number, 1 or more.")
        if least is not None and not (isinstance(least, Real) and 0 <= least <= 1):
            raise InputError(f"min_confidence={least!r}, but it must be a number from 0 to 1.")
        unfit = [*flags.keys() - task.own_flags]
        if k is not None and not task.has_probabilities:
            unfit.append("top_k")
        if least is not None and not task.has_confidence:
            unfit.append("min_confidence")
        if unfit:
            raise InputError(
                f"{unfit[0]} has no meaning for a model that predicts {task.description}. "
                "Leave it out."
            )
        if flags:
            task = task.fitted("", (), flags)
        return cls(task, k and min(k, len(task.labels)), least)

    def predict(
        self, model: Predictor, texts: Sequence[tuple[str, ...]], halved: bool = False
    ) -> list[Record]:
        encoded = encode_rows(self.task, model.tokenizer, texts)
        return self.records(model.logits(encoded.examples, halved), encoded)

    def records(self, logits: np.ndarray, encoded: Encoded) -> list[Record]:
        predictions = self.task.predictions(logits, encoded.examples.labels)
        return mark_truncated(list(map(self._selected, predictions)), encoded)

    @property
    def keys(self) -> list[str]:
        return [
            *self.task.prediction_fields,
            *["probabilities"] * self.task.has_probabilities,
            *self._added,
        ]

    @functools.cached_property
    def columns(self) -> list[str]:
        shares = [f"probability_{name}" for name in self.task.labels if self.task.has_probabilities]
        if self.top_k:
            ranks = range(1, self.top_k + 1)
            shares = [f"top_{rank}{part}" for rank in ranks for part in ("", "_probability")]
        return [*self.task.prediction_fields, *shares, *self._added]

    def cells(self, record: Record) -> list[Any]:
        shares = record.get("probabilities", {})
        return [
            *(record[key] for key in self.task.prediction_fields),
            *(
                (cell for pair in shares.items() for cell in pair)
                if self.top_k
                else shares.values()
            ),
            *(record.get(key, False) for key in self._added),
        ]

    @functools.cached_property
    def _added(self) -> list[str]:
        added = ["confidence"] * self.task.has_probabilities
        if not self.task.abstains:  # a tagger reads every word, and never abstains
            return added
        return added + ["abstained"] * (self.min_confidence is not None) + [TRUNCATED]

    def _selected(self, record: Record) -> Record:
        if self.top_k:
            shares = record["probabilities"]
            best = heapq.nlargest(self.top_k, shares, key=shares.__getitem__)
            record["probabilities"] = {name: shares[name] for name in best}
        if self.min_confidence is None:
            return record
        return self.task.if_confident(record, self.min_confidence)
