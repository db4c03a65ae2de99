"""Applies --top_k, --min_confidence and --max_unfamiliarity, wherever a model predicts."""

import functools
import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from kjbert.data.passages import encode_rows
from kjbert.data.tokenizers.tokenizer import Encoded
from kjbert.errors import InputError
from kjbert.inference.explanation import Explainer
from kjbert.inference.files.writers import TRUNCATED, Record, mark_truncated
from kjbert.inference.predictor import Predictor
from kjbert.inference.zero_shot.classifier import ZeroShotClassifier
from kjbert.tasks import Task

UNFAMILIARITY, EXPLANATION = "unfamiliarity", "explanation"


@dataclass(frozen=True)
class Selection:
    """The `OutputLayout` of predictions, which keeps what the caller has asked for."""

    task: Task
    top_k: int | None = None
    min_confidence: float | None = None
    has_unfamiliarity: bool = False  # whether the outputs end in it: see `Predictor.outputs`
    max_unfamiliarity: float | None = None
    explainer: Explainer | None = None

    @classmethod
    def of(
        cls, task: Task, top_k: int | None, min_confidence: float | None, flags: Mapping[str, Any]
    ) -> "Selection":
        """Check the options against the task. `flags` override the task's `flag_names`."""
        task.check_predicts()
        k, minimum = top_k, min_confidence
        if k is not None and not (isinstance(k, Integral) and k >= 1):
            raise InputError(f"top_k={k!r}, but it must be a whole number, 1 or more.")
        if minimum is not None and not (isinstance(minimum, Real) and 0 <= minimum <= 1):
            raise InputError(f"min_confidence={minimum!r}, but it must be a number from 0 to 1.")
        unsupported = [*flags.keys() - task.flag_names]
        if k is not None and not task.has_probabilities:
            unsupported.append("top_k")
        if minimum is not None and not task.has_confidence:
            unsupported.append("min_confidence")
        if unsupported:
            raise InputError(
                f"{unsupported[0]} has no meaning for a model that predicts {task.description}. "
                "Leave it out."
            )
        if flags:
            task = task.with_flags("", (), flags)
        return cls(task, k and min(k, len(task.labels)), minimum)

    def for_model(self, model: Predictor, max_unfamiliarity: float | None) -> "Selection":
        """Return this selection for the `outputs` of `model`, with its unfamiliarity if any."""
        limit, has_it = max_unfamiliarity, model.output_name is not None
        if limit is not None and not (isinstance(limit, Real) and 0 <= limit <= 1):
            raise InputError(f"max_unfamiliarity={limit!r}, but it must be a number from 0 to 1.")
        if limit is not None and not has_it:
            raise InputError(
                "max_unfamiliarity needs a classifier that this version of kjbert has trained on a "
                "table, with the familiarity.safetensors in its folder. Train one, or leave it out."
            )
        return replace(self, has_unfamiliarity=has_it, max_unfamiliarity=limit)

    def explaining(self, model: Predictor | ZeroShotClassifier) -> "Selection":
        """Return this selection with the words that mattered most to `model` in each record."""
        if self.task.per_token:
            raise InputError(
                f"explain has no meaning for a model that predicts {self.task.description}, whose "
                "answer already points to words. Leave it out."
            )
        return replace(self, explainer=Explainer(self.task, model.tokenizer, model.logits))

    def explained(self, records: list[Record], texts: Sequence[tuple[str, ...]]) -> list[Record]:
        """Add to the record of each row of `texts` its explanation, if that was asked for."""
        if self.explainer:
            for record, row in zip(records, texts, strict=True):
                record[EXPLANATION] = self.explainer.explain(row, record)
        return records

    def predict(
        self,
        model: Predictor | ZeroShotClassifier,
        texts: Sequence[tuple[str, ...]],
        halved: bool = False,
    ) -> list[Record]:
        """Tokenize and run rows of one or two texts, and return a record for each."""
        encoded = encode_rows(self.task, model.tokenizer, texts)
        return self.explained(self.records(model.outputs(encoded.examples, halved), encoded), texts)

    def records(self, outputs: np.ndarray, encoded: Encoded) -> list[Record]:
        predictions = self.task.predictions(self.logits_in(outputs), encoded.examples.labels)
        if self.has_unfamiliarity:
            for prediction, share in zip(predictions, outputs[:, -1].tolist(), strict=True):
                prediction[UNFAMILIARITY] = round(share, 4)
        return mark_truncated(list(map(self._selected, predictions)), encoded)

    def logits_in(self, outputs: np.ndarray) -> np.ndarray:
        """Return the columns of `Predictor.outputs` that are logits."""
        return outputs[:, :-1] if self.has_unfamiliarity else outputs

    @property
    def keys(self) -> list[str]:
        probabilities = ["probabilities"] if self.task.has_probabilities else []
        return [*self.task.prediction_fields, *probabilities, *self._extra_keys]

    @functools.cached_property
    def columns(self) -> list[str]:
        labels = self.task.labels if self.task.has_probabilities else ()
        probabilities = [f"probability_{name}" for name in labels]
        if self.top_k:
            ranks = range(1, self.top_k + 1)
            probabilities = [f"top_{rank}{part}" for rank in ranks for part in ("", "_probability")]
        return [*self.task.prediction_fields, *probabilities, *self._extra_keys]

    def cells(self, record: Record) -> list[Any]:
        by_label = record.get("probabilities", {})
        middle = itertools.chain(*by_label.items()) if self.top_k else by_label.values()
        answer = (record[key] for key in self.task.prediction_fields)
        if self.explainer:
            words = (f"{item['word']} ({item['weight']:g})" for item in record[EXPLANATION])
            record = record | {EXPLANATION: "; ".join(words)}
        return [*answer, *middle, *(record.get(key, False) for key in self._extra_keys)]

    @functools.cached_property
    def _extra_keys(self) -> list[str]:
        added = ["confidence"] if self.task.has_probabilities else []
        if not self.task.abstains:  # a tagger reads every word, and never abstains
            return added
        added += (
            [] if (self.min_confidence, self.max_unfamiliarity) == (None, None) else ["abstained"]
        )
        added += [TRUNCATED, *[UNFAMILIARITY] * self.has_unfamiliarity]
        return [*added, EXPLANATION] if self.explainer else added

    def _selected(self, record: Record) -> Record:
        if self.top_k:
            probabilities = record["probabilities"]
            best = heapq.nlargest(self.top_k, probabilities, key=probabilities.__getitem__)
            record["probabilities"] = {name: probabilities[name] for name in best}
        minimum = self.min_confidence
        if self.max_unfamiliarity is not None:  # No confidence is enough for an unfamiliar text.
            minimum = math.inf if record[UNFAMILIARITY] > self.max_unfamiliarity else minimum or 0
        return record if minimum is None else self.task.if_confident(record, minimum)
