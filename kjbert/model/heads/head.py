"""What every head provides: its weights, what it reads, its forward pass and its names."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from kjbert.model.context import ForwardContext
from kjbert.model.dropout import Array
from kjbert.model.names import Names, Shapes
from kjbert.model.ops import Ops
from kjbert.model.spec import Architecture


class Head(ABC):
    """The layers on top of an encoder."""

    names: Names  # as on top of BERT. `Family.names` overrides them.
    tf1_variables: Mapping[str, str] = {}  # its weights' names in google-research/bert
    label_weights: tuple[str, ...] = ()  # the weights whose last axis has an entry for each label

    per_token = False  # whether it gives logits for single tokens, and not for each example
    uses_pooler = False  # whether it reads through the family's pooler
    reads_only_cls = False  # If so, the last layer runs for that token alone.
    ties_word_embeddings = False  # If so, every word's row has a gradient in each step.
    is_pretrained = False  # whether pretrained models carry it. Such a head depends on no labels.
    in_keras_nlp = False  # whether KerasNLP's text classifier computes it
    has_keras_layers = True  # If not, the Keras model is one layer that runs the forward pass.

    @abstractmethod
    def weight_shapes(self, arch: Architecture, num_outputs: int) -> Shapes:
        """Return the shape of each of its weights, by name."""

    @abstractmethod
    def count_outputs(self, arch: Architecture, shapes: Shapes) -> int | None:
        """Return the `num_outputs` of stored weights, or None if they do not include this head."""

    @abstractmethod
    def logits(self, context: ForwardContext) -> Array:
        """Run the encoder for the tokens that this head reads, and then the head itself.

        Returns [selected positions, outputs].
        """

    @abstractmethod
    def keras_logits(self, keras: Any, arch: Architecture, backbone: Any, num_outputs: int) -> Any:
        """Build the same function from Keras layers on a KerasNLP backbone, and return its output.

        `keras` is the module, which this package never imports.
        """

    def logit_count(self, arch: Architecture, num_outputs: int) -> int:
        """Return the size of the last axis of `logits`."""
        return num_outputs

    def step_output(self, ops: Ops, rows: Any, logits: Array, targets: Array) -> Array:
        """Return what a step hands to the task's loss: the logits, unless they are too large."""
        return logits

    def saved_floats(self, arch: Architecture) -> float:
        """Return how many floats it keeps for the backward pass, for each token of the input."""
        return 0


def keras_tokens(backbone: Any) -> Any:
    """Call a KerasNLP backbone on its own inputs, and return [batch, tokens, hidden]."""
    outputs = backbone(backbone.input)
    return outputs["sequence_output"] if isinstance(outputs, dict) else outputs
