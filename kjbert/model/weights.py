"""The weights of a whole model: its family's, and its head's."""

import dataclasses
import math
import re

from kjbert.model.families import family_of
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.heads import PRETRAINED_HEADS, head_of
from kjbert.model.names import Shapes
from kjbert.model.spec import Architecture

_MAX_USED_WORDS = 50_000  # Few data sets have more different tokens.


def weight_shapes(arch: Architecture, num_outputs: int | None = None) -> Shapes:
    """Return the shape of every weight by its name, with the head's if `num_outputs` is given."""
    family, head = family_of(arch), head_of(arch)
    shapes = family.encoder_shapes(arch)
    if head.uses_pooler or family.encoder_has_pooler:
        shapes |= family.pooler_shapes(arch)
    return shapes if num_outputs is None else shapes | head.weight_shapes(arch, num_outputs)


def keras_nlp_classes(arch: Architecture) -> KerasNlpClasses | None:
    """Return the classes of the Keras model's backbone, or None if it has none of KerasNLP's."""
    return family_of(arch).keras_nlp if head_of(arch).has_keras_layers else None


def keras_shape(arch: Architecture, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a weight's shape in Keras, where attention's weights have an axis for the heads."""
    classes, heads = keras_nlp_classes(arch), arch.num_attention_heads
    layer, part = name.split("/")[-2:]
    if not (classes and layer in classes.layers_with_heads):
        return shape
    if layer != "attention_output":
        return (*shape[:-1], heads, shape[-1] // heads)
    return (heads, shape[0] // heads, shape[1]) if part == "kernel" else shape


def unused_weights(arch: Architecture) -> Shapes:
    """Return the weights that the encoder carries although the model's head never reads them."""
    family, head = family_of(arch), head_of(arch)
    is_used = head.uses_pooler or (head.per_token and family.pooler_serves_every_head)
    return family.pooler_shapes(arch) if family.encoder_has_pooler and not is_used else {}


def name_in_format(arch: Architecture, weight: str, format_name: str) -> tuple[str, str]:
    """Return the name of a weight's layer in a format of `Names`, and its part as Keras calls it.

    The first is empty if the format has no such layer. A family's names override its head's.
    """
    names: dict[str, str] = {}
    for head in (*PRETRAINED_HEADS, head_of(arch)):
        names.update(head.names.get(format_name, {}))
    names.update(family_of(arch).names.get(format_name, {}))
    layer, _, part = weight.rpartition("/")
    if part not in ("kernel", "bias", "gamma", "beta"):
        layer, part = weight, "embeddings"
    if (match := re.fullmatch(r"layer_(\d+)/(\w+)", layer)) and match[2] in names:
        return names["layer"].format(match[1]) + names[match[2]], part
    return names.get(layer, ""), part


def parameter_count(arch: Architecture) -> int:
    """Return the number of weights, without the head's."""
    return sum(math.prod(shape) for shape in weight_shapes(arch).values())


def step_parameter_count(arch: Architecture) -> int:
    """Estimate the number of weights in a step, which holds only the words that its data uses."""
    words = min(arch.vocab_size, _MAX_USED_WORDS)
    return parameter_count(dataclasses.replace(arch, vocab_size=words))
