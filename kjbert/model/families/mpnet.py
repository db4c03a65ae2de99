"""MPNet: RoBERTa's layers and heads, with a learnt bias on attention's scores for each distance."""

import numpy as np

from kjbert.model.context import ForwardContext
from kjbert.model.families.roberta import Roberta
from kjbert.model.names import Shapes
from kjbert.model.ops import ByDistance, RelativePositions
from kjbert.model.spec import Architecture

_BIAS, _BUCKETS = "embeddings/relative_bias", 32  # one table for all layers
# The first distance of each bucket for the keys before a query. Those after it have the next 16.
_BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)

_HUGGINGFACE_NAMES = {
    **{
        key: name.replace("roberta.", "mpnet.")
        for key, name in Roberta.names["huggingface"].items()
    },
    _BIAS: "mpnet.encoder.relative_attention_bias",
    **{name: f"attention.attn.{name[0]}" for name in ("query", "key", "value")},
    "attention_output": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}


class MpNet(Roberta):
    """It keeps absolute positions too. KerasNLP has no such backbone."""

    name, title, class_prefix = "mpnet", "MPNet", "MPNet"
    tolerates_int8 = True
    names, keras_nlp = {"huggingface": _HUGGINGFACE_NAMES}, None
    tokenizer_kind, tokenizer_defaults = "WordPiece", {"cls_token": "<s>"}
    has_constant_segment, has_relative_positions = False, True
    fixed_config = {"pad_token_id": 1, "relative_attention_num_buckets": _BUCKETS}

    def embedding_shapes(self, arch: Architecture) -> Shapes:
        return super().embedding_shapes(arch) | {_BIAS: (_BUCKETS, arch.num_attention_heads)}

    def relative_positions(self, context: ForwardContext, number: int) -> RelativePositions:
        def look_up_biases() -> ByDistance:
            distances = np.arange(context.architecture.max_position_embeddings)
            behind = np.searchsorted(_BUCKET_STARTS, distances, "right") - 1
            ahead = np.where(distances, behind + _BUCKETS // 2, 0)
            return context.by_distance(_BIAS, ahead, behind)

        return RelativePositions(bias=context.once(look_up_biases))
