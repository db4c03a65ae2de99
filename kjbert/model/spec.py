"""What a model is: its architecture, its vocabulary and its weights."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace

import numpy as np

from kjbert.tasks import Task

# Float32 arrays under the names of `families.weight_shapes`.
Weights = dict[str, np.ndarray]

_SPECIAL_TOKENS = {
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "unk_token": ("[UNK]", "<unk>"),
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
}


@dataclass(frozen=True)
class Architecture:
    """The sizes of an encoder, under the names of Google's `bert_config.json`."""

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
    pooling: str = "cls"  # what the pooler reads: the first token, or the "mean" of all
    classifier_dropout: float | None = None  # None: hidden_dropout_prob
    embedding_size: int | None = None  # of embeddings that a projection widens
    head: str = "pooled"  # a dense layer on the pooler or on single "tokens", or the "words" table

    def for_task(self, task: Task) -> "Architecture":
        pooling = "cls" if task.per_token else self.pooling
        return replace(self, head=task.head, pooling=pooling)

    @property
    def head_dropout(self) -> float:
        own = self.classifier_dropout
        return self.hidden_dropout_prob if own is None else own

    def numbers(self) -> dict[str, float]:
        """What a model's files hold of it. Each format has its own way to name the rest."""
        return {name: n for name, n in asdict(self).items() if isinstance(n, int | float)}


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer. Without `rules` it is Google's WordPiece."""

    tokens: tuple[str, ...]  # in the order of their ids, without any that were added later
    lower_case: bool
    rules: str | None = None  # a tokenizer.json, for the tokenizers library
    sentencepiece: bytes | None = None  # the same tokenizer, as KerasNLP reads it


def special_tokens(tokens: Collection[str]) -> dict[str, str]:
    """Those that a vocabulary has, by transformers' names for their roles."""
    return {
        role: found
        for role, spellings in _SPECIAL_TOKENS.items()
        if (found := next(filter(tokens.__contains__, spellings), None))
    }


@dataclass(frozen=True)
class TrainedModel:
    """All that an export needs."""

    architecture: Architecture
    weights: Weights  # with the head
    task: Task
    vocabulary: Vocabulary | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "architecture", self.architecture.for_task(self.task))
