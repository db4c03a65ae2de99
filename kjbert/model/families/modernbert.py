"""ModernBERT: pre-norm layers without biases, rotary positions, local attention and GeGLU."""

import dataclasses
import functools
from typing import Any

import numpy as np

from kjbert.errors import InputError
from kjbert.model.context import DropoutSite, ForwardContext, Queries
from kjbert.model.dropout import Array
from kjbert.model.families.family import Family, LayerCost
from kjbert.model.names import WORD_EMBEDDINGS, Shapes
from kjbert.model.ops import RelativePositions
from kjbert.model.spec import Architecture

_QKV = ("query", "key", "value")
_HUGGINGFACE_NAMES = {
    WORD_EMBEDDINGS: "model.embeddings.tok_embeddings",
    "embeddings/norm": "model.embeddings.norm",
    "layer": "model.layers.{}.",
    "attention_norm": "attn_norm",
    **dict.fromkeys(_QKV, "attn.Wqkv"),
    "attention_output": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    **dict.fromkeys(("gate", "intermediate"), "mlp.Wi"),
    "output": "mlp.Wo",
    "final_norm": "model.final_norm",
    "pooler": "head.dense",
    "pooler_norm": "head.norm",
    "lm_output": "decoder",
}
_LAYER_TYPES = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


