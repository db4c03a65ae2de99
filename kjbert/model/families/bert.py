"""BERT, as KerasNLP's `BertBackbone` computes it. Most other families are variants of it."""

from kjbert.model.context import DropoutSite, ForwardContext, Queries
from kjbert.model.dropout import Array, Dropout
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.families.family import Family
from kjbert.model.names import WORD_EMBEDDINGS, Names, Shapes, dense_shapes, norm_shapes
from kjbert.model.ops import NO_RELATIVE_POSITIONS, RelativePositions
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

_QKV = ("query", "key", "value")
# BERT itself has no "embeddings/projection", but some of its variants do.
_NAMES: Names = {
    "huggingface": {
        "embeddings/word": "bert.embeddings.word_embeddings",
        "embeddings/position": "bert.embeddings.position_embeddings",
        "embeddings/segment": "bert.embeddings.token_type_embeddings",
        "embeddings/norm": "bert.embeddings.LayerNorm",
        "embeddings/projection": "bert.embeddings_project",
        "layer": "bert.encoder.layer.{}.",
        **{name: f"attention.self.{name}" for name in _QKV},
        "attention_output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "intermediate": "intermediate.dense",
        "output": "output.dense",
        "output_norm": "output.LayerNorm",
        "pooler": "bert.pooler.dense",
    },
    "keras": {
        "embeddings/word": "token_embedding",
        "embeddings/position": "position_embedding",
        "embeddings/segment": "segment_embedding",
        "embeddings/norm": "embeddings_layer_norm",
        "embeddings/projection": "embeddings_projection",
        "layer": "transformer_layer_{}/",
        **{name: f"self_attention_layer/{name}" for name in (*_QKV, "attention_output")},
        "attention_norm": "self_attention_layer_norm",
        "intermediate": "feedforward_intermediate_dense",
        "output": "feedforward_output_dense",
        "output_norm": "feedforward_layer_norm",
        "pooler": "pooled_dense",
    },
    "preset": {
        "embeddings/word": "reversible_embedding",
        "embeddings/position": "position_embedding",
        "embeddings/segment": "embedding",
        "embeddings/norm": "layer_normalization",
        "embeddings/projection": "dense",  # A preset numbers its dense layers: see `dataset_name`.
        "layer": "transformer_encoder_{}/",
        **{name: f"_self_attention_layer/{name}_dense" for name in _QKV},
        "attention_output": "_self_attention_layer/output_dense",
        "attention_norm": "_self_attention_layer_norm",
        "intermediate": "_feedforward_intermediate_dense",
        "output": "_feedforward_output_dense",
        "output_norm": "_feedforward_layer_norm",
        "pooler": "dense",
    },
    "tf1": {
        "embeddings/word": "bert/embeddings/word_embeddings",
        "embeddings/position": "bert/embeddings/position_embeddings",
        "embeddings/segment": "bert/embeddings/token_type_embeddings",
        "embeddings/norm": "bert/embeddings/LayerNorm",
        "layer": "bert/encoder/layer_{}/",
        **{name: f"attention/self/{name}" for name in _QKV},
        "attention_output": "attention/output/dense",
        "attention_norm": "attention/output/LayerNorm",
        "intermediate": "intermediate/dense",
        "output": "output/dense",
        "output_norm": "output/LayerNorm",
        "pooler": "bert/pooler/dense",
    },
    "tf2": {  # The outer layers have numbers there, and no names.
        "layer": "",
        **{name: f"_attention_layer/_{name}_dense" for name in _QKV},
        "attention_output": "_attention_output_dense",
        "attention_norm": "_attention_layer_norm",
        "intermediate": "_intermediate_dense",
        "output": "_output_dense",
        "output_norm": "_output_layer_norm",
    },
}


class Bert(Family):
    """Absolute position embeddings, and a LayerNorm after each residual connection."""

    name, title, class_prefix = "bert", "BERT", "Bert"
    tolerates_int8 = True
    names = _NAMES
    encoder_has_pooler = pretrains_pooler = True
    has_absolute_positions = True  # whether an embedding of each position is added to the word's
    keras_nlp: KerasNlpClasses | None = KerasNlpClasses("Bert", "bert", BACKBONE_ARGUMENTS)

    def embedding_shapes(self, arch: Architecture) -> Shapes:
        width = arch.embedding_size or arch.hidden_size
        shapes: Shapes = {WORD_EMBEDDINGS: (arch.vocab_size, width)}
        if self.has_absolute_positions:
            shapes["embeddings/position"] = (arch.max_position_embeddings, width)
        if arch.type_vocab_size:
            shapes["embeddings/segment"] = (arch.type_vocab_size, width)
        shapes |= norm_shapes("embeddings/norm", width)
        if arch.embedding_size:
            shapes |= dense_shapes("embeddings/projection", width, arch.hidden_size)
        return shapes

    def layer_shapes(self, arch: Architecture, number: int) -> Shapes:
        layer, hidden, inner = self.layer_name(number), arch.hidden_size, arch.intermediate_size
        shapes: Shapes = {}
        for part in (*_QKV, "attention_output"):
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
            gamma, beta = context.norm_weights("embeddings/norm")
            if self.has_absolute_positions:
                addend = ops.look_up(rows, weights["embeddings/position"], inputs.positions)
                if arch.type_vocab_size:
                    x = ops.add(x, addend)
                    addend = ops.look_up(rows, weights["embeddings/segment"], inputs.segments)
                x = ops.add_norm(rows, x, addend, gamma, beta, self.epsilon, Dropout())
            else:
                x = ops.norm(rows, x, gamma, beta, self.epsilon)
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
        # The kernels take a query's position from its row, so with relative positions every token
        # gets a query. Only the results at `queries` are kept.
        is_relative = self.has_relative_positions
        query_rows, x = (rows, tokens) if is_relative else (queries.rows, x)
        query = context.dense(f"{layer}/query", query_rows, x)
        key, value = (context.dense(f"{layer}/{name}", rows, tokens) for name in ("key", "value"))
        relative = self.relative_positions(context, number)
        mixed = context.attention(number, query_rows, query, key, value, relative)
        mixed = queries.select(mixed) if is_relative else mixed
        return context.dense(f"{layer}/attention_output", queries.rows, mixed)

    def relative_positions(self, context: ForwardContext, number: int) -> RelativePositions:
        """Return what distances add to a layer's scores, in a variant that
        `has_relative_positions`."""
        return NO_RELATIVE_POSITIONS

    def feed_forward(
        self, context: ForwardContext, number: int, x: Array, queries: Queries
    ) -> Array:
        """Apply the two wide dense layers, with GELU between them."""
        layer = self.layer_name(number)
        with context.ops.scope("feed_forward"):
            wide = context.dense(f"{layer}/intermediate", queries.rows, x)
            output = context.dense_weights(f"{layer}/output")
            return context.ops.dense_of_gelu(queries.rows, wide, self.gelu, *output)
