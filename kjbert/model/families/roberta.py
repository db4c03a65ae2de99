"""RoBERTa and XLM-R: no segments, and a pooler that belongs to the classifier."""

from kjbert.model.families.bert import BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS, Bert
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.names import renamed


class Roberta(Bert):
    """BERT's layers, with a tokenizer of byte pairs."""

    name, title, class_prefix = "roberta", "RoBERTa", "Roberta"
    tolerates_int8 = False
    names = renamed(
        Bert.names,
        "roberta",
        huggingface={
            "pooler": "classifier.dense",
            "head": "classifier.out_proj",
            "lm_dense": "lm_head.dense",
            "lm_norm": "lm_head.layer_norm",
            "lm_output": "lm_head",
        },
        keras={
            "embeddings/word": "embeddings/token_embedding",
            "embeddings/position": "embeddings/position_embedding",
        },
        preset={
            "embeddings/word": "token_and_position_embedding/token_embedding",
            "embeddings/position": "token_and_position_embedding/position_embedding",
        },
    )
    keras_nlp: KerasNlpClasses | None = KerasNlpClasses(
        "Roberta", "roberta", BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS
    )
    tokenizer_kind = "BPE"
    epsilon, gelu = 1e-5, "erf"
    has_segments, has_constant_segment = False, True
    drops_pooler_input, encoder_has_pooler, pretrains_pooler = True, False, False
    # transformers counts the positions from the number after the padding token's.
    fixed_config, first_position = {"pad_token_id": 1}, 2


class XlmRoberta(Roberta):
    """RoBERTa with SentencePiece."""

    name, title, class_prefix = "xlm-roberta", "XLM-R", "XLMRoberta"
    keras_nlp = KerasNlpClasses("XLMRoberta", "xlm_roberta", BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS)
    tokenizer_kind = "SentencePiece"
