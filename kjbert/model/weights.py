"""The weights of a whole model: its family's, and its head's."""

import dataclasses
import math

from kjbert.model.families import family_of
from kjbert.model.heads import PRETRAINED_HEADS, head_of
from kjbert.model.names import Shapes
from kjbert.model.spec import Architecture

_MOST_USED_WORDS = 50_000  # Few data sets have more different tokens.


def weight_shapes(arch: Architecture, num_outputs: int | None = None) -> Shapes:
    """Return the shape of every weight by its name, with the head's if `num_outputs` is given."""
    family, head = family_of(arch), head_of(arch)
    shapes = family.encoder_shapes(arch)
    if head.uses_pooler or family.encoder_has_pooler:
        shapes |= family.pooler_shapes(arch)
    return shapes if num_outputs is None else shapes | head.weight_shapes(arch, num_outputs)


def unused_weights(arch: Architecture) -> Shapes:
    """Return the weights that the encoder carries although the model's head never reads them."""
    family = family_of(arch)
    is_unused = family.encoder_has_pooler and not head_of(arch).uses_pooler
    return family.pooler_shapes(arch) if is_unused else {}


def name_in_format(arch: Architecture, weight: str, column: str) -> tuple[str, str]:
    """Return a weight's layer, as one column of `Names` has it, and its part, as Keras calls it."""
    family, (layer, _, part) = family_of(arch), weight.rpartition("/")
    for head in (head_of(arch), *PRETRAINED_HEADS):
        if names := head.names.get(layer):
            names = names._replace(huggingface=family.head_names.get(layer, names.huggingface))
            return getattr(names, column), part
    return family.name_in_format(weight, column)


def parameter_count(arch: Architecture) -> int:
    """Return the number of weights, without the head's."""
    return sum(math.prod(shape) for shape in weight_shapes(arch).values())


def step_parameter_count(arch: Architecture) -> int:
    """Estimate the number of weights in a step, which holds only the words that its data uses."""
    words = min(arch.vocab_size, _MOST_USED_WORDS)
    return parameter_count(dataclasses.replace(arch, vocab_size=words))
