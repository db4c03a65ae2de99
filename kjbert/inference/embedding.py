"""Turns texts into vectors, with any model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kjbert.config.settings import CoreSettings, ModelSettings
from kjbert.data.examples import Examples
from kjbert.data.tokenizers.prompted import PromptedTokenizer
from kjbert.data.tokenizers.tokenizer import Encoded
from kjbert.inference.files.writers import TRUNCATED, Record, mark_truncated
from kjbert.inference.predictor import Predictor, open_model
from kjbert.tasks import Task
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.task import finite


def open_encoder(
    path: str,
    cores: CoreSettings | None = None,
    precision: str = "float32",
    max_seq_length: int | None = None,
) -> Predictor:
    """Open any model to embed with. The predictor's task is the model's own `Embedding`."""
    source = open_model(ModelSettings(initial_checkpoint=path))
    task = source.embedding_task()
    task = replace(task, max_seq_length=max_seq_length or task.max_seq_length)
    return Predictor.of(source, task, cores, precision)


class Embedder:
    """Computes the vectors of an `Embedding` task, with the prefix `prompt` before each text.

    A task other than the predictor's own must have only mean or cls pooling. An embedder is also
    the `OutputLayout` of a file of vectors.
    """

    keys = columns = ("embedding", TRUNCATED)

    def __init__(self, predictor: Predictor, task: Task, prompt: str = "") -> None:
        assert isinstance(task, Embedding)
        self._predictor, self.encoder = predictor, task.encoder
        self.task: Task = task
        self.tokenizer = PromptedTokenizer(predictor.vocabulary, task, prompt)
        own = predictor.architecture.encoder
        is_own = own and (own.poolings, own.dense) == (task.encoder.poolings, task.encoder.dense)
        self._pooling = None if is_own else task.encoder.poolings[0]

    def embed(self, texts: Sequence[tuple[str, ...]]) -> np.ndarray:
        """Return the vectors of texts or pairs of texts, as float32 [texts, dimensions]."""
        return self.vectors(self.tokenizer.encode(texts).examples)

    def vectors(self, examples: Examples) -> np.ndarray:
        """Return the vectors of tokenized examples, as float32 [examples, dimensions]."""
        if self._pooling:
            return self.encoder.finish(finite(self._predictor.embeddings(examples, self._pooling)))
        return self.encoder.finish(finite(self._predictor.logits(examples)))

    def records(self, outputs: np.ndarray, encoded: Encoded) -> list[Record]:
        return mark_truncated([{"embedding": vector} for vector in outputs], encoded)

    def cells(self, record: Record) -> list[Any]:
        return [record["embedding"], TRUNCATED in record]
