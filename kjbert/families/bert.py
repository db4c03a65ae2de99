"""BERT, as KerasNLP's `BertBackbone` computes it."""

from typing import Any

from kjbert.errors import InputError
from kjbert.families.family import Family, Names, Shapes, dense, norm
from kjbert.spec import Architecture

# Google's "gelu" is the tanh form. Hugging Face's is the erf form, less than 5e-4 away from it.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_accurate")

_ARGUMENTS = {
    "vocab_size": "vocabulary_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "hidden_size": "hidden_dim",
    "intermediate_size": "intermediate_dim",
    "hidden_dropout_prob": "dropout",
    "max_position_embeddings": "max_sequence_length",
    "type_vocab_size": "num_segments",
}

_NAMES = {
    "embeddings/word": Names(
        huggingface="bert.embeddings.word_embeddings",
        keras="token_embedding",
        preset="reversible_embedding",
        tf1="bert/embeddings/word_embeddings",
    ),
    "embeddings/position": Names(
        huggingface="bert.embeddings.position_embeddings",
        keras="position_embedding",
        preset="position_embedding",
        tf1="bert/embeddings/position_embeddings",
    ),
    "embeddings/segment": Names(
        huggingface="bert.embeddings.token_type_embeddings",
        keras="segment_embedding",
        preset="embedding",
        tf1="bert/embeddings/token_type_embeddings",
    ),
    "embeddings/norm": Names(
        huggingface="bert.embeddings.LayerNorm",
        keras="embeddings_layer_norm",
        preset="layer_normalization",
        tf1="bert/embeddings/LayerNorm",
    ),
    "layer": Names(
        huggingface="bert.encoder.layer.{}.",
        keras="transformer_layer_{}/",
        preset="transformer_encoder_{}/",
        tf1="bert/encoder/layer_{}/",
    ),
    "query": Names(
        huggingface="attention.self.query",
        keras="self_attention_layer/query",
        preset="_self_attention_layer/query_dense",
        tf1="attention/self/query",
        tf2="_attention_layer/_query_dense",
    ),
    "key": Names(
        huggingface="attention.self.key",
        keras="self_attention_layer/key",
        preset="_self_attention_layer/key_dense",
        tf1="attention/self/key",
        tf2="_attention_layer/_key_dense",
    ),
    "value": Names(
        huggingface="attention.self.value",
        keras="self_attention_layer/value",
        preset="_self_attention_layer/value_dense",
        tf1="attention/self/value",
        tf2="_attention_layer/_value_dense",
    ),
    "attention_output": Names(
        huggingface="attention.output.dense",
        keras="self_attention_layer/attention_output",
        preset="_self_attention_layer/output_dense",
        tf1="attention/output/dense",
        tf2="_attention_output_dense",
    ),
    "attention_norm": Names(
        huggingface="attention.output.LayerNorm",
        keras="self_attention_layer_norm",
        preset="_self_attention_layer_norm",
        tf1="attention/output/LayerNorm",
        tf2="_attention_layer_norm",
    ),
    "intermediate": Names(
        huggingface="intermediate.dense",
        keras="feedforward_intermediate_dense",
        preset="_feedforward_intermediate_dense",
        tf1="intermediate/dense",
        tf2="_intermediate_dense",
    ),
    "output": Names(
        huggingface="output.dense",
        keras="feedforward_output_dense",
        preset="_feedforward_output_dense",
        tf1="output/dense",
        tf2="_output_dense",
    ),
    "output_norm": Names(
        huggingface="output.LayerNorm",
        keras="feedforward_layer_norm",
        preset="_feedforward_layer_norm",
        tf1="output/LayerNorm",
        tf2="_output_layer_norm",
    ),
    "pooler": Names("bert.pooler.dense", "pooled_dense", "dense", "bert/pooler/dense"),
    "head": Names("classifier", "logits", "dense"),  # a preset has it in a file of its own
}
# Google's classifier has two bare variables for a head. Its kernel is [labels, hidden].
TF1_HEAD = {"head/kernel": "output_weights", "head/bias": "output_bias"}


class Bert(Family):
    name, title, class_prefix, keras_module = "bert", "BERT", "Bert", "bert"
    tokenizer_kind = "WordPiece"
    epsilon, gelu, first_position = 1e-12, "tanh", 0
    backbone_arguments, names = _ARGUMENTS, _NAMES

    def weight_shapes(self, arch: Architecture, num_outputs: int | None) -> Shapes:
        hidden, inner = arch.hidden_size, arch.intermediate_size
        shapes: Shapes = {
            "embeddings/word": (arch.vocab_size, hidden),
            "embeddings/position": (arch.max_position_embeddings, hidden),
            "embeddings/segment": (arch.type_vocab_size, hidden),
            **norm("embeddings/norm", hidden),
        }
        for i in range(arch.num_hidden_layers):
            for part in ("query", "key", "value", "attention_output"):
                shapes |= dense(f"layer_{i}/{part}", hidden, hidden)
            shapes |= norm(f"layer_{i}/attention_norm", hidden)
            shapes |= dense(f"layer_{i}/intermediate", hidden, inner)
            shapes |= dense(f"layer_{i}/output", inner, hidden)
            shapes |= norm(f"layer_{i}/output_norm", hidden)
        shapes |= dense("pooler", hidden, hidden)
        return shapes if num_outputs is None else shapes | dense("head", hidden, num_outputs)

    def parse(self, config: dict[str, Any], origin: str) -> Architecture:
        self._refuse_other_models(config, origin)
        arch, title = self.read_numbers(config, origin), self.title
        if (width := config.get("embedding_size")) not in (None, arch.hidden_size):
            raise InputError(
                f"{origin}: embedding_size is {width}, but KerasNLP's {title} has embeddings as "
                f"wide as hidden_size ({arch.hidden_size}). Choose a plain {title} model."
            )
        return arch

    def to_config(self, arch: Architecture) -> dict[str, Any]:
        return {
            "model_type": self.name,
            **arch.numbers(),
            "hidden_act": {"tanh": "gelu_new", "erf": "gelu"}[self.gelu],  # as trained
            "layer_norm_eps": self.epsilon,
        }

    def _refuse_other_models(self, config: dict[str, Any], origin: str) -> None:
        # What the backbone computes, whatever a config says.
        fixed = {
            "model_type": self.name,
            "position_embedding_type": "absolute",
            "layer_norm_eps": self.epsilon,
            "is_decoder": False,
            "add_cross_attention": False,
        }
        for key, wanted in fixed.items():
            found = config.get(key)
            # Some configs hold the epsilon after a trip through float32.
            is_epsilon = key == "layer_norm_eps" and isinstance(found, float)
            if found in (None, wanted) or (is_epsilon and abs(config[key] / wanted - 1) < 1e-6):
                continue
            raise InputError(
                f"{origin}: {key} is {found!r}, but KerasNLP's {self.title} always has {wanted!r} "
                f"and would compute something else. Choose a plain {self.title} model."
            )
        if config.get("hidden_act", "gelu") not in _GELUS:
            raise InputError(
                f"{origin}: hidden_act is {config['hidden_act']!r}, but KerasNLP's {self.title} "
                "always uses GELU. Choose a model trained with GELU."
            )
        for key in ("quantization_config", "pruned_heads"):
            if config.get(key):
                raise InputError(
                    f"{origin} has {key}, which kjbert cannot load. Use the full model."
                )


BERT = Bert()
