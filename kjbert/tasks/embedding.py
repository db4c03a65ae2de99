"""A vector for each text, as a sentence encoder gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from kjbert.errors import FlagName, InputError
from kjbert.flag import flags_of
from kjbert.task_flags import EmbeddingFlags
from kjbert.tasks.search.corpus import Query
from kjbert.tasks.search.losses import SCALE
from kjbert.tasks.search.metrics import grades_of
from kjbert.tasks.search.task import Results, SearchTask
from kjbert.tasks.sentence_encoder import SentenceEncoder
from kjbert.tasks.task import Array


@dataclass(frozen=True)
class Embedding(EmbeddingFlags, SearchTask):
    """Its logits are the vectors of `encoder`, before `SentenceEncoder.finish`.

    It is trained on a whole batch's vectors at once, by `tasks.search.losses.batch_loss`.
    """

    problem_type, head, description = "embedding", "vector", "a vector"
    transformers_class, output_names = "Model", ("sentence_embedding",)
    flag_names = tuple(flag.name for flag in flags_of(EmbeddingFlags()))
    has_head, couples_examples = False, True

    encoder: SentenceEncoder = SentenceEncoder()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoder", SentenceEncoder.of(self.encoder))

    @property
    def num_outputs(self) -> int:
        return self.encoder.width

    @property
    def sentence_encoder(self) -> SentenceEncoder:
        return self.encoder

    @property
    def shorter_widths(self) -> tuple[int, ...]:
        return tuple(sorted({*map(int, self.embedding_sizes)} - {self.encoder.dimensions})[::-1])

    @property
    def trained_widths(self) -> tuple[int, ...]:
        """The numbers of leading dimensions on which the loss is computed."""
        return (self.encoder.dimensions, *self.shorter_widths)

    def with_flags(self, name: str, passages: Sequence[Any], flags: Mapping[str, Any]) -> Self:
        encoder = self.encoder.with_prompts(flags.get("query_prompt"), flags.get("document_prompt"))
        for size in flags.get("embedding_sizes", ()):
            if not (size.isdecimal() and 0 < int(size) <= encoder.dimensions):
                raise InputError(
                    FlagName("embedding_sizes"),
                    f" has {size}, but the model's vectors have {encoder.dimensions} dimensions. "
                    f"Give whole numbers from 1 to {encoder.dimensions}.",
                )
        return replace(self, **flags, encoder=encoder)

    def losses(self, labels: Array, logits: Array) -> NoReturn:
        raise NotImplementedError("the loss is not a sum over examples")

    def query_loss(self, query: Query, results: Results) -> float:
        """Return a pair's squared error, or the loss of in-batch negatives over all results."""
        if query.score is not None:
            return (results.pair - query.score) ** 2
        logits = SCALE * results.scores.astype(float)
        is_relevant = grades_of(results.documents, query.relevant) > 0
        missing = len(query.relevant) - np.count_nonzero(is_relevant)  # They count as the last.
        positives = np.append(logits[is_relevant], logits[-1:].repeat(missing))
        others = np.logaddexp.reduce(logits[~is_relevant], initial=-np.inf)
        return float(np.logaddexp(0, others - positives).mean())

    def check_predicts(self) -> NoReturn:
        raise InputError(
            "This model has no trained head, so it can only embed and search. Fine-tune it on "
            "labelled rows first, and load that job's directory."
        )
