"""The Keras model: KerasNLP's backbone with a head, and its variables under kjbert's names."""

import random
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from kjbert.runtime.background import background
from kjbert.runtime.frameworks import import_keras, import_keras_nlp
from kjbert.spec import Architecture, Weights

keras, keras_nlp = import_keras(), import_keras_nlp()
T = TypeVar("T")

# The ends of the paths of a transformer layer's variables -> kjbert's names.
_LAYER_PARTS = {
    "self_attention_layer/query": "query",
    "self_attention_layer/key": "key",
    "self_attention_layer/value": "value",
    "self_attention_layer/attention_output": "attention_output",
    "self_attention_layer_norm": "attention_norm",
    "feedforward_intermediate_dense": "intermediate",
    "feedforward_output_dense": "output",
    "feedforward_layer_norm": "output_norm",
}


class Classifier(keras.Model):  # type: ignore[name-defined]
    """The layers of KerasNLP's `BertTextClassifier`, whose `fit` would need TensorFlow or grain."""

    def __init__(
        self, backbone: Any, num_outputs: int, attention_dropout: float, dropout: float, **more: Any
    ) -> None:
        # A Dropout built with rate 0 has no seed generator, which `StockEncoder` counts.
        pooled = keras.layers.Dropout(dropout)(backbone(backbone.input)["pooled_output"])
        head = keras.layers.Dense(num_outputs, name="logits", dtype="float32")
        super().__init__(backbone.input, head(pooled), **more)
        self.backbone, self.head = backbone, head
        self.architecture = Architecture(
            backbone.vocabulary_size,
            backbone.hidden_dim,
            backbone.num_layers,
            backbone.num_heads,
            backbone.intermediate_dim,
            backbone.max_sequence_length,
            backbone.num_segments,
            dropout,
            attention_dropout,
        )
        self.set_dropout(frozen=0)

    @classmethod
    def without_values(cls, architecture: Architecture, num_outputs: int) -> Any:
        """Build the model and run no initializer. Every weight must then be assigned."""
        hidden = architecture.hidden_dropout_prob
        attention = architecture.attention_probs_dropout_prob

        def build() -> Any:
            backbone = keras_nlp.models.BertBackbone(
                vocabulary_size=architecture.vocab_size,
                num_layers=architecture.num_hidden_layers,
                num_heads=architecture.num_attention_heads,
                hidden_dim=architecture.hidden_size,
                intermediate_dim=architecture.intermediate_size,
                dropout=hidden or attention,
                max_sequence_length=architecture.max_position_embeddings,
                num_segments=architecture.type_vocab_size,
                dtype="float32",
            )
            return cls(backbone, num_outputs, attention, hidden)

        model = uninitialized(build)
        for generator in model.non_trainable_variables:
            # As Keras seeds one, so that `keras.utils.set_random_seed` governs it.
            generator.assign(np.array([random.randint(1, 10**9), 0], generator.dtype))
        return model

    def assign(self, weights: Weights) -> None:
        """Take the values of `weights`, the head's included."""
        for name, variable in self.variables_by_name().items():
            variable.assign(np.reshape(weights[name], variable.shape))

    def variables_by_name(self) -> dict[str, Any]:
        """Named as in `spec.weight_shapes`. Attention's have an axis for the heads."""
        backbone = self.backbone
        named = {
            "embeddings/word": backbone.token_embedding.embeddings,
            "embeddings/position": backbone.position_embedding.position_embeddings,
            "embeddings/segment": backbone.segment_embedding.embeddings,
        }
        named |= {f"embeddings/norm/{v.name}": v for v in backbone.embeddings_layer_norm.weights}
        for i, layer in enumerate(backbone.transformer_layers):
            for variable in layer.weights:
                owner = variable.path.removesuffix(f"/{variable.name}")
                part = next(name for end, name in _LAYER_PARTS.items() if owner.endswith(end))
                named[f"layer_{i}/{part}/{variable.name}"] = variable
        for name, layer in (("pooler", backbone.pooled_dense), ("head", self.head)):
            named |= {f"{name}/{variable.name}": variable for variable in layer.weights}
        return named

    def set_dropout(self, frozen: int) -> None:
        """`BertBackbone` takes one rate, where BERT's config has two, and frozen layers have none.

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
