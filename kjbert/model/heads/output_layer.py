"""The dense layer that ends most heads, with one output for each label."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from kjbert.model.context import DropoutSite, ForwardContext
from kjbert.model.dropout import Array
from kjbert.model.heads.head import Head
from kjbert.model.names import Shapes, dense_shapes
from kjbert.model.spec import Architecture, Weights

KERNEL, BIAS = WEIGHTS = "head/kernel", "head/bias"


class DenseHead(Head):
    """A head that ends in dropout and the output layer."""

    label_weights = WEIGHTS

    def weight_shapes(self, arch: Architecture, num_outputs: int) -> Shapes:
        return dense_shapes("head", arch.hidden_size, num_outputs)

    def count_outputs(self, arch: Architecture, shapes: Shapes) -> int | None:
        if KERNEL in shapes:
            return (shapes[KERNEL] or (1,))[-1]  # A damaged file may hold a scalar.
        return math.prod(shapes[BIAS]) if BIAS in shapes else None

    def output_layer(self, context: ForwardContext, x: Array) -> Array:
        """Turn [selected positions, hidden] into logits."""
        ops, rows = context.ops, context.inputs.head_rows
        dropout = context.dropout_at(context.architecture.num_hidden_layers - 1, DropoutSite.HEAD)
        return ops.exact_dense(rows, ops.dropout(rows, x, dropout), *context.dense_weights("head"))

    def keras_output_layer(self, keras: Any, arch: Architecture, x: Any, num_outputs: int) -> Any:
        """Build the same dropout and output layer from Keras layers, and apply them to `x`."""
        last = keras.layers.Dense(num_outputs, name="logits", dtype="float32")
        return last(keras.layers.Dropout(arch.head_dropout)(x))


def scaled(weights: Weights, scale: Any, shift: Any) -> Weights:
    """Return the weights of a model whose logits are these ones' times `scale`, plus `shift`."""
    return weights | {KERNEL: weights[KERNEL] * scale, BIAS: weights[BIAS] * scale + shift}


def unscaled(weights: Weights, scale: Any, shift: Any) -> Weights:
    """Undo `scaled`."""
    return weights | {KERNEL: weights[KERNEL] / scale, BIAS: (weights[BIAS] - shift) / scale}


def restricted(weights: Weights, outputs: Collection[int]) -> Weights:
    """Return the weights of a model that never predicts any but these outputs."""
    is_kept = np.isin(np.arange(len(weights[BIAS])), list(outputs))
    bias = np.where(is_kept, weights[BIAS], np.float32(-1e4))
    return weights | {KERNEL: weights[KERNEL] * is_kept, BIAS: bias}
