"""What a model is: its architecture, its vocabulary, and the names of its weights."""

from dataclasses import dataclass

import numpy as np

from kjbert.tasks import Task

# Float32 arrays under the names of `weight_shapes`.
Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Architecture:
    """The sizes of a BERT encoder, under the names of Google's `bert_config.json`."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02


@dataclass(frozen=True)
class Vocabulary:
    """WordPiece tokens in the order of their ids, and whether text is lower-cased first."""

    tokens: tuple[str, ...]
    lower_case: bool


@dataclass(frozen=True)
class TrainedModel:
    """All that an export needs."""

    architecture: Architecture
    weights: Weights  # with the head
    task: Task
    vocabulary: Vocabulary | None


def weight_shapes(arch: Architecture, num_outputs: int | None = None) -> dict[str, tuple[int, ...]]:
    """Name every weight, with the head's if `num_outputs` is given. Kernels are [in, out]."""
    hidden, inner = arch.hidden_size, arch.intermediate_size
    shapes: dict[str, tuple[int, ...]] = {
        "embeddings/word": (arch.vocab_size, hidden),
        "embeddings/position": (arch.max_position_embeddings, hidden),
        "embeddings/segment": (arch.type_vocab_size, hidden),
    }

    def dense(name: str, inputs: int, outputs: int) -> None:
        shapes[f"{name}/kernel"] = (inputs, outputs)
        shapes[f"{name}/bias"] = (outputs,)

    def norm(name: str) -> None:
        shapes[f"{name}/gamma"] = shapes[f"{name}/beta"] = (hidden,)

    norm("embeddings/norm")
    for i in range(arch.num_hidden_layers):
        for part in ("query", "key", "value", "attention_output"):
            dense(f"layer_{i}/{part}", hidden, hidden)
        norm(f"layer_{i}/attention_norm")
        dense(f"layer_{i}/intermediate", hidden, inner)
        dense(f"layer_{i}/output", inner, hidden)
        norm(f"layer_{i}/output_norm")
    dense("pooler", hidden, hidden)
    if num_outputs is not None:
        dense("head", hidden, num_outputs)
    return shapes
