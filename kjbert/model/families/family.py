"""What every family of encoders provides: its config, its weights, and their names elsewhere."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kjbert.errors import InputError
from kjbert.model.families.activations import TANH
from kjbert.model.spec import Architecture

Shapes = dict[str, tuple[int, ...]]

# Google's "gelu" is the tanh form. Hugging Face's is the erf form, less than 5e-4 away from it.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_accurate")


class Names(NamedTuple):
    """Of one layer with weights, in each format."""

    huggingface: str
    keras: str  # a layer of the model, and the end of its variables' paths if it has inner layers
    preset: str  # the group in a .weights.h5 file
    tf1: str = ""  # google-research/bert
    tf2: str = ""  # Model Garden


def renamed(names: Mapping[str, Names], column: str, **changes: str) -> dict[str, Names]:
    """With other names in one column. `embeddings/word` is given as `word`, and so on."""
    return {
        key: row._replace(**{column: changes.get(key.split("/")[-1], getattr(row, column))})
        for key, row in names.items()
    }


def prefixed(names: Mapping[str, Names], prefix: str) -> dict[str, Names]:
    """BERT's names, in a model of transformers that calls its encoder `prefix`."""
    return {
        key: row._replace(huggingface=re.sub(r"^bert\.", f"{prefix}.", row.huggingface))
        for key, row in names.items()
    }


