"""The Keras model: a backbone with a head, and its variables under kjbert's names."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from kjbert.keras_bridge.forward_layer import ForwardLayer
from kjbert.model.families import family_of, family_of_backbone
from kjbert.model.heads import head_of
from kjbert.model.spec import Architecture, Weights
from kjbert.model.weights import keras_nlp_classes, name_in_format, weight_shapes
from kjbert.runtime.background import background
from kjbert.runtime.keras_import import import_keras, import_keras_nlp

keras = import_keras()
T = TypeVar("T")


class Classifier(keras.Model):  # type: ignore[name-defined]
    """Maps token ids, segments and a padding mask to logits.

    It has the layers of KerasNLP's text classifier, whose own `fit` would need TensorFlow or grain.
    For a sentence encoder, and where KerasNLP lacks the family, the `backbone` is kjbert's
    `ForwardLayer`, which includes the head. The other arguments are fields of `Architecture` that a
    KerasNLP backbone does not hold.
    """

    def __init__(
        self,
        backbone: Any,
        num_outputs: int,
        attention_dropout: float,
        dropout: float,
        pooling: str = "cls",
        head_dropout: float | None = None,
        head: str = "pooled",
        **kwargs: Any,
    ) -> None:
        if isinstance(backbone, ForwardLayer):
            arch, inputs = backbone.architecture, backbone.new_inputs()
            logits = backbone(inputs)
        else:
            arch = dataclasses.replace(
                _architecture_of(backbone),
                hidden_dropout_prob=dropout,
                attention_probs_dropout_prob=attention_dropout,
                classifier_dropout=head_dropout,
                pooling=pooling,
                head=head,
            )
            inputs = backbone.input
            logits = head_of(arch).keras_logits(keras, arch, backbone, num_outputs)
        super().__init__(inputs, logits, **kwargs)
        self.backbone, self.head = backbone, self.layers[-1]
        self.architecture, self.num_outputs = arch, num_outputs
        self.set_dropout(frozen=0)

    @classmethod
    def without_values(cls, architecture: Architecture, num_outputs: int) -> Any:
        """Build the model and run no initializer. Every weight must then be assigned."""
        family, hidden = family_of(architecture), architecture.hidden_dropout_prob
        attention = architecture.attention_probs_dropout_prob

        def build() -> Any:
            if classes := keras_nlp_classes(architecture):
                kind = getattr(import_keras_nlp().models, classes.backbone_class)
                # A Dropout of rate 0 has no seed generator, and could not be given a rate later.
                arguments = family.backbone_arguments(architecture)
                backbone = kind(**arguments | {"dropout": hidden or attention}, dtype="float32")
            else:
                backbone = ForwardLayer(dataclasses.asdict(architecture), num_outputs)
            head = architecture.pooling, architecture.classifier_dropout, architecture.head
            return cls(backbone, num_outputs, attention, hidden, *head)

        model = uninitialized(build)
        for generator in model.non_trainable_variables:
            # Keras seeds one in this way, so that `keras.utils.set_random_seed` governs it.
            generator.assign(np.array([random.randint(1, 10**9), 0], generator.dtype))
        return model

    def assign(self, weights: Weights) -> None:
        """Take the values of `weights`, the head's included. JAX may share their memory."""
        for name, variable in self.variables_by_name().items():
            variable.assign(np.reshape(weights[name], variable.shape))

    def variables_by_name(self) -> dict[str, Any]:
        """Return the variables under the names of `weight_shapes`, each in its `keras_shape`."""
        if isinstance(self.backbone, ForwardLayer):
            return self.backbone.variables_by_name()
        return variables_by_name(self, self.architecture)

    def set_dropout(self, frozen: int) -> None:
        """Give the layers the architecture's rates, and none to the first `frozen` blocks.

        A KerasNLP backbone takes one rate where a config has two, and no public attribute leads to
        these layers. Only a call of the Keras model reads the rates.
        """
        if not (classes := keras_nlp_classes(self.architecture)):
            self.backbone.frozen = frozen
            return
        hidden = self.architecture.hidden_dropout_prob
        attention = self.architecture.attention_probs_dropout_prob
        self.backbone.embeddings_dropout.rate = 0.0 if frozen else hidden
        for i, layer in enumerate(keras.tree.flatten(self.backbone.transformer_layers), 1):
            outer, inner = (0.0, 0.0) if i < frozen else (hidden, attention)
            layer._self_attention_dropout.rate = layer._feedforward_dropout.rate = outer
            layer._self_attention_layer._dropout = inner
            for name in classes.attention_dropouts:
                getattr(layer._self_attention_layer, name).rate = inner

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "num_outputs": self.num_outputs,
            "attention_dropout": self.architecture.attention_probs_dropout_prob,
            "dropout": self.architecture.hidden_dropout_prob,
            "pooling": self.architecture.pooling,
            "head_dropout": self.architecture.classifier_dropout,
            "head": self.architecture.head,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        import_keras_nlp()  # which registers its backbones
        backbone = keras.saving.deserialize_keras_object(config["backbone"])
        return cls(**config | {"backbone": backbone})


def variables_by_name(model: Any, architecture: Architecture) -> dict[str, Any]:
    """Return the variables of any classifier on a KerasNLP backbone, under kjbert's names."""
    named = {}
    by_layer = {layer.name: layer.weights for layer in (*model.backbone.layers, *model.layers)}
    for name in weight_shapes(architecture, 1):
        path, part = name_in_format(architecture, name, "keras")
        layer, _, inner = path.partition("/")
        endings = f"{inner}/{part}", f"/{inner}"  # the second for a variable that is no layer's
        named[name] = next(v for v in by_layer[layer] if v.path.endswith(endings))
    return named


def uninitialized(build: Callable[[], T]) -> T:
    """Call `build`, whose new variables get a shape and no value.

    Initializers would take longer than all the rest of a start. Keras lists such variables for each
    thread, to initialize them later, so this runs in a thread that then ends.
    """

    def without_values() -> T:
        with keras.StatelessScope(initialize_variables=False):
            return build()

    return background(without_values).result()


def _architecture_of(backbone: Any) -> Architecture:
    """Read a KerasNLP backbone's attributes. Its `get_config` would load TensorFlow."""
    family = family_of_backbone(type(backbone).__name__, "The Keras model")
    assert family.keras_nlp
    names = (*family.keras_nlp.arguments.values(), *family.keras_nlp.fixed_arguments)
    arguments = {name: getattr(backbone, name) for name in names}
    return family.parse_backbone_arguments(arguments, {}, "The Keras model")
