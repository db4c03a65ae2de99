"""The Keras model: KerasNLP's backbone with a head, and its variables under kjbert's names."""

import random
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from kjbert.families import family_of, family_of_backbone, weight_shapes
from kjbert.runtime.background import background
from kjbert.runtime.frameworks import import_keras, import_keras_nlp
from kjbert.spec import Architecture, Weights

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
        **more: Any,
    ) -> None:
        outputs = backbone(backbone.input)
        pooled = outputs["pooled_output"]
        if pooling == "mean":
            real = keras.ops.cast(backbone.input["padding_mask"], "float32")[:, :, None]
            total = keras.ops.sum(outputs["sequence_output"] * real, axis=1)
            pooled = backbone.pooled_dense(
                total / keras.ops.maximum(keras.ops.sum(real, axis=1), 1)
            )
        # A Dropout built with rate 0 has no seed generator, which `StockEncoder` counts.
        pooled = keras.layers.Dropout(dropout if head_dropout is None else head_dropout)(pooled)
        head = keras.layers.Dense(num_outputs, name="logits", dtype="float32")
        super().__init__(backbone.input, head(pooled), **more)
        self.backbone, self.head = backbone, head
        family = family_of_backbone(type(backbone).__name__, "The Keras model")
        numbers = {field: getattr(backbone, n) for field, n in family.backbone_arguments.items()}
        numbers.update(hidden_dropout_prob=dropout, attention_probs_dropout_prob=attention_dropout)
        self.architecture = Architecture(
            **numbers, family=family.name, pooling=pooling, classifier_dropout=head_dropout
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
            head = architecture.pooling, architecture.classifier_dropout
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
        family, named = family_of(self.architecture), {}
        owned = {layer.name: layer.weights for layer in (*self.backbone.layers, self.head)}
        for name in weight_shapes(self.architecture, self.head.units):
            place, part = family.locate(name, "keras")
            layer, _, inner = place.partition("/")
            named[name] = next(v for v in owned[layer] if v.path.endswith(f"{inner}/{part}"))
        return named

    def set_dropout(self, frozen: int) -> None:
        """The backbone takes one rate, where a config has two, and frozen layers have none.

        No public attribute leads to these layers. Only the model's own call reads the rates.
        """
        hidden = self.architecture.hidden_dropout_prob
        attention = self.architecture.attention_probs_dropout_prob
        self.backbone.embeddings_dropout.rate = 0.0 if frozen else hidden
        for i, layer in enumerate(self.backbone.transformer_layers, 1):
            outer, inner = (0.0, 0.0) if i < frozen else (hidden, attention)
            layer._self_attention_dropout.rate = layer._feedforward_dropout.rate = outer
            layer._self_attention_layer._dropout = inner
            layer._self_attention_layer._dropout_layer.rate = inner

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "num_outputs": self.head.units,
            "attention_dropout": self.architecture.attention_probs_dropout_prob,
            "dropout": self.architecture.hidden_dropout_prob,
            "pooling": self.architecture.pooling,
            "head_dropout": self.architecture.classifier_dropout,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(
            **{**config, "backbone": keras.saving.deserialize_keras_object(config["backbone"])}
        )


def uninitialized(build: Callable[[], T]) -> T:
    """Call `build`, whose new variables get a shape and no value.

    Initializers would take longer than all the rest of a start. Keras lists such variables for each
    thread, to initialize them later, so this runs in a thread that then ends.
    """

    def without_values() -> T:
        with keras.StatelessScope(initialize_variables=False):
            return build()

    return background(without_values).result()