class Family:
    """An encoder as its KerasNLP backbone computes it, with a dense "pooler" under the head.

    A subclass states how it differs from the defaults here.
    """

    name: str  # the `model_type` of Hugging Face's config
    title: str  # in messages
    class_prefix: str  # of its classes in transformers and in KerasNLP
    keras_module: str  # in keras_hub.src.models
    # By kjbert's name. Within a transformer layer, the row "layer" goes first, with its number.
    names: Mapping[str, Names]
    # Architecture's fields -> the backbone's. They show if it has segments or a projection.
    backbone_arguments: Mapping[str, str]

    epsilon = 1e-12  # LayerNorm's
    gelu = "tanh"  # or "erf"
    pooler = TANH
    drops_summary = False  # whether the pooler's input has dropout, like its output
    shares_layers = False  # whether every layer has the first one's weights
    always_projects = False  # even embeddings that are as wide as the layers

    keras_tokenizer = "WordPiece"  # or "BPE" or "SentencePiece"
    keras_classifier = True  # whether KerasNLP has one
    backbone_pools = True  # whether the pooler is a layer of the backbone
    fixed_arguments: Mapping[str, Any] = {}  # the backbone's, of which kjbert takes one value

    config_keys: Mapping[str, str] = {}  # where Hugging Face's differ from BERT's
    config_defaults: Mapping[str, Any] = {}  # by Architecture's fields, where they differ
    fixed_config: Mapping[str, Any] = {}  # keys of which kjbert takes one value
    # Hugging Face's row of the first position. If it is not 0, its one segment goes into them.
    first_position = 0

    @property
    def backbone_class(self) -> str:
        return f"{self.class_prefix}Backbone"

    @property
    def pretrains_pooler(self) -> bool:
        """Whether Hugging Face's encoder has it. Otherwise it comes with a classifier's head."""
        roots = (self.names[name].huggingface.split(".")[0] for name in ("pooler", "layer"))
        return len(set(roots)) == 1

    def weight_shapes(self, arch: Architecture, num_outputs: int | None) -> Shapes:
        hidden, inner = arch.hidden_size, arch.intermediate_size
        narrow = arch.embedding_size or hidden
        shapes: Shapes = {
            "embeddings/word": (arch.vocab_size, narrow),
            "embeddings/position": (arch.max_position_embeddings, narrow),
        }
        if arch.type_vocab_size:
            shapes["embeddings/segment"] = (arch.type_vocab_size, narrow)
        shapes |= _norm("embeddings/norm", narrow)
        if arch.embedding_size:
            shapes |= _dense("embeddings/projection", narrow, hidden)
        for layer in map(self.layer, range(arch.num_hidden_layers)):
            for part in ("query", "key", "value", "attention_output"):
                shapes |= _dense(f"{layer}/{part}", hidden, hidden)
            shapes |= _norm(f"{layer}/attention_norm", hidden)
            shapes |= _dense(f"{layer}/intermediate", hidden, inner)
            shapes |= _dense(f"{layer}/output", inner, hidden)
            shapes |= _norm(f"{layer}/output_norm", hidden)
        if arch.head == "pooled" or self.backbone_pools:
            shapes |= _dense("pooler", hidden, hidden)
        if num_outputs is None:
            return shapes
        is_dense = arch.head != "words"
        return shapes | (_dense("head", hidden, num_outputs) if is_dense else word_head(arch))

    def layer(self, number: int) -> str:
        """What the names of that transformer layer's weights start with."""
        return f"layer_{0 if self.shares_layers else number}"

    def locate(self, weight: str, column: str) -> tuple[str, str]:
        """A weight's layer by one column of `Names`, and its part of that, as Keras calls it."""
        layer, part = (weight, "embeddings") if weight in self.names else weight.rsplit("/", 1)
        outer = ""
        if match := re.fullmatch(r"layer_(\d+)/(\w+)", layer):
            outer, layer = getattr(self.names["layer"], column).format(match[1]), match[2]
        return outer + getattr(self.names[layer], column), part

    def parse(self, config: dict[str, Any], origin: str) -> Architecture:
        """From Hugging Face's config. One that the backbone would get wrong is refused."""
        fixed = {"position_embedding_type": "absolute", "layer_norm_eps": self.epsilon}
        fixed |= {"is_decoder": False, "add_cross_attention": False, **self.fixed_config}
        self._require(fixed, config, origin)
        key = self.config_keys.get("hidden_act", "hidden_act")
        if config.get(key, "gelu") not in _GELUS:
            raise InputError(
                f"{origin}: {key} is {config[key]!r}, but KerasNLP's {self.title} "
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
        """The encoder's part of Hugging Face's `config.json`."""
        config: dict[str, Any] = {"model_type": self.name, **self._numbers(arch)}
        config["hidden_act"] = {"tanh": "gelu_new", "erf": "gelu"}[self.gelu]  # as trained
        config["layer_norm_eps"] = self.epsilon
        if self.first_position:
            config["max_position_embeddings"] += self.first_position
            config["type_vocab_size"] = 1
        elif not arch.type_vocab_size:
            del config["type_vocab_size"]
        return {self.config_keys.get(k, k): v for k, v in config.items()} | {**self.fixed_config}

    def arguments(self, arch: Architecture) -> dict[str, Any]:
        """For the KerasNLP backbone."""
        numbers = self._numbers(arch)
        return {name: numbers[field] for field, name in self.backbone_arguments.items()}

    def from_arguments(
        self, arguments: dict[str, Any], more: dict[str, Any], origin: str
    ) -> Architecture:
        """From the backbone's arguments, and `more` of Architecture's fields."""
        self._require(self.fixed_arguments, arguments, origin)
        config = {"attention_probs_dropout_prob": arguments.get("dropout"), **more}
        config |= {field: arguments.get(name) for field, name in self.backbone_arguments.items()}
        return self._read(config, {}, origin)

    def _numbers(self, arch: Architecture) -> dict[str, float]:
        if "embedding_size" not in self.backbone_arguments:
            return arch.numbers()
        return {"embedding_size": arch.hidden_size} | arch.numbers()

    def _require(self, fixed: Mapping[str, Any], config: dict[str, Any], origin: str) -> None:
        for key, wanted in fixed.items():
            found = config.get(key)
            # Some configs hold the epsilon after a trip through float32.
            are_floats = isinstance(found, float) and isinstance(wanted, float)
            if found in (None, wanted) or (are_floats and abs(config[key] / wanted - 1) < 1e-6):
                continue
            raise InputError(
                f"{origin}: {key} is {found!r}, but kjbert's {self.title} always has {wanted!r} "
                f"and would compute something else. Choose a plain {self.title} model."
            )

    def _read(self, config: dict[str, Any], keys: Mapping[str, str], origin: str) -> Architecture:
        has = self.backbone_arguments
        given = {} if "type_vocab_size" in has else {"type_vocab_size": 0}
        values: dict[str, Any] = {**self.config_defaults, **given, "family": self.name}
        for field in dataclasses.fields(Architecture):
            key = keys.get(field.name, field.name)
            if field.type is not str and field.name not in given and config.get(key) is not None:
                values[field.name] = _number(config[key], field, f"{origin}: {key}")
            elif field.default is dataclasses.MISSING:
                raise InputError(f"{origin} has no {key}. Is it a {self.title} config?")
        hidden, heads = values["hidden_size"], values["num_attention_heads"]
        if hidden % heads:
            raise InputError(
                f"{origin}: hidden_size {hidden} is not a multiple of "
                f"num_attention_heads {heads}. Correct one of them."
            )
        narrow = values.pop("embedding_size", hidden)
        if narrow != hidden and "embedding_size" not in has:
            raise InputError(
                f"{origin}: embedding_size is {narrow}, but KerasNLP's {self.title} has embeddings "
                f"as wide as hidden_size ({hidden}). Choose a plain {self.title} model."
            )
        projects = narrow != hidden or self.always_projects
        return Architecture(**values, embedding_size=narrow if projects else None)


def word_head(arch: Architecture) -> Shapes:
    """The masked-LM head, which ends in the word table. A pretrained model may carry one."""
    narrow = arch.embedding_size or arch.hidden_size
    shapes = _dense("lm_dense", arch.hidden_size, narrow) | _norm("lm_norm", narrow)
    return shapes | {"lm_output/bias": (arch.vocab_size,)}


def _dense(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}/kernel": (inputs, outputs), f"{name}/bias": (outputs,)}


def _norm(name: str, size: int) -> Shapes:
    return {f"{name}/gamma": (size,), f"{name}/beta": (size,)}


def _number(value: Any, field: dataclasses.Field[Any], place: str) -> Any:
    is_number = type(value) in (int, float) and math.isfinite(value)
    if field.type in (int, int | None):
        if is_number and value >= 1 and value == int(value):
            return int(value)
        wanted = "a whole number, 1 or more"
    else:
        if is_number and 0 <= value < 1:
            return float(value)
        wanted = "a number from 0 to below 1"
    raise InputError(f"{place} is {value!r}. It must be {wanted}.")
