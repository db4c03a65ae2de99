"""The forward pass of a whole model: its family's encoder, and then its head.

It is written once, on `Ops`, and serves training, prediction and every export.
"""

from kjbert.model.context import ForwardContext
from kjbert.model.dropout import Array
from kjbert.model.families import family_of
from kjbert.model.heads import POOLINGS, head_of


class ForwardPass(ForwardContext):
    """Each method computes one kind of output from the context's weights and inputs."""

    def logits(self) -> Array:
        """Return the head's output: [selected positions, outputs]."""
        return head_of(self.architecture).logits(self)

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
