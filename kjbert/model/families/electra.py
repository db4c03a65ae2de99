"""ELECTRA's discriminator: a projection in the small model, and a pooler with GELU.

KerasNLP has no classifier for it. The backbone's tanh pooler was never trained, and holds this one.
"""

from kjbert.model.families.activations import GELU
from kjbert.model.families.bert import BERT
from kjbert.model.families.family import Family, prefixed, renamed

_NAMES = renamed(
    prefixed(BERT.names, "electra"),
    "huggingface",
    pooler="classifier.dense",
    head="classifier.out_proj",
    lm_dense="generator_predictions.dense",
    lm_norm="generator_predictions.LayerNorm",
    lm_output="generator_lm_head",
)
_ARGUMENTS = {
    **BERT.backbone_arguments,
    "vocab_size": "vocab_size",
    "embedding_size": "embedding_dim",
}


class Electra(Family):
    name, title, class_prefix, keras_module = "electra", "ELECTRA", "Electra", "electra"
    names, backbone_arguments = _NAMES, _ARGUMENTS
    pooler, drops_summary, keras_classifier = GELU, True, False


ELECTRA = Electra()
