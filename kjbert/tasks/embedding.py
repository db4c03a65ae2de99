"""A vector for each text, as a sentence encoder gives."""

from dataclasses import dataclass
from typing import Any, NoReturn

from kjbert.errors import InputError
from kjbert.tasks.sentence_encoder import SentenceEncoder
from kjbert.tasks.task import Task


@dataclass(frozen=True)
class Embedding(Task):
    """Its logits are the vectors of `encoder`, before `SentenceEncoder.finish`."""

    problem_type, head, description = "embedding", "vector", "a vector"
    transformers_class, output_names = "Model", ("sentence_embedding",)
    fewest_labels, has_head, metric_names = 0, False, ()

    encoder: SentenceEncoder = SentenceEncoder()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoder", SentenceEncoder.of(self.encoder))

    @property
    def num_outputs(self) -> int:
        return self.encoder.width

    @property
    def sentence_encoder(self) -> SentenceEncoder:
        return self.encoder

    def check_predicts(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "This model has no trained head, so it can only embed and search. Fine-tune it on "
            "labelled rows first, and load that job's directory."
        )

    # Whatever needs labels gives the same refusal.
    describe_labels = answer_texts = losses = outcomes = check_predicts
    score = baseline_scores = review = check_predicts
