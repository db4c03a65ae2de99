"""What every importer returns, and the check of its tensors against a config."""

import errno
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from kjbert.errors import InputError
from kjbert.model.families import family_of
from kjbert.model.heads import PRETRAINED_HEADS, head_of, output_layer
from kjbert.model.heads.head import Head
from kjbert.model.names import Shapes, keras_shape
from kjbert.model.spec import Architecture
from kjbert.model.weights import weight_shapes
from kjbert.tasks import Task
from kjbert.weights.tokenizers.vocabulary import Tokens

Kind = Literal["huggingface", "preset", "tensorflow", "random"]


@dataclass(frozen=True)
class Tensor:
    """A tensor in a file, not read yet."""

    key: str  # the file's own name for it
    shape: tuple[int, ...]  # as stored
    read: Callable[[], np.ndarray]
    transposed: bool = False  # stored as [out, in]


@dataclass(frozen=True)
class StoredModel:
    kind: Kind
    origin: str  # as messages name it
    architecture: Architecture
    config_origin: str
    tensors: dict[str, Tensor]  # under the names of `weight_shapes`
    spell: Callable[[str], str]  # the format's name for a weight, to report a missing one
    task: Task | None = None
    tokens: Tokens | None = None
    lower_case: bool | None = None
    pinned: str | None = None  # a hub's name for it, with the commit
    described: bool = False  # whether it has a kjbert.json, which states its task

    @property
    def shapes(self) -> Shapes:
        """The shape of each tensor, with kernels as [inputs, outputs]."""
        return {name: t.shape[:: -1 if t.transposed else 1] for name, t in self.tensors.items()}

    def carries(self, head: Head) -> bool:
        """Whether it has all weights of a pretrained head, in the right sizes."""
        return head.weight_shapes(self.architecture, 0).items() <= self.shapes.items()


def usable_length(stated: object, arch: Architecture) -> int:
    """Return the length that a model's files state, or its positions if they state no smaller."""
    positions = arch.max_position_embeddings
    return int(stated) if isinstance(stated, int | float) and 0 < stated < positions else positions


def sought_names(arch: Architecture, num_outputs: int | None = None) -> list[str]:
    """The weights to look for in a file, with one layer too many, so that a surplus is noticed."""
    return [*weight_shapes(arch, num_outputs), f"layer_{arch.num_hidden_layers}/query/kernel"]


def check_tensors(model: StoredModel) -> int | None:
    """Refuse missing, misshapen or surplus tensors. Return the outputs of the head, if any."""
    arch, tensors = model.architecture, model.tensors
    head, pooler = head_of(arch), family_of(arch).pooler_shapes(arch)
    outputs = 0 if head.is_pretrained else output_layer.count_outputs(model.shapes)
    shapes = weight_shapes(arch, outputs)
    if not ((outputs is not None and head.uses_pooler) or pooler.keys() & tensors.keys()):
        shapes = {name: shape for name, shape in shapes.items() if name not in pooler}
    remedy = "Use the config that belongs to these weights."
    for name, shape in shapes.items():
        if name not in tensors:
            raise InputError(
                f"{model.origin} has no tensor {model.spell(name)}, which {model.config_origin} "
                f"calls for. Use a complete {family_of(arch).title} checkpoint and its own config."
            )
        tensor = tensors[name]
        if tensor.transposed:
            shape = shape[::-1]
        elif len(tensor.shape) > len(shape):
            shape = keras_shape(name, shape, arch.num_attention_heads)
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


def pretrained_head_weights(arch: Architecture) -> list[str]:
    """Return the names of the weights that a model may carry from its pretraining."""
    return [name for head in PRETRAINED_HEADS for name in head.weight_shapes(arch, 0)]


def read_tensor(tensor: Tensor, shape: tuple[int, ...], origin: str) -> np.ndarray:
    """Read a checked tensor as float32, in the shape that `weight_shapes` gives."""
    value = tensor.read()
    if value.dtype.kind != "f" and value.dtype.name != "bfloat16":
        raise InputError(
            f"{origin}: tensor {tensor.key} holds {value.dtype}. Use a model that is not quantized."
        )
    value = np.require(transpose(value) if tensor.transposed else value, np.float32, ["C", "W"])
    if not np.isfinite(value).all():
        raise InputError(
            f"{origin}: tensor {tensor.key} holds values that are not finite. "
            "Use another checkpoint."
        )
    return value.reshape(shape)


def transpose(matrix: np.ndarray) -> np.ndarray:
    """A copy, made in strips that stay in the cache: three times as fast as NumPy's own."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 128):
        result[:, start : start + 128] = matrix[start : start + 128].T
    return result


def open_safetensors(path: Path) -> dict[str, Tensor]:
    """List a safetensors file under its own names."""
    from safetensors import SafetensorError, safe_open

    def read(key: str, dtype: str) -> np.ndarray:
        if dtype.startswith(("F8", "F6", "F4")):
            raise InputError(f"{path}: tensor {key} holds {dtype}. Use an unquantized model.")
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401 (teaches NumPy the type)
        # Opened for each tensor, so that the mapped file does not stay in memory.
        with safe_open(path, framework="numpy") as file:
            return file.get_tensor(key)

    try:
        with safe_open(path, framework="numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: Tensor(key, tuple(part.get_shape()), partial(read, key, part.get_dtype()))
                for key, part in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Copy or download it again; "
            "in a Git clone, run git lfs pull."
        ) from None


def save_safetensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path.touch()
    mode = path.stat().st_mode
    contiguous = {name: np.ascontiguousarray(value) for name, value in tensors.items()}
    try:
        save_file(contiguous, path, metadata={"format": "pt"})  # transformers asks for this mark
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))  # so that a full disk is known as one
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number), str(path)) from error
    path.chmod(mode)  # safetensors makes its files private, which a server could not read
