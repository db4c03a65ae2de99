"""The head that gives logits for single tokens, as tagging and question answering need."""

from typing import Any

from kjbert.model.context import ForwardContext, Queries
from kjbert.model.dropout import Array
from kjbert.model.families import family_of
from kjbert.model.heads.head import keras_tokens
from kjbert.model.heads.output_layer import DenseHead
from kjbert.model.spec import Architecture

_NAMES = {"huggingface": {"head": "classifier"}, "keras": {"head": "logits"}}


class TokenHead(DenseHead):
    """Applies the output layer at each selected position."""

    names, per_token = _NAMES, True

    def logits(self, context: ForwardContext) -> Array:
        return self.output_layer(context, encode_selected(context))

    def keras_logits(self, keras: Any, arch: Architecture, backbone: Any, num_outputs: int) -> Any:
        return self.keras_output_layer(keras, arch, keras_tokens(backbone), num_outputs)


def encode_selected(context: ForwardContext) -> Array:
    """Run the encoder, and any pooler that serves every head. Return [selected positions,
    hidden]."""
    rows, selected = context.inputs.head_rows, context.inputs.selected

    def select(tokens: Array) -> Array:
        return tokens if selected is None else context.ops.look_up(rows, tokens, selected)

    family = family_of(context.architecture)
    x = family.encode(context, Queries(rows, select))
    return family.pool(context, x) if family.pooler_serves_every_head else x
