"""XLM-R: RoBERTa with SentencePiece."""

from kjbert.model.families.roberta import Roberta


class XlmRoberta(Roberta):
    name, title, class_prefix, keras_module = "xlm-roberta", "XLM-R", "XLMRoberta", "xlm_roberta"
    keras_tokenizer = "SentencePiece"


XLM_ROBERTA = XlmRoberta()
