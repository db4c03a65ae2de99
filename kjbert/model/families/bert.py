"""BERT, as KerasNLP's `BertBackbone` computes it. Most other families are variants of it."""

from kjbert.model.context import DropoutSite, ForwardContext, Queries
from kjbert.model.dropout import Array, Dropout
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.families.family import Family
from kjbert.model.names import WORD_EMBEDDINGS, Names, Shapes, dense_shapes, norm_shapes
from kjbert.model.spec import Architecture

BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS = {
    "vocab_size": "vocabulary_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "hidden_size": "hidden_dim",
    "intermediate_size": "intermediate_dim",
    "hidden_dropout_prob": "dropout",
    "max_position_embeddings": "max_sequence_length",
}
BACKBONE_ARGUMENTS = BACKBONE_ARGUMENTS_WITHOUT_SEGMENTS | {"type_vocab_size": "num_segments"}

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
}


class Bert(Family):
    """Absolute position embeddings, and a LayerNorm after each residual connection."""

    name, title, class_prefix = "bert", "BERT", "Bert"
    names, encoder_has_pooler = _NAMES, True
    keras_nlp: KerasNlpClasses | None = KerasNlpClasses("Bert", "bert", BACKBONE_ARGUMENTS)

    def embedding_shapes(self, arch: Architecture) -> Shapes:
        width = arch.embedding_size or arch.hidden_size
        shapes: Shapes = {
            WORD_EMBEDDINGS: (arch.vocab_size, width),
            "embeddings/position": (arch.max_position_embeddings, width),
        }
        if arch.type_vocab_size:
            shapes["embeddings/segment"] = (arch.type_vocab_size, width)
        shapes |= norm_shapes("embeddings/norm", width)
        if arch.embedding_size:
            shapes |= dense_shapes("embeddings/projection", width, arch.hidden_size)
        return shapes

    def layer_shapes(self, arch: Architecture, number: int) -> Shapes:
        layer, hidden, inner = self.layer_name(number), arch.hidden_size, arch.intermediate_size
        shapes: Shapes = {}
        for part in ("query", "key", "value", "attention_output"):
            shapes |= dense_shapes(f"{layer}/{part}", hidden, hidden)
        shapes |= norm_shapes(f"{layer}/attention_norm", hidden)
        shapes |= dense_shapes(f"{layer}/intermediate", hidden, inner)
        shapes |= dense_shapes(f"{layer}/output", inner, hidden)
        return shapes | norm_shapes(f"{layer}/output_norm", hidden)

    def embed(self, context: ForwardContext) -> Array:
        ops, arch, weights = context.ops, context.architecture, context.weights
        inputs, rows = context.inputs, context.inputs.rows
        with ops.scope("embeddings"):
            x = ops.look_up(rows, weights[WORD_EMBEDDINGS], inputs.token_ids)
            addend = ops.look_up(rows, weights["embeddings/position"], inputs.positions)
            if arch.type_vocab_size:
                x = ops.add(x, addend)
                addend = ops.look_up(rows, weights["embeddings/segment"], inputs.segments)
            gamma, beta = context.norm_weights("embeddings/norm")
            x = ops.add_norm(rows, x, addend, gamma, beta, self.epsilon, Dropout())
            x = ops.dropout(rows, x, context.dropout_at(-1, DropoutSite.EMBEDDINGS))
            return context.dense("embeddings/projection", rows, x) if arch.embedding_size else x

    def layer(self, context: ForwardContext, number: int, tokens: Array, queries: Queries) -> Array:
        def add_norm(name: str, branch: Array, residual: Array, site: DropoutSite) -> Array:
            weights = context.norm_weights(f"{self.layer_name(number)}/{name}")
            dropout = context.dropout_at(number, site)
            return context.ops.add_norm(
                queries.rows, branch, residual, *weights, self.epsilon, dropout
            )

        x = queries.select(tokens)
        attended = self.self_attention(context, number, tokens, x, queries)
        x = add_norm("attention_norm", attended, x, DropoutSite.ATTENTION_OUTPUT)
        transformed = self.feed_forward(context, number, x, queries)
        return add_norm("output_norm", transformed, x, DropoutSite.FEED_FORWARD)

    def self_attention(
        self, context: ForwardContext, number: int, tokens: Array, x: Array, queries: Queries
    ) -> Array:
        """Attend from `x`, the queries' rows of `tokens`, and apply the output projection."""
        layer, rows = self.layer_name(number), context.inputs.rows
        query = context.dense(f"{layer}/query", queries.rows, x)
        key, value = (context.dense(f"{layer}/{name}", rows, tokens) for name in ("key", "value"))
        heads, longest = context.architecture.num_attention_heads, context.inputs.longest
        dropout = context.dropout_at(number, DropoutSite.ATTENTION_PROBABILITIES)
        mixed = context.ops.attention(
            queries.rows, rows, query, key, value, heads, longest, dropout
        )
        return context.dense(f"{layer}/attention_output", queries.rows, mixed)

    def feed_forward(
        self, context: ForwardContext, number: int, x: Array, queries: Queries
    ) -> Array:
        """Apply the two wide dense layers, with GELU between them."""
        layer = self.layer_name(number)
        with context.ops.scope("feed_forward"):
            wide = context.dense(f"{layer}/intermediate", queries.rows, x)
            output = context.dense_weights(f"{layer}/output")
            return context.ops.dense_of_gelu(queries.rows, wide, self.gelu, *output)
