"""RoBERTa and XLM-R: no segments, and a pooler that belongs to the classifier."""

from kjbert.model.families.bert import BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.names import prefixed, renamed

_NAMES = renamed(prefixed(Bert.names, "roberta"), "huggingface", pooler="classifier.dense")
_NAMES = renamed(
    _NAMES, "keras", word="embeddings/token_embedding", position="embeddings/position_embedding"
)
_NAMES = renamed(
    _NAMES,
    "preset",
    word="token_and_position_embedding/token_embedding",
    position="token_and_position_embedding/position_embedding",
)


class Roberta(Bert):
    """BERT's layers, with a tokenizer of byte pairs."""

    name, title, class_prefix = "roberta", "RoBERTa", "Roberta"
    names = _NAMES
    head_names = {
        "head": "classifier.out_proj",
        "lm_dense": "lm_head.dense",
        "lm_norm": "lm_head.layer_norm",
        "lm_output": "lm_head",
    }
    keras_nlp = KerasNlpClasses("Roberta", "roberta", BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS)
    tokenizer_kind = "BPE"
    epsilon, gelu, has_segments = 1e-5, "erf", False
    drops_pooler_input, encoder_has_pooler = True, False
    # transformers counts the positions from the number after the padding token's.
    fixed_config, first_position = {"pad_token_id": 1}, 2


class XlmRoberta(Roberta):
    """RoBERTa with SentencePiece."""

    name, title, class_prefix = "xlm-roberta", "XLM-R", "XLMRoberta"
    keras_nlp = KerasNlpClasses("XLMRoberta", "xlm_roberta", BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS)
    tokenizer_kind = "SentencePiece"
