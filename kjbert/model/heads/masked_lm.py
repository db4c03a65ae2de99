"""The masked language model's head, which scores every word of the vocabulary."""

from typing import Any

from kjbert.model.context import ForwardContext
from kjbert.model.dropout import Array
from kjbert.model.families import family_of
from kjbert.model.heads.head import Head, keras_tokens
from kjbert.model.heads.tokens import encode_selected
from kjbert.model.names import WORD_EMBEDDINGS, Shapes, dense_shapes, norm_shapes
from kjbert.model.ops import Ops
from kjbert.model.spec import Architecture

_NAMES = {
    "huggingface": {
        "lm_dense": "cls.predictions.transform.dense",
        "lm_norm": "cls.predictions.transform.LayerNorm",
        "lm_output": "cls.predictions",
    },
    "keras": {name: name for name in ("lm_dense", "lm_norm", "lm_output")},
}
_TF1_VARIABLES = {
    "lm_dense/kernel": "cls/predictions/transform/dense/kernel",
    "lm_dense/bias": "cls/predictions/transform/dense/bias",
    "lm_norm/gamma": "cls/predictions/transform/LayerNorm/gamma",
    "lm_norm/beta": "cls/predictions/transform/LayerNorm/beta",
    "lm_output/bias": "cls/predictions/output_bias",
}


class MaskedLmHead(Head):
    """A dense layer, GELU and LayerNorm, and then the product with the word embeddings.

    A pooler that serves every head takes the place of the first three.
    """

    names, tf1_variables = _NAMES, _TF1_VARIABLES
    per_token = ties_word_embeddings = is_pretrained = True

    def weight_shapes(self, arch: Architecture, num_outputs: int) -> Shapes:
        width = arch.embedding_size or arch.hidden_size
        shapes = dense_shapes("lm_dense", arch.hidden_size, width) | norm_shapes("lm_norm", width)
        shapes = {} if family_of(arch).pooler_serves_every_head else shapes
        return shapes | {"lm_output/bias": (arch.vocab_size,)}

    def count_outputs(self, arch: Architecture, shapes: Shapes) -> int:
        return 0  # It has no labels.

    def logit_count(self, arch: Architecture, num_outputs: int) -> int:
        return arch.vocab_size

    def logits(self, context: ForwardContext) -> Array:
        ops, rows, family = context.ops, context.inputs.head_rows, family_of(context.architecture)
        x = encode_selected(context)
        if not family.pooler_serves_every_head:
            x = ops.gelu(rows, context.dense("lm_dense", rows, x), family.gelu)
            x = ops.norm(rows, x, *context.norm_weights("lm_norm"), family.epsilon)
        words = ops.transposed(context.weights[WORD_EMBEDDINGS])
        logits = ops.exact_dense(rows, x, words, context.weights["lm_output/bias"])
        targets = context.inputs.targets
        return logits if targets is None else self.step_output(ops, rows, logits, targets)

    def step_output(self, ops: Ops, rows: Any, logits: Array, targets: Array) -> Array:
        return ops.cross_entropy(rows, logits, targets)

    def saved_floats(self, arch: Architecture) -> float:
        # The logits and their gradient, at up to a quarter of the tokens.
        return arch.vocab_size / 2

    def keras_logits(self, keras: Any, arch: Architecture, backbone: Any, num_outputs: int) -> Any:
        class Bias(keras.layers.Layer):  # type: ignore[misc]
            def build(self, shape: tuple[int, ...]) -> None:
                self.bias = self.add_weight(shape[-1:], "zeros", name="bias")

            def call(self, x: Any) -> Any:
                return x + self.bias

            def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
                return shape

        family, words = family_of(arch), backbone.token_embedding
        x = keras.layers.Dense(words.output_dim, name="lm_dense")(keras_tokens(backbone))
        x = keras.ops.gelu(x, approximate=family.gelu == "tanh")
        x = keras.layers.LayerNormalization(epsilon=family.epsilon, name="lm_norm")(x)
        return Bias(name="lm_output")(words(x, reverse=True))
