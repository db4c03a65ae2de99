"""A model as the server sees it: JSON's instances in, and lines of `predict` out."""

import math
from collections.abc import Sequence
from typing import Any

from kjbert.data.checks.given_texts import text_rows
from kjbert.data.glue.tasks import lookup_task
from kjbert.data.passages import encode_rows
from kjbert.data.tables.columns import names
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor, Scheduler
from kjbert.inference.selection import Selection
from kjbert.wording import listing

Prediction = dict[str, Any]

_PAIRS = (*names.PAIRS, *((query, "text") for query in sorted(names.QUERY)))


class Service:
    def __init__(self, model: Predictor, selection: Selection) -> None:
        self._model, self._selection, self.task = model, selection, selection.task
        _ = model.tokenizer  # now, to refuse a model that has none
        glue = lookup_task(self.task.name)
        self.columns = tuple(glue.splits["train"].layout.texts) if glue else self.task.text_columns
        self.example = ["a text"] * 2 if self.task.num_texts == 2 else "a text"

    def rows(self, instances: list[Any]) -> list[Any]:
        """Check the instances of one request, before they meet those of another."""
        items = [self._texts(item) if isinstance(item, dict) else item for item in instances]
        try:
            return text_rows(items, self.task, "instances")
        except InputError as error:
            if not self.columns:
                raise
            raise InputError(f"{error} An object needs text in {listing(self.columns)}.") from None

    def predict(self, rows: Sequence[Any], halved: bool = False) -> list[Prediction]:
        return self._selection.predict(self._model, rows, halved)

    def predict_in_steps(self, rows: Sequence[Any], schedule: Scheduler) -> list[Prediction]:
        """Return the same as `predict`, with the work divided into steps that `schedule` runs."""
        encoded = schedule(lambda _: encode_rows(self.task, self._model.tokenizer, rows))
        logits = self._model.logits_in_slices(encoded.examples, schedule)
        return schedule(lambda _: self._selection.records(logits, encoded))

    def with_ids(self, instances: list[Any], predictions: list[Prediction]) -> list[Prediction]:
        name = self.task.id_column or "id"
        return [
            {"id": item[name], **line}
            if isinstance(item, dict) and _is_id(item.get(name))
            else line
            for item, line in zip(instances, predictions, strict=True)
        ]

    def _texts(self, item: dict[str, Any]) -> Any:
        """An object that has neither the job's columns nor "text" is left to `text_rows`."""
        if not self.columns and self.task.num_texts != 1:  # such as a published cross-encoder
            keys = {names.name_key(key): key for key in item}
            if pair := next((pair for pair in _PAIRS if keys.keys() >= set(pair)), None):
                return [item[keys[key]] for key in pair]
        texts = [_cell(item, name) for name in self.columns]
        if len(texts) == 1:  # which a tagger may have as a list of words
            return item.get("text", item) if texts[0] is None else texts[0]
        if not texts or not all(isinstance(text, str) for text in texts):
            return item.get("text", item)
        # As a table's row is read.
        return texts if len(texts) <= 2 else " ".join(text for text in texts if text.strip())


def _cell(item: Any, column: str) -> Any:
    """A job that read nested JSON has columns such as "data.text"."""
    while isinstance(item, dict):
        if column in item:
            return item[column]
        outer, _, column = column.partition(".")
        item = item.get(outer)
    return None


def _is_id(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
