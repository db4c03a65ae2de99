"""DeBERTa-v3: BERT's layers with disentangled attention, as KerasNLP's `DebertaV3Backbone`."""

from typing import Any

import numpy as np

from kjbert.model.context import DropoutSite, ForwardContext
from kjbert.model.families.activations import GELU
from kjbert.model.families.bert import BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.families.family import LayerCost
from kjbert.model.names import Shapes, norm_shapes, renamed
from kjbert.model.ops import ByDistance, RelativePositions
from kjbert.model.spec import Architecture

_RELATIVE, _RELATIVE_NORM = "embeddings/relative", "embeddings/relative_norm"
_NAMES = renamed(
    Bert.names,
    "deberta",
    huggingface={
        _RELATIVE: "deberta.encoder.rel_embeddings",
        _RELATIVE_NORM: "deberta.encoder.LayerNorm",
        **{name: f"attention.self.{name}_proj" for name in ("query", "key", "value")},
        "pooler": "pooler.dense",
    },
    keras={
        _RELATIVE: "rel_embedding/rel_embedding",
        _RELATIVE_NORM: "rel_embedding/rel_embeddings_layer_norm",
        "layer": "disentangled_attention_encoder_layer_{}/",
    },
    preset={
        _RELATIVE: "relative_embedding",
        _RELATIVE_NORM: "relative_embedding/layer_norm",
        "layer": "disentangled_attention_encoder_{}/",
        **{name: f"_self_attention_layer/_{name}_dense" for name in ("query", "key", "value")},
        "attention_output": "_self_attention_layer/_output_dense",
    },
)
# What transformers assumes where a config lacks the key. Each would be another model than v3.
_IF_ABSENT = {
    "relative_attention": False,
    "position_biased_input": True,
    "share_att_key": False,
    "norm_rel_ebd": "none",
    "position_buckets": -1,
}


class DebertaV3(Bert):
    """Positions enter only attention. One table of relative positions serves all layers, each of
    which passes it through its own query and key layers."""

    name, title, class_prefix = "deberta-v2", "DeBERTa-v3", "DebertaV2"
    names = _NAMES
    keras_nlp = KerasNlpClasses(
        "DebertaV3",
        "deberta_v3",
        BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS | {"position_buckets": "bucket_size"},
        attention_dropouts=("_attn_dropout_layer", "_position_dropout_layer"),
        layers_with_heads=("query", "key", "value"),
    )
    tokenizer_kind, tokenizer_defaults = "SentencePiece", {"do_lower_case": False}
    epsilon, gelu = 1e-7, "erf"
    has_segments, has_absolute_positions, has_relative_positions = False, False, True
    pooler_activation, encoder_has_pooler, pretrains_pooler = GELU, False, False
    option_defaults = {"position_buckets": 256}
    config_keys = {"classifier_dropout": "cls_dropout"}
    fixed_config = {
        "relative_attention": True,
        "position_biased_input": False,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "pos_att_type": ["c2p", "p2c"],
        "max_relative_positions": -1,
        "conv_kernel_size": 0,
        "type_vocab_size": 0,
        "pooler_hidden_act": "gelu",
    }

    def parse(self, config: dict[str, Any], origin: str) -> Architecture:
        terms = config.get("pos_att_type") or []
        terms = terms if isinstance(terms, list) else str(terms).lower().split("|")
        terms = sorted(str(term).strip() for term in terms)
        return super().parse(_IF_ABSENT | config | {"pos_att_type": terms}, origin)

    def to_config(self, arch: Architecture) -> dict[str, Any]:
        return super().to_config(arch) | {"pooler_hidden_size": arch.hidden_size}

    def embedding_shapes(self, arch: Architecture) -> Shapes:
        table = {_RELATIVE: (2 * int(self.option(arch, "position_buckets")), arch.hidden_size)}
        return (
            super().embedding_shapes(arch) | table | norm_shapes(_RELATIVE_NORM, arch.hidden_size)
        )

    def relative_positions(self, context: ForwardContext, number: int) -> RelativePositions:
        ops, rows, layer = context.ops, context.inputs.rows, self.layer_name(number)

        def embed_distances() -> list[Any]:
            embedded = context.by_distance(_RELATIVE, *self._table_rows(context.architecture))
            weights = context.norm_weights(_RELATIVE_NORM)
            return [ops.norm(rows, x, *weights, self.epsilon) for x in embedded]

        # Each example projects its own distances. That repeats work, but it keeps an example's
        # arithmetic and its sampling independent of the other examples and of the devices.
        keys, queries = [], []
        for x in context.once(embed_distances):
            x = ops.dropout(rows, x, context.dropout_at(number, DropoutSite.EMBEDDINGS))
            keys.append(context.dense(f"{layer}/key", rows, x))
            queries.append(context.dense(f"{layer}/query", rows, x))
        return RelativePositions(keys=ByDistance(*keys), queries=ByDistance(*queries))

    def layer_cost(self, arch: Architecture) -> LayerCost:
        cost, hidden = super().layer_cost(arch), arch.hidden_size
        saved, repeated = cost.saved_floats + 6 * hidden, 4 * hidden * hidden
        return cost._replace(saved_floats=saved, repeated_weights=repeated)

    def attention_pairs(self, arch: Architecture, lengths: np.ndarray) -> np.ndarray:
        return 3 * lengths**2

    def _table_rows(self, arch: Architecture) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's row for a key at each distance after its query, and before it.

        Near distances have a row each. Farther ones share rows, on a logarithmic scale.
        """
        span, positions = int(self.option(arch, "position_buckets")), arch.max_position_embeddings
        near, buckets = span // 2, np.arange(positions)
        if near and positions > near + 1:
            logs = np.log((buckets[near + 1 :] / near).astype(np.float32))
            buckets[near + 1 :] = near + np.ceil(logs / logs[-1] * (near - 1))
        return np.maximum(span - buckets, 0), np.minimum(span + buckets, 2 * span - 1)
