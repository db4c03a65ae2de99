"""RoBERTa: byte pairs, no segments, and a pooler that belongs to the classifier."""

from kjbert.model.families.bert import BERT
from kjbert.model.families.family import Family, prefixed, renamed

_NAMES = prefixed(BERT.names, "roberta")
_NAMES = renamed(
    _NAMES,
    "huggingface",
    pooler="classifier.dense",
    head="classifier.out_proj",
    lm_dense="lm_head.dense",
    lm_norm="lm_head.layer_norm",
    lm_output="lm_head",
)
_NAMES = renamed(
    _NAMES, "keras", word="embeddings/token_embedding", position="embeddings/position_embedding"
)
_NAMES = renamed(
    _NAMES,
    "preset",
    word="token_and_position_embedding/token_embedding",
    position="token_and_position_embedding/position_embedding",
)
_ARGUMENTS = {k: name for k, name in BERT.backbone_arguments.items() if k != "type_vocab_size"}
_FIXED = {"pad_token_id": 1}  # transformers counts the positions from the next number


class Roberta(Family):
    name, title, class_prefix, keras_module = "roberta", "RoBERTa", "Roberta", "roberta"
    names, backbone_arguments = _NAMES, _ARGUMENTS
    epsilon, gelu, drops_summary = 1e-5, "erf", True
    keras_tokenizer, backbone_pools = "BPE", False
    fixed_config, first_position = _FIXED, 2


ROBERTA = Roberta()
