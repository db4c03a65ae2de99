"""The heads that turn an encoder's output into logits. A new one is a file and a row here."""

from kjbert.model.heads.head import Head
from kjbert.model.heads.masked_lm import MaskedLmHead
from kjbert.model.heads.pooled import ClsHead, MeanHead, PooledHead
from kjbert.model.heads.tokens import TokenHead
from kjbert.model.heads.vector import VectorHead
from kjbert.model.spec import Architecture

# For tasks with one answer an example, by `Architecture.pooling`.
POOLINGS: dict[str, PooledHead] = {"cls": ClsHead(), "mean": MeanHead()}
# For the other tasks, by `Architecture.head`.
HEADS: dict[str, Head] = {"tokens": TokenHead(), "words": MaskedLmHead(), "vector": VectorHead()}
PRETRAINED_HEADS = [head for head in HEADS.values() if head.is_pretrained]


def head_of(arch: Architecture) -> Head:
    """Return the head of a model."""
    return HEADS.get(arch.head) or POOLINGS[arch.pooling]
