"""Turns texts into vectors, with any model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.tokenizers.tokenizer import Encoded, Tokenizer
from kjbert.errors import InputError
from kjbert.inference.files.writers import TRUNCATED, Record, mark_truncated
from kjbert.inference.predictor import Predictor
from kjbert.tasks import Task
from kjbert.tasks.task import finite
from kjbert.weights.sentence_encoder import Embedding


@dataclass(frozen=True)
class _EmbeddingTask(Task):
    """Says how rows are read and cut for embedding. It has no loss, so it is not in `TASKS`."""

    problem_type, head, description = "embedding", "pooled", "a vector"
    fewest_labels, has_head, metric_names = 0, False, ()

    num_outputs: int = 0  # the width of a vector

    def check_predicts(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "This model has no trained head, so it can only embed. Fine-tune it first, and load "
            "that job's directory."
        )

    # Whatever needs labels gives the same refusal.
    describe_labels = answer_texts = losses = outcomes = check_predicts
    score = baseline_scores = review = check_predicts


def embedding_task(trained: Task | None, embedding: Embedding, width: int) -> Task:
    """Return the task that cuts texts as `embedding` says, and reads the `trained` columns."""
    length, truncation = embedding.max_seq_length, embedding.truncation
    task = _EmbeddingTask(max_seq_length=length, truncation=truncation, num_outputs=width)
    if trained is None or trained.per_token:
        return task
    return replace(
        task, name=trained.name, text_columns=trained.text_columns, id_column=trained.id_column
    )


class _LowerCasing(Tokenizer):
    def encode(self, rows: Any) -> Encoded:
        return super().encode([text.lower() for text in row] for row in rows)


class Embedder:
    """Computes one kind of embedding. It is also the `OutputLayout` of a file of vectors."""

    keys = columns = ("embedding", TRUNCATED)

    def __init__(self, predictor: Predictor, embedding: Embedding) -> None:
        self._predictor, self._embedding = predictor, embedding
        self.task = embedding_task(predictor.task, embedding, predictor.architecture.hidden_size)
        self.tokenizer = (_LowerCasing if embedding.lower_case else Tokenizer)(
            predictor.vocabulary, embedding.max_seq_length, embedding.truncation
        )

    def embed(self, texts: Sequence[tuple[str, ...]]) -> np.ndarray:
        """Return the vectors of texts or pairs of texts, as float32 [texts, width]."""
        return self.vectors(self.tokenizer.encode(texts).examples)

    def vectors(self, examples: Examples) -> np.ndarray:
        """Return the vectors of tokenized examples, as float32 [examples, width]."""
        vectors = finite(self._predictor.embeddings(examples, self._embedding.pooling))
        if self._embedding.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors.astype(np.float32)

    def records(self, outputs: np.ndarray, encoded: Encoded) -> list[Record]:
        return mark_truncated([{"embedding": vector} for vector in outputs], encoded)

    def cells(self, record: Record) -> list[Any]:
        return [record["embedding"], TRUNCATED in record]
