"""DistilBERT: no segments, and a pooler with ReLU that belongs to the classifier."""

from kjbert.model.families.activations import RELU
from kjbert.model.families.bert import BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.names import prefixed, renamed

_NAMES = renamed(
    prefixed(Bert.names, "distilbert"),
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
)
_EMBEDDINGS = {
    "word": "token_and_position_embedding/token_embedding",
    "position": "token_and_position_embedding/position_embedding",
}


class DistilBert(Bert):
    """BERT's layers, under other names."""

    name, title, class_prefix = "distilbert", "DistilBERT", "DistilBert"
    names = renamed(renamed(_NAMES, "keras", **_EMBEDDINGS), "preset", **_EMBEDDINGS)
    head_names = {
        "lm_dense": "vocab_transform",
        "lm_norm": "vocab_layer_norm",
        "lm_output": "vocab_projector",
    }
    keras_nlp = KerasNlpClasses("DistilBert", "distil_bert", BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS)
    gelu, has_segments = "erf", False
    pooler_activation, encoder_has_pooler = RELU, False
    config_keys = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
    }
    config_defaults = {"classifier_dropout": 0.2}
