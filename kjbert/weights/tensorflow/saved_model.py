"""The program that writes a SavedModel with AI Platform's signature.

The graph is made of plain TensorFlow operations. A JAX function converted by Keras would be one
XLA module, which only recent servers run, and which is compiled again for every input shape.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

from kjbert.model.context import ModelInputs
from kjbert.model.forward import ForwardPass
from kjbert.model.heads import head_of
from kjbert.model.ops import Ops
from kjbert.model.spec import Architecture
from kjbert.weights.tensorflow.process import import_tensorflow
from kjbert.weights.tensors import open_safetensors

tf = import_tensorflow()

INPUTS = ("input_word_ids", "input_mask", "input_type_ids")


class TensorFlowOps(Ops):
    """A value is a [batch · tokens, features] tensor, and `rows` is [batch, 1, 1, length]."""

    def look_up(self, rows: Any, table: Any, indices: Any) -> Any:
        # Positions too are gathered, so that too long an input is an error that gives the limit.
        return tf.gather(table, tf.reshape(indices, [-1]))

    def first_tokens(self, head_rows: None, rows: Any, x: Any) -> Any:
        return tf.reshape(x, [tf.shape(rows)[0], tf.shape(rows)[3], x.shape[1]])[:, 0]

    def mean_tokens(self, head_rows: None, rows: Any, x: Any) -> Any:
        tokens = tf.reshape(x, [tf.shape(rows)[0], tf.shape(rows)[3], x.shape[1]])
        return tf.matmul(tf.nn.softmax(rows[:, 0]), tokens)[:, 0]

    def transposed(self, matrix: Any) -> Any:
        return tf.transpose(matrix)

    def dense(self, rows: Any, x: Any, kernel: Any, bias: Any) -> Any:
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)

    def tanh(self, x: Any) -> Any:
        return tf.tanh(x)

    def relu(self, x: Any) -> Any:
        return tf.nn.relu(x)

    def gelu(self, rows: Any, x: Any, form: str) -> Any:
        return tf.nn.gelu(x, approximate=form == "tanh")

    def add_norm(
        self, rows: Any, x: Any, residual: Any, gamma: Any, beta: Any, epsilon: float, *_: Any
    ) -> Any:
        both = residual + x
        mean, variance = tf.nn.moments(both, [-1], keepdims=True)
        return (both - mean) * tf.math.rsqrt(variance + epsilon) * gamma + beta

    def attention(
        self, query_rows: Any, rows: Any, q: Any, k: Any, v: Any, heads: int, *_: Any
    ) -> Any:
        batch, size = tf.shape(rows)[0], q.shape[1] // heads

        def split(x: Any) -> Any:  # [batch, heads, tokens, head size]
            return tf.transpose(tf.reshape(x, [batch, -1, heads, size]), [0, 2, 1, 3])

        scores = tf.matmul(split(q) / math.sqrt(size), split(k), transpose_b=True)
        context = tf.matmul(tf.nn.softmax(scores + rows), split(v))
        return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, heads * size])


def save(arch: Architecture, weights_file: Path, folder: str, results: list[str]) -> None:
    """Write the SavedModel into `folder`. `results` names the outputs of a head for tokens."""
    module, tensors = tf.Module(), open_safetensors(weights_file)
    module.weights = {name: tf.Variable(t.read(), name=name) for name, t in tensors.items()}

    @tf.function(
        input_signature=[tf.TensorSpec([None, None], tf.int32, name) for name in INPUTS],
        autograph=False,
    )
    def serve(input_word_ids: Any, input_mask: Any, input_type_ids: Any) -> dict[str, Any]:
        shape = tf.shape(input_word_ids)
        positions = tf.broadcast_to(tf.range(shape[1]), shape)
        segments = tf.broadcast_to(input_type_ids, shape)
        bias = (1 - tf.cast(tf.broadcast_to(input_mask, shape), tf.float32)) * -1e9
        inputs = ModelInputs(input_word_ids, positions, segments, bias[:, None, None, :])
        logits = ForwardPass(arch, TensorFlowOps(), module.weights, inputs).logits()
        if not head_of(arch).per_token:
            return {"classification": logits}
        logits = tf.reshape(logits, [shape[0], shape[1], logits.shape[1]])
        outputs = tf.unstack(logits, axis=2) if len(results) > 1 else [logits]
        return dict(zip(results, outputs, strict=True))

    module.serve = serve
    tf.saved_model.save(module, folder, signatures={"serving_default": serve})


if __name__ == "__main__":
    save(Architecture(**json.loads(sys.argv[1])), Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
