"""Texts to vectors, with any model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.tokenizers.tokenizer import Encoded, Tokenizer
from kjbert.errors import InputError
from kjbert.inference.files.writers import TRUNCATED, Record, mark_truncated
from kjbert.inference.predictor import Predictor
from kjbert.tasks import PooledTask, Regression, Task
from kjbert.tasks.task import finite
from kjbert.weights.sentence_encoder import Embedding


@dataclass(frozen=True)
class Headless(Regression):
    """Stands for a task where only the encoder runs. It says how rows are read and cut."""

    num_outputs: int = 0  # the vectors' width

    @classmethod
    def of(cls, task: Task | None, embedding: Embedding, width: int) -> "Headless":
        """With the columns of the model's own `task`."""
        made = cls(
            max_seq_length=embedding.max_seq_length,
            truncation=embedding.truncation,
            num_outputs=width,
        )
        if not isinstance(task, PooledTask):
            return made
        return replace(
            made, name=task.name, text_columns=task.text_columns, id_column=task.id_column
        )

    def check_predicts(self) -> None:
        raise InputError(
            "This model has no trained head, so it can only embed. Fine-tune it first, and load "
            "that job's directory."
        )


class _LowerCasing(Tokenizer):
    def encode(self, rows: Any) -> Encoded:
        return super().encode([text.lower() for text in row] for row in rows)


class Embedder:
    """A `Model` whose outputs are the vectors, and their `Layout`."""

    keys = columns = ("embedding", TRUNCATED)

    def __init__(self, predictor: Predictor, embedding: Embedding) -> None:
        self._predictor, self._embedding = predictor, embedding
        self.task = Headless.of(predictor.task, embedding, predictor.architecture.hidden_size)
        self.tokenizer = (_LowerCasing if embedding.lower_case else Tokenizer)(
            predictor.vocabulary, embedding.max_seq_length, embedding.truncation
        )

    def embed(self, texts: Sequence[tuple[str, ...]]) -> np.ndarray:
        return self.logits(self.tokenizer.encode(texts).examples)

    def logits(self, examples: Examples) -> np.ndarray:
        vectors = finite(self._predictor.embeddings(examples, self._embedding.pooling))
        if self._embedding.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors.astype(np.float32)

    def records(self, logits: np.ndarray, encoded: Encoded) -> list[Record]:
        return mark_truncated([{"embedding": vector} for vector in logits], encoded)

    def cells(self, record: Record) -> list[Any]:
        return [record["embedding"], TRUNCATED in record]
