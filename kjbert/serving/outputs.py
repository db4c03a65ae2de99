"""Runs a sentence encoder or a reranker on rows that each say how they are tokenized."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.tokenizers.prompted import PromptedTokenizer
from kjbert.data.tokenizers.tokenizer import KEEP_END, Tokenizer
from kjbert.inference.files.writers import TRUNCATED
from kjbert.inference.predictor import Predictor, Scheduler
from kjbert.inference.selection import Selection
from kjbert.serving.instances import Prediction, Service
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.task import finite


class Row(NamedTuple):
    """A text or a pair of texts, and how it is tokenized."""

    texts: tuple[str, ...]
    prompt: str = ""  # a prefix
    keeps_end: bool = False  # whether a long text loses its start


class Output(NamedTuple):
    """The model's result for a row."""

    values: np.ndarray  # a vector that is not normalized yet, or a reranker's logit
    tokens: int
    truncated: bool


class OutputModel:
    """Gives an `Output` for each `Row`. Rows with different options can share a batch."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self.task = predictor, predictor.task
        # Requests can only name the model's own prompts, so there are few of these.
        self.tokenizer = functools.cache(self._new_tokenizer)

    def predict(self, rows: Sequence[Row], halved: bool = False) -> list[Output]:
        """Return the output for each row. With `halved`, use only half of the threads."""
        examples, truncated = self._encode(rows)
        return _outputs(self._predictor.logits(examples, halved), examples, truncated)

    def predict_in_steps(self, rows: Sequence[Row], schedule: Scheduler) -> list[Output]:
        """Return the same as `predict`, with the work divided into steps that `schedule` runs."""
        examples, truncated = schedule(lambda _: self._encode(rows))
        return _outputs(self._predictor.logits_in_slices(examples, schedule), examples, truncated)

    def _new_tokenizer(self, prompt: str, keeps_end: bool) -> Tokenizer:
        task = replace(self.task, truncation=KEEP_END) if keeps_end else self.task
        if isinstance(task, Embedding):
            return PromptedTokenizer(self._predictor.vocabulary, task, prompt)
        return Tokenizer(self._predictor.vocabulary, task.max_seq_length, task.truncation)

    def _encode(self, rows: Sequence[Row]) -> tuple[Examples, np.ndarray]:
        """Tokenize the rows, and return a mask of those that were cut too."""
        parts, truncated, start = [], np.zeros(len(rows), bool), 0
        for options, run in itertools.groupby(rows, lambda row: (row.prompt, row.keeps_end)):
            encoded = self.tokenizer(*options).encode(row.texts for row in run)
            parts.append(encoded.examples)
            truncated[start + np.array(encoded.truncated_rows, int)] = True
            start += len(encoded.examples)
        return functools.reduce(Examples.followed_by, parts), truncated


def _outputs(logits: np.ndarray, examples: Examples, truncated: np.ndarray) -> list[Output]:
    return list(map(Output, finite(logits), examples.lengths.tolist(), truncated.tolist()))


class EmbeddingService(Service):
    """Predicts the records that `kjbert embed` writes, with `prompt` before each text."""

    def __init__(self, predictor: Predictor, outputs: OutputModel, prompt: str) -> None:
        assert isinstance(predictor.task, Embedding)
        super().__init__(predictor, Selection(predictor.task))
        self._outputs, self._encoder, self._prompt = outputs, predictor.task.encoder, prompt

    def predict(self, rows: Sequence[Any], halved: bool = False) -> list[Prediction]:
        outputs = self._outputs.predict([Row(texts, self._prompt) for texts in rows], halved)
        return list(map(self._record, outputs))

    def predict_in_steps(self, rows: Sequence[Any], schedule: Scheduler) -> list[Prediction]:
        prompted = [Row(texts, self._prompt) for texts in rows]
        return list(map(self._record, self._outputs.predict_in_steps(prompted, schedule)))

    def _record(self, output: Output) -> Prediction:
        record: Prediction = {"embedding": self._encoder.finish(output.values[None])[0]}
        return record | {TRUNCATED: True} if output.truncated else record
