"""DistilBERT: no segments, and a pooler with ReLU that belongs to the classifier."""

from kjbert.model.families.activations import RELU
from kjbert.model.families.bert import BERT
from kjbert.model.families.family import Family, prefixed, renamed

_NAMES = renamed(
    prefixed(BERT.names, "distilbert"),
    "huggingface",
    layer="distilbert.transformer.layer.{}.",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    intermediate="ffn.lin1",
    output="ffn.lin2",
    output_norm="output_layer_norm",
    pooler="pre_classifier",
    lm_dense="vocab_transform",
    lm_norm="vocab_layer_norm",
    lm_output="vocab_projector",
)
_EMBEDDINGS = {
    "word": "token_and_position_embedding/token_embedding",
    "position": "token_and_position_embedding/position_embedding",
}
_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
}
_DEFAULTS = {"classifier_dropout": 0.2}
_ARGUMENTS = {k: name for k, name in BERT.backbone_arguments.items() if k != "type_vocab_size"}


class DistilBert(Family):
    name, title = "distilbert", "DistilBERT"
    class_prefix, keras_module = "DistilBert", "distil_bert"
    names = renamed(renamed(_NAMES, "keras", **_EMBEDDINGS), "preset", **_EMBEDDINGS)
    backbone_arguments, config_keys, config_defaults = _ARGUMENTS, _KEYS, _DEFAULTS
    gelu, pooler, backbone_pools = "erf", RELU, False


DISTILBERT = DistilBert()
