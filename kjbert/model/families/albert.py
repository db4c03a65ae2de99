"""ALBERT: narrow embeddings with a projection, and one layer that is run again and again."""

from kjbert.model.families.bert import BERT
from kjbert.model.families.family import Family, prefixed, renamed

_NAMES = renamed(
    prefixed(BERT.names, "albert"),
    "huggingface",
    projection="albert.encoder.embedding_hidden_mapping_in",
    layer="albert.encoder.albert_layer_groups.{}.albert_layers.0.",
    query="attention.query",
    key="attention.key",
    value="attention.value",
    attention_output="attention.dense",
    attention_norm="attention.LayerNorm",
    intermediate="ffn",
    output="ffn_output",
    output_norm="full_layer_layer_norm",
    pooler="albert.pooler",
    lm_dense="predictions.dense",
    lm_norm="predictions.LayerNorm",
    lm_output="predictions",
)
_ARGUMENTS = {**BERT.backbone_arguments, "embedding_size": "embedding_dim"}
_KEYS = {"classifier_dropout": "classifier_dropout_prob"}
_DEFAULTS = {
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "classifier_dropout": 0.1,
}
_ONE_GROUP = {"num_hidden_groups": 1, "inner_group_num": 1}
_ONE_GROUP_IN_KERAS = {"num_groups": 1, "num_inner_repetitions": 1}


class Albert(Family):
    name, title, class_prefix, keras_module = "albert", "ALBERT", "Albert", "albert"
    names = renamed(
        _NAMES, "keras", projection="embedding_projection", layer="group_{}_inner_layer_0/"
    )
    backbone_arguments, config_keys, config_defaults = _ARGUMENTS, _KEYS, _DEFAULTS
    shares_layers, always_projects, keras_tokenizer = True, True, "SentencePiece"
    fixed_config, fixed_arguments = _ONE_GROUP, _ONE_GROUP_IN_KERAS


ALBERT = Albert()
