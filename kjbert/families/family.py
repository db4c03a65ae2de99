"""What every family of encoders provides: its config, its weights, and their names elsewhere."""

import dataclasses
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from kjbert.errors import InputError
from kjbert.spec import Architecture

Shapes = dict[str, tuple[int, ...]]


class Names(NamedTuple):
    """Of one layer with weights, in each format."""

    huggingface: str
    keras: str  # a layer of the model, and the end of its variables' paths if it has inner layers
    preset: str  # the group in a .weights.h5 file
    tf1: str = ""  # google-research/bert
    tf2: str = ""  # Model Garden


class Family(ABC):
    name: str  # the `model_type` of Hugging Face's config
    title: str  # in messages
    class_prefix: str  # of its classes in transformers and in KerasNLP
    keras_module: str  # in keras_hub.src.models
    tokenizer_kind: str  # as tokenizer.json names it
    epsilon: float  # LayerNorm's
    gelu: str  # "tanh" or "erf"
    first_position: int  # the first token's row of the position embeddings
    backbone_arguments: Mapping[str, str]  # Architecture's fields -> the KerasNLP backbone's
    # By kjbert's name. Within a transformer layer, the row "layer" goes first, with its number.
    names: Mapping[str, Names]

    @abstractmethod
    def weight_shapes(self, arch: Architecture, num_outputs: int | None) -> Shapes: ...

    @abstractmethod
    def parse(self, config: dict[str, Any], origin: str) -> Architecture:
        """Refuse a config that describes something other than the KerasNLP backbone."""

    @abstractmethod
    def to_config(self, arch: Architecture) -> dict[str, Any]:
        """The encoder's part of Hugging Face's `config.json`."""

    @property
    def backbone_class(self) -> str:
        return f"{self.class_prefix}Backbone"

    def arguments(self, arch: Architecture) -> dict[str, Any]:
        """For the KerasNLP backbone."""
        return {name: getattr(arch, field) for field, name in self.backbone_arguments.items()}

    def locate(self, weight: str, column: str) -> tuple[str, str]:
        """A weight's layer by one column of `Names`, and its part of that, as Keras calls it."""
        layer, part = (weight, "embeddings") if weight in self.names else weight.rsplit("/", 1)
        outer = ""
        if match := re.fullmatch(r"layer_(\d+)/(\w+)", layer):
            outer, layer = getattr(self.names["layer"], column).format(match[1]), match[2]
        return outer + getattr(self.names[layer], column), part

    def read_numbers(self, config: dict[str, Any], origin: str) -> Architecture:
        """From a config whose keys are Architecture's fields."""
        values = {}
        for field in dataclasses.fields(Architecture):
            if field.type is not str and config.get(field.name) is not None:
                values[field.name] = _number(config[field.name], field, origin)
            elif field.default is dataclasses.MISSING:
                raise InputError(f"{origin} has no {field.name}. Is it a {self.title} config?")
        arch = Architecture(**values, family=self.name)
        if arch.hidden_size % arch.num_attention_heads:
            raise InputError(
                f"{origin}: hidden_size {arch.hidden_size} is not a multiple of "
                f"num_attention_heads {arch.num_attention_heads}. Correct one of them."
            )
        return arch


def dense(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}/kernel": (inputs, outputs), f"{name}/bias": (outputs,)}


def norm(name: str, size: int) -> Shapes:
    return {f"{name}/gamma": (size,), f"{name}/beta": (size,)}


def _number(value: Any, field: dataclasses.Field[Any], origin: str) -> Any:
    is_number = type(value) in (int, float) and math.isfinite(value)
    if field.type is int:
        if is_number and value >= 1 and value == int(value):
            return int(value)
        wanted = "a whole number, 1 or more"
    else:
        if is_number and 0 <= value < 1:
            return float(value)
        wanted = "a number from 0 to below 1"
    raise InputError(f"{origin}: {field.name} is {value!r}. It must be {wanted}.")
