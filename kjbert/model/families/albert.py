"""ALBERT: narrow embeddings with a projection, and one layer that is run again and again."""

from kjbert.model.families.bert import BACKBONE_ARGUMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.names import renamed


class Albert(Bert):
    """Only the published form is supported: one group of one layer."""

    name, title, class_prefix = "albert", "ALBERT", "Albert"
    tolerates_int8 = False
    names = renamed(
        Bert.names,
        "albert",
        huggingface={
            "embeddings/projection": "albert.encoder.embedding_hidden_mapping_in",
            "layer": "albert.encoder.albert_layer_groups.{}.albert_layers.0.",
            **{name: f"attention.{name}" for name in ("query", "key", "value")},
            "attention_output": "attention.dense",
            "attention_norm": "attention.LayerNorm",
            "intermediate": "ffn",
            "output": "ffn_output",
            "output_norm": "full_layer_layer_norm",
            "pooler": "albert.pooler",
            "lm_dense": "predictions.dense",
            "lm_norm": "predictions.LayerNorm",
            "lm_output": "predictions",
        },
        keras={"embeddings/projection": "embedding_projection", "layer": "group_{}_inner_layer_0/"},
    )
    keras_nlp = KerasNlpClasses(
        "Albert",
        "albert",
        BACKBONE_ARGUMENTS | {"embedding_size": "embedding_dim"},
        fixed_arguments={"num_groups": 1, "num_inner_repetitions": 1},
    )
    tokenizer_kind = "SentencePiece"
    shares_layers = may_project = always_projects = True
    config_keys = {"classifier_dropout": "classifier_dropout_prob"}
    config_defaults = {
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "classifier_dropout": 0.1,
    }
    fixed_config = {"num_hidden_groups": 1, "inner_group_num": 1}
