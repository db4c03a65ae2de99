"""Reads and writes a family's config: Hugging Face's `config.json`, and KerasNLP's arguments."""

import dataclasses
import math
from abc import ABC
from collections.abc import Mapping
from typing import Any, NamedTuple

from kjbert.errors import InputError
from kjbert.model.spec import Architecture

# Google's "gelu" is the tanh form. Hugging Face's is the erf form, less than 5e-4 away from it.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_accurate")


class KerasNlpClasses(NamedTuple):
    """A family's classes in KerasNLP."""

    prefix: str  # of the classes' names
    module: str  # in keras_hub.src.models
    arguments: Mapping[str, str]  # the backbone's argument for each field of `Architecture`
    fixed_arguments: Mapping[str, Any] = {}  # the backbone's, of which kjbert takes only one value
    has_classifier: bool = True
    attention_dropouts: tuple[str, ...] = ("_dropout_layer",)  # attributes of an attention layer
    # The dense layers whose weights have an axis for the attention heads.
    layers_with_heads: tuple[str, ...] = ("query", "key", "value", "attention_output")

    @property
    def backbone_class(self) -> str:
        """The name of the backbone's class."""
        return f"{self.prefix}Backbone"


class FamilyConfig(ABC):
    """The part of a `Family` that describes it to other libraries."""

    name: str  # the `model_type` of Hugging Face's config
    title: str  # in messages
    class_prefix: str  # of its classes in transformers
    keras_nlp: KerasNlpClasses | None = None  # None if KerasNLP has no backbone for it
    tokenizer_kind = "WordPiece"  # or "BPE" or "SentencePiece": what its own classes expect
    tokenizer_defaults: Mapping[str, Any] = {}  # for the keys that a tokenizer_config.json lacks
    poolings_in_transformers: tuple[str, ...] = ("cls",)  # those that its classifier there computes

    epsilon = 1e-12  # LayerNorm's
    gelu = "tanh"  # or "erf"
    has_segments = True  # whether it has embeddings for the first and the second text
    may_project = False  # whether its embeddings may be narrower than its layers
    always_projects = False  # whether it has that projection even where they are as wide

    config_keys: Mapping[str, str] = {}  # Hugging Face's keys, where they differ from BERT's
    config_defaults: Mapping[str, Any] = {}  # by `Architecture`'s fields, where they differ
    option_defaults: Mapping[str, float] = {}  # keys that only this family has: see `option`
    fixed_config: Mapping[str, Any] = {}  # keys of which kjbert takes only one value
    first_position = 0  # the row of transformers' position table that a text starts at
    # Whether transformers adds one segment embedding to all tokens. kjbert has it in the positions.
    has_constant_segment = False

    def option(self, arch: Architecture, name: str) -> float:
        """Return a model's value for one of the `option_defaults`."""
        return dict(arch.options).get(name, self.option_defaults[name])

    def parse(self, config: dict[str, Any], origin: str) -> Architecture:
        """Read Hugging Face's config. Refuse one for which kjbert would compute something else."""
        fixed = {"position_embedding_type": "absolute", "layer_norm_eps": self.epsilon}
        fixed |= {"is_decoder": False, "add_cross_attention": False, **self.fixed_config}
        self._require({self.config_keys.get(k, k): v for k, v in fixed.items()}, config, origin)
        key = self.config_keys.get("hidden_act", "hidden_act")
        if config.get(key, "gelu") not in _GELUS:
            raise InputError(
                f"{origin}: {key} is {config[key]!r}, but kjbert's {self.title} "
                "always uses GELU. Choose a model trained with GELU."
            )
        for key in ("quantization_config", "pruned_heads"):
            if config.get(key):
                raise InputError(
                    f"{origin} has {key}, which kjbert cannot load. Use the full model."
                )
        arch = self._read(config, self.config_keys, origin)
        positions = arch.max_position_embeddings - self.first_position
        return dataclasses.replace(arch, max_position_embeddings=positions)

    def to_config(self, arch: Architecture) -> dict[str, Any]:
        """Return the encoder's part of Hugging Face's `config.json`."""
        config: dict[str, Any] = {"model_type": self.name, **self._numbers(arch)}
        config["hidden_act"] = {"tanh": "gelu_new", "erf": "gelu"}[self.gelu]
        config["layer_norm_eps"] = self.epsilon
        config["max_position_embeddings"] += self.first_position
        if self.has_constant_segment:
            config["type_vocab_size"] = 1
        elif not arch.type_vocab_size:
            del config["type_vocab_size"]
        return {self.config_keys.get(k, k): v for k, v in config.items()} | {**self.fixed_config}

    def backbone_arguments(self, arch: Architecture) -> dict[str, Any]:
        """Return the arguments that build the KerasNLP backbone."""
        assert self.keras_nlp
        numbers = self._numbers(arch)
        return {name: numbers[field] for field, name in self.keras_nlp.arguments.items()}

    def parse_backbone_arguments(
        self, arguments: dict[str, Any], fields: dict[str, Any], origin: str
    ) -> Architecture:
        """Read a KerasNLP backbone's arguments, with the further `fields` of `Architecture`."""
        assert self.keras_nlp
        self._require(self.keras_nlp.fixed_arguments, arguments, origin)
        config = {"attention_probs_dropout_prob": arguments.get("dropout"), **fields}
        config |= {field: arguments.get(name) for field, name in self.keras_nlp.arguments.items()}
        return self._read(config, {}, origin)

    def _numbers(self, arch: Architecture) -> dict[str, float]:
        projection = {"embedding_size": arch.hidden_size} if self.may_project else {}
        return {**self.option_defaults, **projection, **arch.numbers()}

    def _require(self, fixed: Mapping[str, Any], config: dict[str, Any], origin: str) -> None:
        for key, wanted in fixed.items():
            value = config.get(key)
            # Some configs hold the epsilon after a trip through float32.
            are_floats = isinstance(value, float) and isinstance(wanted, float)
            if value in (None, wanted) or (are_floats and abs(config[key] / wanted - 1) < 1e-6):
                continue
            raise InputError(
                f"{origin}: {key} is {value!r}, but kjbert's {self.title} always has {wanted!r} "
                f"and would compute something else. Choose a plain {self.title} model."
            )

    def _read(self, config: dict[str, Any], keys: Mapping[str, str], origin: str) -> Architecture:
        """Build an `Architecture` from a config whose `keys` for some fields are not BERT's."""
        given = {} if self.has_segments else {"type_vocab_size": 0}
        values: dict[str, Any] = {**self.config_defaults, **given, "family": self.name}
        for field in dataclasses.fields(Architecture):
            key = keys.get(field.name, field.name)
            is_size = field.type in (int, int | None)
            is_number = is_size or field.type in (float, float | None)
            if is_number and field.name not in given and config.get(key) is not None:
                values[field.name] = _number(config[key], is_size, f"{origin}: {key}")
            elif field.default is dataclasses.MISSING:
                raise InputError(f"{origin} has no {key}. Is it a {self.title} config?")
        values["options"] = [
            (key, type(default)(_number(config[key], True, f"{origin}: {key}")))
            for key, default in self.option_defaults.items()
            if config.get(key) not in (None, default)
        ]
        hidden, heads = values["hidden_size"], values["num_attention_heads"]
        if hidden % heads:
            raise InputError(
                f"{origin}: hidden_size {hidden} is not a multiple of "
                f"num_attention_heads {heads}. Correct one of them."
            )
        width = values.pop("embedding_size", hidden)
        if width != hidden and not self.may_project:
            raise InputError(
                f"{origin}: embedding_size is {width}, but kjbert's {self.title} has embeddings "
                f"as wide as hidden_size ({hidden}). Choose a plain {self.title} model."
            )
        projects = width != hidden or self.always_projects
        return Architecture(**values, embedding_size=width if projects else None)


def _number(value: Any, is_size: bool, place: str) -> Any:
    """Check a value of a config: a size, or else a rate."""
    is_number = type(value) in (int, float) and math.isfinite(value)
    if is_size:
        if is_number and value >= 1 and value == int(value):
            return int(value)
        wanted = "a whole number, 1 or more"
    else:
        if is_number and 0 <= value < 1:
            return float(value)
        wanted = "a number from 0 to below 1"
    raise InputError(f"{place} is {value!r}. It must be {wanted}.")
