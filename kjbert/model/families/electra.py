"""ELECTRA's discriminator: a projection in the small model, and a pooler with GELU."""

from kjbert.model.families.activations import GELU
from kjbert.model.families.bert import BACKBONE_ARGUMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.names import prefixed, renamed


class Electra(Bert):
    """The KerasNLP backbone's pooler was never trained, and holds the classifier's first layer."""

    name, title, class_prefix = "electra", "ELECTRA", "Electra"
    names = renamed(prefixed(Bert.names, "electra"), "huggingface", pooler="classifier.dense")
    head_names = {
        "head": "classifier.out_proj",
        "lm_dense": "generator_predictions.dense",
        "lm_norm": "generator_predictions.LayerNorm",
        "lm_output": "generator_lm_head",
    }
    keras_nlp = KerasNlpClasses(
        "Electra",
        "electra",
        BACKBONE_ARGUMENTS | {"vocab_size": "vocab_size", "embedding_size": "embedding_dim"},
        has_classifier=False,
    )
    pooler_activation, drops_pooler_input, may_project = GELU, True, True