class ModernBert(Family):
    """Every few layers attend to the whole text, and the others to a window around each token.

    Its pooler is the pretrained dense layer, GELU and LayerNorm that come before every head.
    KerasNLP has no such backbone.
    """

    name, title, class_prefix = "modernbert", "ModernBERT", "ModernBert"
    names, names_head_by_task = {"huggingface": _HUGGINGFACE_NAMES}, False
    tokenizer_kind, poolings_in_transformers = "BPE", ("cls", "mean")
    epsilon, gelu, has_segments, has_relative_positions = 1e-5, "erf", False, True
    encoder_has_pooler = pretrains_pooler = pooler_serves_every_head = True
    option_defaults = {
        "local_attention": 128,  # the window's width, to both sides together
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
    }
    config_keys = {
        "hidden_act": "hidden_activation",
        "layer_norm_eps": "norm_eps",
        "hidden_dropout_prob": "mlp_dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }
    config_defaults = {
        "max_position_embeddings": 8192,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
    fixed_config = {
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        "classifier_activation": "gelu",
        "decoder_bias": True,
    }

    # The config

    def parse(self, config: dict[str, Any], origin: str) -> Architecture:
        stated = {key: value for key, value in config.items() if key != "position_embedding_type"}
        self._require({"rope_scaling": {}, "is_causal": False}, config, origin)
        ropes = config.get("rope_parameters")  # transformers 5's spelling of the two thetas
        for layer_type, key in _LAYER_TYPES.items():
            rope = ropes.get(layer_type) or ropes if isinstance(ropes, dict) else None
            if isinstance(rope, dict):
                self._require({"rope_type": "default"}, rope, origin)
                stated[key] = rope.get("rope_theta", config.get(key))
        if isinstance(types := config.get("layer_types"), list) and types:
            later_types = [*types[1:], "full_attention"]
            stated["global_attn_every_n_layers"] = later_types.index("full_attention") + 1
        arch = super().parse(stated, origin)
        self._require({"layer_types": self._layer_types(arch)}, config, origin)
        if (
            pooling := config.get("classifier_pooling", "cls")
        ) not in self.poolings_in_transformers:
            raise InputError(f"{origin}: classifier_pooling is {pooling!r}. Set it to cls or mean.")
        if arch.hidden_size // arch.num_attention_heads % 2 or self._window(arch) < 1:
            raise InputError(
                f"{origin}: ModernBERT needs heads of an even width, and a local_attention of 2 or "
                "more. Use the config that belongs to the model."
            )
        return dataclasses.replace(arch, pooling=pooling)

    def to_config(self, arch: Architecture) -> dict[str, Any]:
        more = {"embedding_dropout": arch.hidden_dropout_prob, "classifier_pooling": arch.pooling}
        return super().to_config(arch) | more

    # The weights

    def embedding_shapes(self, arch: Architecture) -> Shapes:
        hidden = arch.hidden_size
        return {WORD_EMBEDDINGS: (arch.vocab_size, hidden), "embeddings/norm/gamma": (hidden,)}

    def layer_shapes(self, arch: Architecture, number: int) -> Shapes:
        hidden, inner = arch.hidden_size, arch.intermediate_size
        # The first layer has no norm of its own, since that of the embeddings comes just before.
        shapes: Shapes = {"attention_norm/gamma": (hidden,)} if number else {}
        shapes |= {f"{name}/kernel": (hidden, hidden) for name in (*_QKV, "attention_output")}
        shapes["feed_forward_norm/gamma"] = (hidden,)
        shapes |= dict.fromkeys(("gate/kernel", "intermediate/kernel"), (hidden, inner))
        shapes["output/kernel"] = (inner, hidden)
        return {f"{self.layer_name(number)}/{name}": shape for name, shape in shapes.items()}

    def encoder_shapes(self, arch: Architecture) -> Shapes:
        return super().encoder_shapes(arch) | {"final_norm/gamma": (arch.hidden_size,)}

    def pooler_shapes(self, arch: Architecture) -> Shapes:
        hidden = arch.hidden_size
        return {"pooler/kernel": (hidden, hidden), "pooler_norm/gamma": (hidden,)}

    # The forward pass

    def embed(self, context: ForwardContext) -> Array:
        ops, rows = context.ops, context.inputs.rows
        with ops.scope("embeddings"):
            x = ops.look_up(rows, context.weights[WORD_EMBEDDINGS], context.inputs.token_ids)
            x = self._norm(context, "embeddings/norm", rows, x)
            return ops.dropout(rows, x, context.dropout_at(-1, DropoutSite.EMBEDDINGS))

    def layer(self, context: ForwardContext, number: int, tokens: Array, queries: Queries) -> Array:
        ops, layer, rows = context.ops, self.layer_name(number), queries.rows

        def add_branch(x: Array, name: str, inner: Array, site: DropoutSite) -> Array:
            branch = context.dense(f"{layer}/{name}", rows, inner)
            return ops.add(x, ops.dropout(rows, branch, context.dropout_at(number, site)))

        attended = queries.select(self._attend(context, number, tokens))
        x = queries.select(tokens)
        x = add_branch(x, "attention_output", attended, DropoutSite.ATTENTION_OUTPUT)
        with ops.scope("feed_forward"):
            normed = self._norm(context, f"{layer}/feed_forward_norm", rows, x)
            gate = context.dense(f"{layer}/gate", rows, normed)
            wide = context.dense(f"{layer}/intermediate", rows, normed)
            wide = ops.gated_gelu(rows, gate, wide, self.gelu)
            return add_branch(x, "output", wide, DropoutSite.FEED_FORWARD)

    def encode(self, context: ForwardContext, queries: Queries) -> Array:
        return self._norm(context, "final_norm", queries.rows, super().encode(context, queries))

    def pool(self, context: ForwardContext, summary: Array) -> Array:
        ops, rows = context.ops, context.inputs.head_rows
        x = ops.gelu(rows, ops.exact_dense(rows, summary, *context.dense_weights("pooler")), "erf")
        return self._norm(context, "pooler_norm", rows, x)

    def _attend(self, context: ForwardContext, number: int, tokens: Array) -> Array:
        """Apply a layer's first norm and its attention, up to the output projection."""
        arch, inputs, layer = context.architecture, context.inputs, self.layer_name(number)
        if number:
            tokens = self._norm(context, f"{layer}/attention_norm", inputs.rows, tokens)
        query, key, value = (context.dense(f"{layer}/{name}", inputs.rows, tokens) for name in _QKV)
        layer_type = self._layer_types(arch)[number]
        theta = self.option(arch, _LAYER_TYPES[layer_type])
        size = arch.hidden_size // arch.num_attention_heads
        table = _rotations(theta, size, arch.max_position_embeddings)
        query, key = (context.ops.rotate(x, inputs.positions, table) for x in (query, key))
        relative = RelativePositions(self._window(arch) if layer_type != "full_attention" else 0)
        return context.attention(number, inputs.rows, query, key, value, relative)

    def _norm(self, context: ForwardContext, name: str, rows: Any, x: Array) -> Array:
        return context.ops.norm(rows, x, *context.norm_weights(name), self.epsilon)

    def _layer_types(self, arch: Architecture) -> list[str]:
        every, (whole, local) = self.option(arch, "global_attn_every_n_layers"), _LAYER_TYPES
        return [local if number % every else whole for number in range(arch.num_hidden_layers)]

    def _window(self, arch: Architecture) -> int:
        return int(self.option(arch, "local_attention")) // 2

    # The cost

    def layer_cost(self, arch: Architecture) -> LayerCost:
        saved = 8 * arch.hidden_size + 3 * arch.intermediate_size
        return super().layer_cost(arch)._replace(saved_floats=saved)

    def attention_pairs(self, arch: Architecture, lengths: np.ndarray) -> np.ndarray:
        whole = self._layer_types(arch).count("full_attention") / arch.num_hidden_layers
        local_keys = np.minimum(lengths, 2 * self._window(arch) + 1)
        return lengths * (whole * lengths + (1 - whole) * local_keys)


@functools.lru_cache(4)
def _rotations(theta: float, size: int, positions: int) -> np.ndarray:
    """Return the table of `Ops.rotate`. Its angles are rounded to float32, as in transformers."""
    frequencies = (1 / theta ** (np.arange(0, size, 2) / size)).astype(np.float32)
    angles = np.arange(positions, dtype=np.float32)[:, None] * frequencies
    return np.concatenate([np.cos(angles, dtype=float), np.sin(angles, dtype=float)], 1, dtype="f4")
