"""The forward pass of a whole model: its family's encoder, and then its head.

It is written once, on `Ops`, and serves training, prediction and every export.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from kjbert.model import familiarity
from kjbert.model.context import ForwardContext
from kjbert.model.dropout import Array
from kjbert.model.families import family_of
from kjbert.model.heads import POOLINGS, head_of

# Names `ForwardPass.logits_with_familiarity` where a runner is asked for by its pooling.
WITH_FAMILIARITY = "with_familiarity"


class ForwardPass(ForwardContext):
    """Each method computes one kind of output from the context's weights and inputs."""

    def logits(self) -> Array:
        """Return the head's output: [selected positions, outputs]."""
        return head_of(self.architecture).logits(self)

    def logits_with_familiarity(self) -> tuple[Array, Array, Array]:
        """Return a classifier's logits, and the two arguments of `Familiarity.similarities`.

        The context's weights must include `Familiarity.weights`.
        """
        head, rows = POOLINGS[self.architecture.pooling], self.inputs.head_rows
        summary = head.summary(self)
        logits = head.output_layer(self, family_of(self.architecture).pool(self, summary))
        products = self.ops.exact_dense(rows, summary, *self.dense_weights(familiarity.LAYER))
        return logits, summary, products

    def vectors(self, pooling: str) -> Array:
        """Return a vector for each example, [examples, hidden], by one of the `POOLINGS`.

        "pooled" stands for the pooler's output, which is what a classifier's last layer reads.
        """
        if pooling == "pooled":
            return POOLINGS[self.architecture.pooling].pooled(self)
        return POOLINGS[pooling].summary(self)

    def frozen_features(self) -> Array:
        """Return the frozen layers' output, [tokens, hidden], for `ModelInputs.features`."""
        family = family_of(self.architecture)
        return family.run_layers(self, family.embed(self), range(self.cached_layers))


def output_named(pooling: str | None) -> Callable[[ForwardPass], Any]:
    """Return the method for the vectors of a `pooling`, for `WITH_FAMILIARITY`, or for logits."""
    if pooling == WITH_FAMILIARITY:
        return ForwardPass.logits_with_familiarity
    return partial(ForwardPass.vectors, pooling=pooling) if pooling else ForwardPass.logits
