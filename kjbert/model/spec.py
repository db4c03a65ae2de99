"""What a model is: its architecture, its vocabulary and its weights."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from kjbert.model.familiarity import Familiarity
from kjbert.tasks import Task
from kjbert.tasks.sentence_encoder import SentenceEncoder

# Float32 arrays under the names of `weight_shapes`.
Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Architecture:
    """A model's family, head and sizes. The sizes have the names of Google's bert_config.json."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2  # 0 in a family without segment embeddings
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    family: str = "bert"  # a key of `FAMILIES`
    pooling: str = "cls"  # a key of `POOLINGS`: what the pooler reads
    classifier_dropout: float | None = None  # None: hidden_dropout_prob
    embedding_size: int | None = None  # the embeddings' width, if a projection follows them
    head: str = "pooled"  # a key of `HEADS`, or "pooled" for the head that `pooling` names
    # The family's own numbers, by name, where they differ from its `option_defaults`.
    options: tuple[tuple[str, float], ...] = ()
    encoder: SentenceEncoder | None = None  # what the "vector" head computes

    def __post_init__(self) -> None:
        # JSON turns the pairs into lists.
        object.__setattr__(self, "options", tuple(sorted(map(tuple, self.options))))
        object.__setattr__(self, "encoder", self.encoder and SentenceEncoder.of(self.encoder))

    def for_task(self, task: Task | type[Task]) -> "Architecture":
        """Return the same encoder with the head that `task` needs."""
        pooling = "cls" if task.per_token else self.pooling
        encoder = task.sentence_encoder if isinstance(task, Task) else None
        return replace(self, head=task.head, pooling=pooling, encoder=encoder)

    @property
    def head_dropout(self) -> float:
        """The dropout rate of the head."""
        rate = self.classifier_dropout
        return self.hidden_dropout_prob if rate is None else rate

    def numbers(self) -> dict[str, float]:
        """Return the numeric fields, for a config file. Each format states the others itself."""
        fields = asdict(self) | dict(self.options)
        return {name: n for name, n in fields.items() if isinstance(n, int | float)}


@dataclass(frozen=True)
class Vocabulary:
    """Defines a tokenizer. Without `rules` it is Google's WordPiece."""

    tokens: tuple[str, ...]  # in the order of their ids. Added tokens may follow in `rules`.
    lower_case: bool
    rules: str | None = None  # the text of a tokenizer.json, for the tokenizers library
    sentencepiece: bytes | None = None  # the same tokenizer, as KerasNLP reads it


@dataclass(frozen=True)
class TrainedModel:
    """Everything that prediction or an export needs. The task decides the architecture's head."""

    architecture: Architecture
    weights: Weights  # the head's included
    task: Task
    vocabulary: Vocabulary | None
    familiarity: Familiarity | None = None  # of a classifier that was trained on a user's rows

    def __post_init__(self) -> None:
        object.__setattr__(self, "architecture", self.architecture.for_task(self.task))
