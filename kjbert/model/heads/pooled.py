"""The heads that give one row of logits for each example."""

from abc import abstractmethod
from functools import partial
from typing import Any

from kjbert.model.context import ForwardContext, Queries
from kjbert.model.dropout import Array
from kjbert.model.families import family_of
from kjbert.model.heads.head import keras_tokens
from kjbert.model.heads.output_layer import BIAS, KERNEL, DenseHead
from kjbert.model.spec import Architecture

_NAMES = {
    "huggingface": {"head": "classifier"},
    "keras": {"head": "logits"},
    "preset": {"head": "dense"},
}
# Google's classifier has two bare variables. Its kernel is [labels, hidden].
_TF1_VARIABLES = {KERNEL: "output_weights", BIAS: "output_bias"}


class PooledHead(DenseHead):
    """Summarizes an example in one vector, and applies the family's pooler and the output layer."""

    names, tf1_variables, uses_pooler = _NAMES, _TF1_VARIABLES, True

    @abstractmethod
    def summary(self, context: ForwardContext) -> Array:
        """Run the encoder, and return [examples, hidden]."""

    @abstractmethod
    def keras_summary(self, keras: Any, tokens: Any, padding_mask: Any) -> Any:
        """Compute `summary` with Keras's operations, from [batch, tokens, hidden]."""

    def pooled(self, context: ForwardContext) -> Array:
        """Run the encoder and the pooler, and return [examples, hidden]."""
        return family_of(context.architecture).pool(context, self.summary(context))

    def logits(self, context: ForwardContext) -> Array:
        return self.output_layer(context, self.pooled(context))

    def keras_logits(self, keras: Any, arch: Architecture, backbone: Any, num_outputs: int) -> Any:
        family = family_of(arch)
        activation = keras.activations.get(family.pooler_activation.name)
        if family.encoder_has_pooler:
            pooler = backbone.pooled_dense
            pooler.activation = activation  # The backbone's own is always tanh.
        else:
            size = arch.hidden_size
            pooler = keras.layers.Dense(size, activation, name="pooled_dense", dtype="float32")
        if self.reads_only_cls and family.encoder_has_pooler and not family.drops_pooler_input:
            x = backbone(backbone.input)["pooled_output"]
        else:
            x = self.keras_summary(keras, keras_tokens(backbone), backbone.input["padding_mask"])
            if family.drops_pooler_input:
                x = keras.layers.Dropout(arch.head_dropout)(x)
            x = pooler(x)
        return self.keras_output_layer(keras, arch, x, num_outputs)


class ClsHead(PooledHead):
    """Reads each example's first token, [CLS], as BERT's own classifier does."""

    reads_only_cls = in_keras_nlp = True

    def summary(self, context: ForwardContext) -> Array:
        inputs = context.inputs
        first_tokens = partial(context.ops.first_tokens, inputs.head_rows, inputs.rows)
        queries = Queries(inputs.head_rows, first_tokens)
        return family_of(context.architecture).encode(context, queries)

    def keras_summary(self, keras: Any, tokens: Any, padding_mask: Any) -> Any:
        return tokens[:, 0]


class MeanHead(PooledHead):
    """Reads the mean of each example's tokens, as sentence encoders do."""

    def summary(self, context: ForwardContext) -> Array:
        tokens = family_of(context.architecture).encode(context, context.all_tokens)
        return context.ops.mean_tokens(context.inputs.head_rows, context.inputs.rows, tokens)

    def keras_summary(self, keras: Any, tokens: Any, padding_mask: Any) -> Any:
        is_real = keras.ops.cast(padding_mask, "float32")[:, :, None]
        total = keras.ops.sum(tokens * is_real, axis=1)
        return total / keras.ops.maximum(keras.ops.sum(is_real, axis=1), 1)
