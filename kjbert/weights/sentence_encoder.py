"""Reads and writes the files by which sentence-transformers makes a model a sentence encoder."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kjbert.errors import InputError
from kjbert.model.heads.vector import dense_layer_shapes, dense_layers
from kjbert.model.spec import Architecture, TrainedModel
from kjbert.tasks.sentence_encoder import POOLING_MODES, SIMILARITIES, Dense, SentenceEncoder
from kjbert.weights.stored import shapes_of, usable_length
from kjbert.weights.tensors import Tensor, open_safetensors, save_safetensors
from kjbert.weights.textfiles import read_json, read_optional_json, read_text, write_json

MODULES = "modules.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER, _POOLING = "sentence_bert_config.json", "1_Pooling/config.json"
SENTENCE_FILES = (MODULES, _TRANSFORMER, _POOLING, SENTENCE_CONFIG)  # those with fixed names
_WEIGHTS = "model.safetensors"
_MODULE_FILES = {"Pooling": ["config.json"], "Dense": ["config.json", _WEIGHTS]}
_DAMAGE = (KeyError, TypeError, ValueError, AttributeError)  # what malformed JSON values raise

# Before version 6, a Pooling module had a switch for each of the `POOLING_MODES`.
_SWITCH_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_SWITCH_NAMES["weightedmean"] = "weightedmean_tokens"
_SWITCHES = {mode: f"pooling_mode_{_SWITCH_NAMES.get(mode, mode)}" for mode in POOLING_MODES}
_ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "gelu": "torch.nn.modules.activation.GELU",
}
# A Dense module's tensors, by what follows the layer's name in kjbert's weights.
_DENSE_TENSORS = {
    "/kernel": "linear.weight",
    "/bias": "linear.bias",
    "_residual/kernel": "residual.weight",
}
# The E5 models were trained with these prefixes, but only their model cards say so.
_E5 = re.compile(r"(hf://)?intfloat/(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?@.*")
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}


class Modules(NamedTuple):
    """What a sentence encoder's own files hold."""

    encoder: SentenceEncoder
    max_seq_length: int
    tensors: dict[str, Tensor]  # of its dense layers, under kjbert's names


class _UnsupportedError(Exception):
    """Names the part of a sentence encoder that kjbert cannot run."""


def fetch_modules(folder: Path, fetch: Callable[[Sequence[str]], None]) -> None:
    """Ask `fetch` to download a sentence encoder's files into `folder`, if the model is one."""
    fetch([MODULES])
    if (folder / MODULES).is_file():
        fetch([_TRANSFORMER, SENTENCE_CONFIG])
        for kind, name in _list_modules(folder):
            fetch([f"{name}/{file}" for file in _MODULE_FILES.get(kind, ())])


