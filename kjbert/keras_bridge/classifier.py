"""The Keras model: KerasNLP's backbone with a head, and its variables under kjbert's names."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from kjbert.model.families import Family, family_of, family_of_backbone, weight_shapes
from kjbert.runtime.background import background
from kjbert.runtime.keras_import import import_keras, import_keras_nlp
from kjbert.model.spec import Architecture, Weights

keras, keras_nlp = import_keras(), import_keras_nlp()
T = TypeVar("T")


class Classifier(keras.Model):  # type: ignore[name-defined]
    """The layers of KerasNLP's text classifier, whose `fit` would need TensorFlow or grain."""

    def __init__(
        self,
        backbone: Any,
        num_outputs: int,
        attention_dropout: float,
        dropout: float,
        pooling: str = "cls",
        head_dropout: float | None = None,
        head: str = "pooled",
        **more: Any,
    ) -> None:
        family = family_of_backbone(type(backbone).__name__, "The Keras model")
        rate = dropout if head_dropout is None else head_dropout
        # A Dropout built with rate 0 has no seed generator, which `StockEncoder` counts.
        x = _pooled(family, backbone, pooling, rate) if head == "pooled" else _tokens(backbone)
        if head == "words":
            x, last = _word_products(family, backbone, x), _Bias(name="lm_output")
        else:
            last = keras.layers.Dense(num_outputs, name="logits", dtype="float32")
            x = keras.layers.Dropout(rate)(x)
        super().__init__(backbone.input, last(x), **more)
        self.backbone, self.head, self._num_outputs = backbone, last, num_outputs
        # Not `get_config`, which loads TensorFlow.
        names = (*family.backbone_arguments.values(), *family.fixed_arguments)
        arguments = {name: getattr(backbone, name) for name in names}
        self.architecture = dataclasses.replace(
            family.from_arguments(arguments, {}, "The Keras model"),
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=attention_dropout,
            classifier_dropout=head_dropout,
            pooling=pooling,
            head=head,
        )
        self.set_dropout(frozen=0)

    @classmethod
    def without_values(cls, architecture: Architecture, num_outputs: int) -> Any:
        """Build the model and run no initializer. Every weight must then be assigned."""
        hidden = architecture.hidden_dropout_prob
        attention = architecture.attention_probs_dropout_prob

        def build() -> Any:
            family = family_of(architecture)
            arguments = family.arguments(architecture) | {"dropout": hidden or attention}
            kind = getattr(keras_nlp.models, family.backbone_class)
            backbone = kind(**arguments, dtype="float32")
            head = architecture.pooling, architecture.classifier_dropout, architecture.head
            return cls(backbone, num_outputs, attention, hidden, *head)

        model = uninitialized(build)
        for generator in model.non_trainable_variables:
            # As Keras seeds one, so that `keras.utils.set_random_seed` governs it.
            generator.assign(np.array([random.randint(1, 10**9), 0], generator.dtype))
        return model

    def assign(self, weights: Weights) -> None:
        """Take the values of `weights`, the head's included. JAX may share their memory."""
        for name, variable in self.variables_by_name().items():
            variable.assign(np.reshape(weights[name], variable.shape))

    def variables_by_name(self) -> dict[str, Any]:
        """Named as in `weight_shapes`. Attention's have an axis for the heads."""
        return variables_by_name(self, self.architecture)

    def set_dropout(self, frozen: int) -> None:
        """The backbone takes one rate, where a config has two, and frozen layers have none.

        No public attribute leads to these layers. Only the model's own call reads the rates.
        """
        hidden = self.architecture.hidden_dropout_prob
        attention = self.architecture.attention_probs_dropout_prob
        self.backbone.embeddings_dropout.rate = 0.0 if frozen else hidden
        for i, layer in enumerate(keras.tree.flatten(self.backbone.transformer_layers), 1):
            outer, inner = (0.0, 0.0) if i < frozen else (hidden, attention)
            layer._self_attention_dropout.rate = layer._feedforward_dropout.rate = outer
            layer._self_attention_layer._dropout = inner
            layer._self_attention_layer._dropout_layer.rate = inner

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "num_outputs": self._num_outputs,
            "attention_dropout": self.architecture.attention_probs_dropout_prob,
            "dropout": self.architecture.hidden_dropout_prob,
            "pooling": self.architecture.pooling,
            "head_dropout": self.architecture.classifier_dropout,
            "head": self.architecture.head,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(
            **{**config, "backbone": keras.saving.deserialize_keras_object(config["backbone"])}
        )


def variables_by_name(model: Any, architecture: Architecture) -> dict[str, Any]:
    """Of a `Classifier`, or of KerasNLP's own."""
    family, named = family_of(architecture), {}
    owned = {layer.name: layer.weights for layer in (*model.backbone.layers, *model.layers)}
    for name in weight_shapes(architecture, 1):
        place, part = family.locate(name, "keras")
        layer, _, inner = place.partition("/")
        named[name] = next(v for v in owned[layer] if v.path.endswith(f"{inner}/{part}"))
    return named


class _Bias(keras.layers.Layer):  # type: ignore[name-defined]
    def build(self, shape: tuple[int, ...]) -> None:
        self.bias = self.add_weight(shape[-1:], "zeros", name="bias")

    def call(self, x: Any) -> Any:
        return x + self.bias

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


def _word_products(family: Family, backbone: Any, tokens: Any) -> Any:
    words = backbone.token_embedding
    x = keras.layers.Dense(words.output_dim, name="lm_dense")(tokens)
    x = keras.ops.gelu(x, approximate=family.gelu == "tanh")
    x = keras.layers.LayerNormalization(epsilon=family.epsilon, name="lm_norm")(x)
    return words(x, reverse=True)


def _tokens(backbone: Any) -> Any:
    outputs = backbone(backbone.input)
    return outputs["sequence_output"] if isinstance(outputs, dict) else outputs


def _pooled(family: Family, backbone: Any, pooling: str, dropout: float) -> Any:
    """What the head reads."""
    tokens = outputs = backbone(backbone.input)
    if family.backbone_pools:
        tokens, pooler = outputs["sequence_output"], backbone.pooled_dense
        pooler.activation = keras.activations.get(family.pooler.name)  # its own is always tanh
        if pooling == "cls" and not family.drops_summary:
            return outputs["pooled_output"]
    else:
        size, activation = backbone.hidden_dim, family.pooler.name
        pooler = keras.layers.Dense(size, activation, name="pooled_dense", dtype="float32")
    summary = tokens[:, 0]
    if pooling == "mean":
        real = keras.ops.cast(backbone.input["padding_mask"], "float32")[:, :, None]
        total = keras.ops.sum(tokens * real, axis=1)
        summary = total / keras.ops.maximum(keras.ops.sum(real, axis=1), 1)
    return pooler(keras.layers.Dropout(dropout)(summary) if family.drops_summary else summary)


def uninitialized(build: Callable[[], T]) -> T:
    """Call `build`, whose new variables get a shape and no value.

    Initializers would take longer than all the rest of a start. Keras lists such variables for each
    thread, to initialize them later, so this runs in a thread that then ends.
    """

    def without_values() -> T:
        with keras.StatelessScope(initialize_variables=False):
            return build()

    return background(without_values).result()
