"""DistilBERT: no segments, and a pooler with ReLU that belongs to the classifier."""

from kjbert.model.families.activations import RELU
from kjbert.model.families.bert import BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.names import renamed

_HUGGINGFACE_NAMES = {
    "layer": "distilbert.transformer.layer.{}.",
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "attention_output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "intermediate": "ffn.lin1",
    "output": "ffn.lin2",
    "output_norm": "output_layer_norm",
    "pooler": "pre_classifier",
    "lm_dense": "vocab_transform",
    "lm_norm": "vocab_layer_norm",
    "lm_output": "vocab_projector",
}
_EMBEDDINGS = {
    "embeddings/word": "token_and_position_embedding/token_embedding",
    "embeddings/position": "token_and_position_embedding/position_embedding",
}


class DistilBert(Bert):
    """BERT's layers, under other names."""

    name, title, class_prefix = "distilbert", "DistilBERT", "DistilBert"
    names = renamed(
        Bert.names, name, huggingface=_HUGGINGFACE_NAMES, keras=_EMBEDDINGS, preset=_EMBEDDINGS
    )
    keras_nlp = KerasNlpClasses("DistilBert", "distil_bert", BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS)
    gelu, has_segments = "erf", False
    pooler_activation, encoder_has_pooler, pretrains_pooler = RELU, False, False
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
