"""What every importer returns, and the check of its tensors against its config."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kjbert.errors import InputError
from kjbert.model.familiarity import Familiarity
from kjbert.model.families import family_of
from kjbert.model.heads import PRETRAINED_HEADS, head_of
from kjbert.model.heads.head import Head
from kjbert.model.names import Shapes
from kjbert.model.spec import Architecture
from kjbert.model.weights import keras_shape, weight_shapes
from kjbert.tasks import Task
from kjbert.weights.tensors import Tensor
from kjbert.weights.tokenizers.vocabulary import StoredTokenizer


@dataclass(frozen=True)
class StoredModel:
    """A model as an importer found it. Its tensors are neither checked nor read yet."""

    kind: Literal["huggingface", "preset", "tensorflow", "random"]
    origin: str  # the model's name or path, for messages
    architecture: Architecture
    config_origin: str  # the file that `architecture` came from
    tensors: dict[str, Tensor]  # under the names of `weight_shapes`
    key_of: Callable[[str], str]  # gives the format's name for a weight, to report a missing one
    task: Task | None = None
    tokenizer: StoredTokenizer | None = None
    lower_case: bool | None = None
    pinned: str | None = None  # its name on Hugging Face, with the commit
    described: bool = False  # whether it has a kjbert.json, which states its task
    folder: Path | None = None  # of a Hugging Face model, which may hold a sentence encoder's files
    familiarity: Familiarity | None = None

    def has_pretrained(self, head: Head) -> bool:
        """Return whether `head` is one of pretraining, and all its weights are here and fit."""
        needed = head.weight_shapes(self.architecture, 0)
        return head.is_pretrained and needed.items() <= shapes_of(self.tensors).items()


def shapes_of(tensors: dict[str, Tensor]) -> Shapes:
    """Return the shape of each tensor, with kernels as [inputs, outputs]."""
    return {name: t.shape[::-1] if t.transposed else t.shape for name, t in tensors.items()}


def usable_length(stated: object, arch: Architecture) -> int:
    """Return the length that a model's files state, or its positions if they state no smaller."""
    positions = arch.max_position_embeddings
    return int(stated) if isinstance(stated, int | float) and 0 < stated < positions else positions


def names_to_find(arch: Architecture) -> list[str]:
    """Return the weights to look for in a file. One is of a further layer, to notice a surplus."""
    further_layer = family_of(arch).layer_shapes(arch, arch.num_hidden_layers)
    return [*weight_shapes(arch, 1), next(iter(further_layer))]


def pretrained_head_weights(arch: Architecture) -> list[str]:
    """Return the names of the weights that a model may carry from its pretraining."""
    return [name for head in PRETRAINED_HEADS for name in head.weight_shapes(arch, 0)]


def check_tensors(model: StoredModel) -> int | None:
    """Refuse missing, misshapen or surplus tensors. Return the head's size, if there is one."""
    arch, tensors = model.architecture, model.tensors
    head, pooler = head_of(arch), family_of(arch).pooler_shapes(arch)
    outputs = head.count_outputs(arch, shapes_of(tensors))
    shapes = weight_shapes(arch, outputs)
    needs_pooler = outputs is not None and head.uses_pooler
    if not (needs_pooler or pooler.keys() & tensors.keys()):
        shapes = {name: shape for name, shape in shapes.items() if name not in pooler}
    remedy = "Use the config that belongs to these weights."
    for name, shape in shapes.items():
        if name not in tensors:
            raise InputError(
                f"{model.origin} has no tensor {model.key_of(name)}, which {model.config_origin} "
                f"calls for. Use a complete {family_of(arch).title} checkpoint and its own config."
            )
        tensor = tensors[name]
        if tensor.transposed:
            shape = shape[::-1]
        elif len(tensor.shape) > len(shape):
            shape = keras_shape(arch, name, shape)
        if tensor.shape != shape:
            raise InputError(
                f"{model.origin}: tensor {tensor.key} has shape {list(tensor.shape)}, but "
                f"{model.config_origin} calls for {list(shape)}. {remedy}"
            )
    if surplus := sorted(tensors.keys() - shapes.keys() - {*pretrained_head_weights(arch)}):
        raise InputError(
            f"{model.origin} has the tensor {tensors[surplus[0]].key}, but {model.config_origin} "
            f"has only {arch.num_hidden_layers} layers. {remedy}"
        )
    return outputs
