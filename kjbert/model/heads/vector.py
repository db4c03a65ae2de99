"""The head of a sentence encoder, which gives a vector for each example."""

from collections.abc import Iterator
from typing import Any

from kjbert.model.context import ForwardContext
from kjbert.model.dropout import Array
from kjbert.model.families import family_of
from kjbert.model.heads.head import Head
from kjbert.model.heads.pooled import ClsHead
from kjbert.model.names import Shapes
from kjbert.model.spec import Architecture
from kjbert.tasks.sentence_encoder import Dense, SentenceEncoder


class VectorHead(Head):
    """Pools the tokens and applies the dense layers, as `Architecture.encoder` says.

    Its logits are the vectors before they are normalized.
    """

    names, has_keras_layers = {}, False

    def weight_shapes(self, arch: Architecture, num_outputs: int) -> Shapes:
        assert arch.encoder
        return dense_layer_shapes(arch.encoder)

    def count_outputs(self, arch: Architecture, shapes: Shapes) -> int:
        assert arch.encoder
        return arch.encoder.width

    def logits(self, context: ForwardContext) -> Array:
        ops, inputs, encoder = context.ops, context.inputs, context.architecture.encoder
        assert encoder
        rows = inputs.head_rows
        if encoder.poolings == ("cls",) and encoder.include_prompt:
            x = ClsHead().summary(context)  # The last layer then runs for that token alone.
        else:
            tokens = family_of(context.architecture).encode(context, context.all_tokens)
            x = ops.pool_tokens(rows, inputs.rows, tokens, encoder.poolings, inputs.selected)
        for name, input_width, layer in dense_layers(encoder):
            y = ops.exact_dense(rows, x, *context.dense_weights(name))
            if layer.activation != "identity":
                y = ops.activation(rows, y, layer.activation)
            if layer.residual and input_width != layer.width:
                x = ops.exact_dense(rows, x, *context.dense_weights(f"{name}_residual"))
            x = ops.add(x, y) if layer.residual else y
        return x

    def keras_logits(self, keras: Any, arch: Architecture, backbone: Any, num_outputs: int) -> Any:
        raise NotImplementedError("only where `has_keras_layers` is set")


def dense_layers(encoder: SentenceEncoder) -> Iterator[tuple[str, int, Dense]]:
    """Yield each dense layer's name among the weights, the width of its input, and the layer."""
    width = len(encoder.poolings) * encoder.token_width
    for number, layer in enumerate(encoder.dense):
        yield f"dense_{number}", width, layer
        width = layer.width


def dense_layer_shapes(encoder: SentenceEncoder) -> Shapes:
    """Return the weights of the dense layers. A residual of another width is projected."""
    shapes: Shapes = {}
    for name, input_width, layer in dense_layers(encoder):
        shapes[f"{name}/kernel"] = input_width, layer.width
        if layer.bias:
            shapes[f"{name}/bias"] = (layer.width,)
        if layer.residual and input_width != layer.width:
            shapes[f"{name}_residual/kernel"] = input_width, layer.width
    return shapes
