"""ELECTRA's discriminator: a projection in the small model, and a pooler with GELU."""

from kjbert.model.families.activations import GELU
from kjbert.model.families.bert import BACKBONE_ARGUMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.names import renamed

_HUGGINGFACE_NAMES = {
    "pooler": "classifier.dense",
    "head": "classifier.out_proj",
    "lm_dense": "generator_predictions.dense",
    "lm_norm": "generator_predictions.LayerNorm",
    "lm_output": "generator_lm_head",
}


class Electra(Bert):
    """The KerasNLP backbone's pooler was never trained, and holds the classifier's first layer."""

    name, title, class_prefix = "electra", "ELECTRA", "Electra"
    tolerates_int8 = False
    names = renamed(Bert.names, "electra", huggingface=_HUGGINGFACE_NAMES)
    keras_nlp = KerasNlpClasses(
        "Electra",
        "electra",
        BACKBONE_ARGUMENTS | {"vocab_size": "vocab_size", "embedding_size": "embedding_dim"},
        has_classifier=False,
    )
    pooler_activation, drops_pooler_input, pretrains_pooler = GELU, True, False
    may_project = True
