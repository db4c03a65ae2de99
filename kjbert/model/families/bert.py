"""BERT, as KerasNLP's `BertBackbone` computes it."""

from kjbert.model.families.family import Family, Names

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
    # Not in BERT itself. A preset numbers its dense layers: see `dataset_name`.
    "embeddings/projection": Names("bert.embeddings_project", "embeddings_projection", "dense"),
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
    "head": Names("classifier", "logits", "dense"),
    "lm_dense": Names("cls.predictions.transform.dense", "lm_dense", ""),
    "lm_norm": Names("cls.predictions.transform.LayerNorm", "lm_norm", ""),
    "lm_output": Names("cls.predictions", "lm_output", ""),
}
# Google's classifier has two bare variables for a head. Its kernel is [labels, hidden].
TF1_HEAD = {"head/kernel": "output_weights", "head/bias": "output_bias"}
TF1_WORD_HEAD = {
    "lm_dense/kernel": "cls/predictions/transform/dense/kernel",
    "lm_dense/bias": "cls/predictions/transform/dense/bias",
    "lm_norm/gamma": "cls/predictions/transform/LayerNorm/gamma",
    "lm_norm/beta": "cls/predictions/transform/LayerNorm/beta",
    "lm_output/bias": "cls/predictions/output_bias",
}


class Bert(Family):
    name, title, class_prefix, keras_module = "bert", "BERT", "Bert", "bert"
    backbone_arguments, names = _ARGUMENTS, _NAMES


BERT = Bert()
