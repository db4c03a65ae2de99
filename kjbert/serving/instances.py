"""Turns the JSON instances of a request into rows of text, and those into predictions."""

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

_PAIR_COLUMNS = (*names.PAIRS, *((query, "text") for query in sorted(names.QUERY)))


class Service:
    """Wraps a model for the server. It predicts the same records as `kjbert predict`."""

    def __init__(self, model: Predictor, selection: Selection) -> None:
        self._model, self._selection, self.task = model, selection, selection.task
        _ = model.tokenizer  # Load it now, to refuse a model that has none.
        glue = lookup_task(self.task.name)
        self.columns = tuple(glue.splits["train"].layout.texts) if glue else self.task.text_columns
        self.example = ["a text"] * 2 if self.task.num_texts == 2 else "a text"

    def rows(self, instances: list[Any]) -> list[Any]:
        """Return the texts of a request's instances, or raise InputError for a malformed one."""
        items = [self._texts(item) if isinstance(item, dict) else item for item in instances]
        try:
            return text_rows(items, self.task, "instances")
        except InputError as error:
            if not self.columns:
                raise
            raise InputError(f"{error} An object needs text in {listing(self.columns)}.") from None

    def predict(self, rows: Sequence[Any], halved: bool = False) -> list[Prediction]:
        """Return a prediction for each row. With `halved`, use only half of the threads."""
        return self._selection.predict(self._model, rows, halved)

    def predict_in_steps(self, rows: Sequence[Any], schedule: Scheduler) -> list[Prediction]:
        """Return the same as `predict`, with the work divided into steps that `schedule` runs."""
        encoded = schedule(lambda _: encode_rows(self.task, self._model.tokenizer, rows))
        logits = self._model.logits_in_slices(encoded.examples, schedule)
        return schedule(lambda _: self._selection.records(logits, encoded))

    def with_ids(self, instances: list[Any], predictions: list[Prediction]) -> list[Prediction]:
        """Return the predictions, each with the id of its instance if that has one."""
        name = self.task.id_column or "id"
        return [
            {"id": item[name], **prediction}
            if isinstance(item, dict) and _is_id(item.get(name))
            else prediction
            for item, prediction in zip(instances, predictions, strict=True)
        ]

    def _texts(self, item: dict[str, Any]) -> Any:
        """Return the text or texts of an object, or the object itself if it has none."""
        if not self.columns and self.task.num_texts != 1:  # such as a published cross-encoder
            keys = {names.name_key(key): key for key in item}
            if pair := next((pair for pair in _PAIR_COLUMNS if keys.keys() >= set(pair)), None):
                return [item[keys[key]] for key in pair]
        texts = [_column_value(item, name) for name in self.columns]
        if len(texts) == 1:  # For a tagger, it may also be a list of words.
            return item.get("text", item) if texts[0] is None else texts[0]
        if not texts or not all(isinstance(text, str) for text in texts):
            return item.get("text", item)
        # Three or more text columns are joined into one text, as they are in training.
        return texts if len(texts) <= 2 else " ".join(text for text in texts if text.strip())


def _column_value(item: Any, column: str) -> Any:
    """Look a column up in an object. A dotted name such as "data.text" may be nested."""
    while isinstance(item, dict):
        if column in item:
            return item[column]
        outer, _, column = column.partition(".")
        item = item.get(outer)
    return None


def _is_id(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