def read_modules(folder: Path, origin: str, arch: Architecture) -> Modules | None:
    """Read the sentence-transformers files of the model `origin`, or return None without any."""
    if not (folder / MODULES).is_file():
        if (folder / _TRANSFORMER).is_file() or (folder / _POOLING).is_file():
            raise InputError(
                f"{origin} is a sentence encoder without its {MODULES}, which says how its vectors "
                "are made. Copy the whole model."
            )
        return None
    transformer = read_optional_json(folder / _TRANSFORMER)
    tokenizer = read_optional_json(folder / "tokenizer_config.json")
    length = transformer.get("max_seq_length") or tokenizer.get("model_max_length")
    encoder = SentenceEncoder(arch.hidden_size, lower_case=bool(transformer.get("do_lower_case")))
    tensors: dict[str, Tensor] = {}
    try:
        modules = _list_modules(folder)
        kinds = [kind for kind, _ in modules]
        encoder = replace(encoder, normalize="Normalize" in kinds)
        encoder = _with_settings(encoder, read_optional_json(folder / SENTENCE_CONFIG), origin)
        if not re.fullmatch(r"Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)):
            raise _UnsupportedError(f"the modules {', '.join(kinds)}")
        pooling, *dense = (folder / name for kind, name in modules if kind in _MODULE_FILES)
        encoder = _with_pooling(encoder, read_json(pooling / "config.json"))
        encoder, tensors = _with_dense(encoder, dense)
    except _UnsupportedError as part:
        encoder = replace(encoder, unsupported=str(part))
    except _DAMAGE as error:
        raise InputError(
            f"The sentence-transformers files of {origin} are damaged ({error}). Copy it again."
        ) from None
    return Modules(encoder, usable_length(length, arch), tensors)


def _list_modules(folder: Path) -> list[tuple[str, str]]:
    """Return the kind of each module, such as "Pooling", and the name of its folder."""
    found = []
    try:
        for number, module in enumerate(json.loads(read_text(folder / MODULES))):
            kind = module["type"].rpartition(".")[2]
            name = module.get("path", f"{number}_{kind}")
            if kind in _MODULE_FILES and not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(f"the path {name!r} is no folder of the model")
            found.append((kind, name))
    except _DAMAGE as error:
        raise InputError(f"{folder / MODULES} is damaged ({error}). Copy it again.") from None
    return found


def _with_settings(
    encoder: SentenceEncoder, config: dict[str, Any], origin: str
) -> SentenceEncoder:
    """Add what config_sentence_transformers.json says."""
    prompts = {name: prefix or "" for name, prefix in (config.get("prompts") or {}).items()}
    if not all(isinstance(prefix, str) for prefix in prompts.values()):
        raise ValueError("each prompt must be a text")
    if _E5.fullmatch(origin) and not any(prompts.values()):
        prompts = _E5_PROMPTS
    if (default := config.get("default_prompt_name")) not in (None, *prompts):
        raise ValueError(f"default_prompt_name is {default!r}, and no prompt has that name")
    if (kept := config.get("truncate_dim")) is not None and (type(kept) is not int or kept < 1):
        raise ValueError("truncate_dim must be a whole number, 1 or more")
    similarity = (config.get("similarity_fn_name") or "cosine").removesuffix("_product")
    if similarity not in SIMILARITIES:
        raise _UnsupportedError(f"the similarity {similarity}")
    return replace(
        encoder,
        prompts=tuple(prompts.items()),
        default_prompt=default,
        truncate_dim=kept,
        similarity=similarity,
    )


def _with_pooling(encoder: SentenceEncoder, config: dict[str, Any]) -> SentenceEncoder:
    switched_on = [mode for mode, switch in _SWITCHES.items() if config.get(switch)]
    modes = config.get("pooling_mode") or switched_on or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    for mode in modes:
        if mode not in POOLING_MODES:
            raise _UnsupportedError(f"the pooling {mode}")
    return replace(encoder, poolings=modes, include_prompt=bool(config.get("include_prompt", True)))


def _with_dense(
    encoder: SentenceEncoder, folders: list[Path]
) -> tuple[SentenceEncoder, dict[str, Tensor]]:
    """Add the Dense modules in these folders, and return their tensors too."""
    encoder, tensors = replace(encoder, dense=tuple(map(_read_dense, folders))), {}
    for folder, (name, *_) in zip(folders, dense_layers(encoder), strict=True):
        stored = open_safetensors(folder / _WEIGHTS)
        for ending, key in _DENSE_TENSORS.items():
            if key in stored:
                tensors[name + ending] = replace(stored[key], transposed=ending != "/bias")
    if shapes_of(tensors) != dense_layer_shapes(encoder):
        raise ValueError("the weights of a Dense module do not have the shapes in its config.json")
    return encoder, tensors


def _read_dense(folder: Path) -> Dense:
    config = read_json(folder / "config.json")
    function = config.get("activation_function", _ACTIVATIONS["tanh"])
    activation = function.rpartition(".")[2].lower()
    if activation not in _ACTIVATIONS or not function.startswith("torch."):
        raise _UnsupportedError(f"a Dense module with the activation {function}")
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding"):
            raise _UnsupportedError(f"a Dense module for {config[key]}")
    if not (folder / _WEIGHTS).is_file():
        raise _UnsupportedError(
            f"a Dense module without {folder.name}/{_WEIGHTS} (pickles are never loaded; "
            "sentence-transformers writes that file when it saves the model)"
        )
    bias, residual = bool(config.get("bias", True)), bool(config.get("use_residual"))
    return Dense(int(config["out_features"]), activation, bias, residual)


def write_modules(model: TrainedModel, folder: Path) -> None:
    """Add a sentence encoder's modules to its Hugging Face folder, as all versions read them."""
    encoder, kinds = model.architecture.encoder, ["Transformer"]
    assert encoder

    def add_module(kind: str, config: dict[str, Any]) -> Path:
        (place := folder / f"{len(kinds)}_{kind}").mkdir(exist_ok=True)
        write_json(place / "config.json", config)
        kinds.append(kind)
        return place

    add_module("Pooling", _pooling_config(encoder))
    for name, input_width, layer in dense_layers(encoder):
        config = {"in_features": input_width, "out_features": layer.width, "bias": layer.bias}
        residual = {"use_residual": True} if layer.residual else {}  # unknown to older versions
        place = add_module(
            "Dense", config | {"activation_function": _ACTIVATIONS[layer.activation]} | residual
        )
        keys = {name + ending: key for ending, key in _DENSE_TENSORS.items()}
        tensors = {key: model.weights[n].T for n, key in keys.items() if n in model.weights}
        save_safetensors(tensors, place / _WEIGHTS)
    kinds += ["Normalize"] if encoder.normalize else []
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" if number else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(kinds)
    ]
    (folder / MODULES).write_text(json.dumps(modules, indent=2) + "\n", encoding="ascii")
    transformer = {"max_seq_length": model.task.max_seq_length, "do_lower_case": encoder.lower_case}
    write_json(folder / _TRANSFORMER, transformer)
    # Version 6 takes either of these for an empty prefix if it is missing, whatever else is there.
    roles = {"query": encoder.query_prompt, "document": encoder.document_prompt}
    prompts = dict(encoder.prompts) | {name: prefix for name, prefix in roles.items() if prefix}
    settings = {"prompts": prompts, "default_prompt_name": encoder.default_prompt}
    truncation = {"truncate_dim": encoder.truncate_dim} if encoder.truncate_dim else {}
    write_json(
        folder / SENTENCE_CONFIG, settings | {"similarity_fn_name": encoder.similarity} | truncation
    )


def _pooling_config(encoder: SentenceEncoder) -> dict[str, Any]:
    config: dict[str, Any] = {"word_embedding_dimension": encoder.token_width}
    if encoder.poolings == tuple(mode for mode in POOLING_MODES if mode in encoder.poolings):
        config |= {switch: mode in encoder.poolings for mode, switch in _SWITCHES.items()}
    else:  # The switches cannot give another order.
        config["pooling_mode"] = encoder.poolings
    return config | ({} if encoder.include_prompt else {"include_prompt": False})
