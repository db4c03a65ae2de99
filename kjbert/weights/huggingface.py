"""Reads and writes Hugging Face folders."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kjbert import tasks
from kjbert.errors import InputError
from kjbert.model.families import family_of, parse_architecture
from kjbert.model.heads import HEADS, output_layer
from kjbert.model.names import WORD_EMBEDDINGS
from kjbert.model.spec import Architecture, TrainedModel, special_tokens
from kjbert.model.weights import name_in_format, unused_weights, weight_shapes
from kjbert.tasks import Task
from kjbert.weights.description import read_description, write_description
from kjbert.weights.stored import (
    StoredModel,
    Tensor,
    open_safetensors,
    pretrained_head_weights,
    read_tensor,
    save_safetensors,
    sought_names,
    transpose,
    usable_length,
)
from kjbert.weights.textfiles import read_json, read_optional_json, write_json
from kjbert.weights.tokenizers.files import read_tokenizer_files, write_tokenizer_files

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
NO_PICKLES = (
    "kjbert does not load pickles such as pytorch_model.bin, because they can run code. If you "
    "trust the model, load it in transformers and call save_pretrained, which writes safetensors."
)
SENTENCE_CONFIG = "config_sentence_transformers.json"
_ACTIVATIONS = {"identity": "torch.nn.Identity", "sigmoid": "torch.nn.Sigmoid"}
_POSITION, _SEGMENT = "embeddings/position", "embeddings/segment"
_UNREAD = {
    "pytorch_model.bin": NO_PICKLES,
    "pytorch_model.bin.index.json": NO_PICKLES,
    "tf_model.h5": "kjbert does not read its tf_model.h5. Load it in transformers 4 with "
    "from_tf=True, and call save_pretrained, which writes safetensors.",
    "saved_model.pb": "It holds a SavedModel, which is for serving, and kjbert cannot start from "
    "one. Give what it was exported from: a TensorFlow checkpoint, or a kjbert job's model/.",
}


def refuse_other_weights(origin: str, has: Callable[[str], bool]) -> None:
    """For a model without safetensors: if it has a format that kjbert does not read, say so."""
    for file, remedy in _UNREAD.items():
        if has(file):
            raise InputError(f"{origin} has no {WEIGHTS_FILE}. {remedy}")


def tensor_name(arch: Architecture, name: str, task: type[Task] = tasks.SingleLabel) -> str:
    """Return the name of one of kjbert's weights in transformers' model for that task."""
    module, part = name_in_format(arch, name, "huggingface")
    if name in output_layer.WEIGHTS:
        module = task.transformers_head or module
    return f"{module}.{'bias' if part in ('bias', 'beta') else 'weight'}"


def shard_names(index: Path) -> list[str]:
    """The files that a sharded model's index lists, all of them beside it."""
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{index} has no weight_map of files beside it. Copy the model again.")
    return sorted(set(names))


def read_huggingface(folder: Path, origin: str, config_file: str | None = None) -> StoredModel:
    """Open a folder of safetensors. `config_file` stands in for a missing config.json."""
    own_config = folder / "config.json"
    if own_config.is_file():
        config_file = str(own_config)
    elif config_file is None:
        raise InputError(f"{origin} has no config.json. Give one with --bert_config_file.")
    config = read_json(config_file)
    # Token classifiers and multiple-choice models call their heads "classifier" too.
    classes = str(config.get("architectures") or [tasks.SingleLabel.transformers_class])
    known = next((t for t in tasks.TASKS.values() if t.transformers_class in classes), None)
    # A pretrained model has no task, though it may carry the head that it was pretrained with.
    described = read_description(folder) if known else None
    is_pretrained = known and known.head in HEADS and HEADS[known.head].is_pretrained
    known = None if is_pretrained and not described else known
    kind, task = known or tasks.SingleLabel, described.task if described else None
    pooling = described.pooling if described else Architecture.pooling
    arch = parse_architecture(config, config_file)
    arch = dataclasses.replace(arch, head=kind.head, pooling=pooling)
    tensors = _find_tensors(folder, origin, arch, kind)
    if not config.get("tie_word_embeddings", True):  # kjbert's pretrained head always ties them
        tensors.pop(pretrained_head_weights(arch)[-1], None)
    bias = tensors.get(output_layer.BIAS)
    if not known:
        tensors = {name: each for name, each in tensors.items() if name not in output_layer.WEIGHTS}
    elif bias and len(bias.shape) == 1:
        task = task or _task(kind, config, config_file, bias.shape[0], folder, arch)
    elif not is_pretrained:
        task = None
    tokens, lower_case = read_tokenizer_files(folder)
    spell = functools.partial(tensor_name, arch, task=kind)
    return StoredModel(
        *("huggingface", origin, arch, config_file, tensors, spell, task, tokens, lower_case),
        described=bool(described),
    )


def write_huggingface(model: TrainedModel, folder: Path) -> None:
    """Write a folder that transformers' `AutoModel` for the task loads."""
    arch, task = model.architecture, model.task
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: model.weights[name] for name in weight_shapes(arch, task.num_outputs)}
    for name in () if family_of(arch).pretrains_pooler else unused_weights(arch):
        del weights[name]
    if unused := family_of(arch).first_position:
        weights[_SEGMENT] = np.zeros_like(weights[_POSITION][:1])
        weights[_POSITION] = np.pad(weights[_POSITION], ((unused, 0), (0, 0)))
    tensors = {
        tensor_name(arch, name, type(task)): transpose(value) if name.endswith("/kernel") else value
        for name, value in weights.items()
    }
    save_safetensors(tensors, folder / WEIGHTS_FILE)
    write_all_but_weights(model, folder)


def write_all_but_weights(model: TrainedModel, folder: Path) -> None:
    """config.json with the label names, kjbert.json, and the tokenizer."""
    family, labels = family_of(model.architecture), model.task.labels
    tokens = model.vocabulary.tokens if model.vocabulary else ()
    pad = special_tokens(tokens).get("pad_token")
    config = {
        "architectures": [family.class_prefix + model.task.transformers_class],
        "pad_token_id": tokens.index(pad) if pad else 0,
        **family.to_config(model.architecture),
    }
    if model.task.in_transformers:
        config["problem_type"], labels = model.task.in_transformers, labels or ("score",)
    if activation := model.task.score_activation:
        if model.task.num_texts == 2:  # or CrossEncoder would put a sigmoid on any score
            config["sentence_transformers"] = {"activation_fn": _ACTIVATIONS[activation]}
        if activation == "sigmoid":  # which a pipeline leaves out for a regression
            del config["problem_type"]
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: i for i, label in enumerate(labels)}
    write_json(folder / "config.json", config)
    write_description(model, folder)
    write_tokenizer_files(model, folder)


def _find_tensors(
    folder: Path, origin: str, arch: Architecture, kind: type[Task]
) -> dict[str, Tensor]:
    if (folder / WEIGHTS_FILE).is_file():
        files = [WEIGHTS_FILE]
    elif (folder / INDEX_FILE).is_file():
        files = shard_names(folder / INDEX_FILE)
    else:
        refuse_other_weights(origin, lambda file: (folder / file).is_file())
        remedy = NO_PICKLES if any(folder.glob("*.pt")) else "Copy the whole model."
        raise InputError(f"{origin} has no {WEIGHTS_FILE}. {remedy}")
    found, family = {}, family_of(arch)
    prefix = tensor_name(arch, WORD_EMBEDDINGS).split(".")[0] + "."
    for file in files:
        for key, tensor in open_safetensors(folder / file).items():
            # A bare encoder has no prefix, and early conversions kept Google's gamma and beta.
            key = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
            found[key.removeprefix(prefix)] = tensor
    tensors = {
        name: dataclasses.replace(found[key], transposed=name.endswith("/kernel"))
        for name in (
            *sought_names(arch, 1),
            *pretrained_head_weights(arch),
            *[_SEGMENT] * bool(family.first_position),
        )
        if (key := tensor_name(arch, name, kind).removeprefix(prefix)) in found
    }
    if family.first_position and _POSITION in tensors:
        segments = tensors.pop(_SEGMENT, None)
        tensors[_POSITION] = _folded(tensors[_POSITION], segments, arch, origin)
    return tensors


def _folded(positions: Tensor, segments: Tensor | None, arch: Architecture, origin: str) -> Tensor:
    """The positions as KerasNLP has them: from 0, and with the one segment added."""
    family = family_of(arch)
    if not (segments and len(positions.shape) == 2 and segments.shape[1:] == positions.shape[1:]):
        raise InputError(
            f"{origin} has no tensor {tensor_name(arch, _SEGMENT)} as wide as {positions.key}. "
            f"Use a complete {family.title} checkpoint."
        )

    def read() -> np.ndarray:
        table, segment = (read_tensor(each, each.shape, origin) for each in (positions, segments))
        return table[family.first_position :] + segment[:1]

    rows, width = positions.shape
    return Tensor(positions.key, (rows - family.first_position, width), read)


def _task(
    kind: type[Task],
    config: dict[str, Any],
    origin: str,
    outputs: int,
    folder: Path,
    arch: Architecture,
) -> Task:
    """Return the task of a head that transformers or sentence-transformers saved in `folder`."""
    length = _own_length(folder, arch)
    if kind.per_token:
        if not kind.fits_length:  # question answering has the same windows in transformers
            length = min(length, kind.usual_length)
        return kind.of_head(_labels(config, origin, outputs), max_seq_length=length)
    named = {task.in_transformers: task for task in tasks.TASKS.values()}
    kind = named.get(str(config.get("problem_type")), tasks.SingleLabel)
    stated = _stated_activation(config, folder, origin)
    fields: dict[str, Any] = {"max_seq_length": length, "num_texts": 2 if stated else None}
    if outputs == 1 and not kind.several_labels:
        # Both libraries put a sigmoid on one output, unless it is known to be a regression's.
        is_regression = kind is tasks.Regression or config.get("finetuning_task")
        usual = "identity" if is_regression else "sigmoid"
        return tasks.Regression(activation=stated or usual, **fields)
    kind = tasks.MultiLabel if stated == "sigmoid" else kind
    if not kind.fewest_labels:
        raise InputError(
            f"{origin} describes a regression with {outputs} outputs, and kjbert's has one. "
            f"Save the model's encoder alone, as a {family_of(arch).class_prefix}Model."
        )
    return kind(_labels(config, origin, outputs), **fields)


def _own_length(folder: Path, arch: Architecture) -> int:
    """Return the most tokens that transformers gives the model in `folder` at a time.

    That is its tokenizer's limit. Many tokenizers state none, or 1e30, and get all the positions.
    """
    config = read_optional_json(folder / "tokenizer_config.json")
    return usable_length(config.get("model_max_length", config.get("max_len")), arch)


def _stated_activation(config: dict[str, Any], folder: Path, origin: str) -> str | None:
    """Return a cross-encoder's activation, from wherever its sentence-transformers stored it."""
    places = read_optional_json(folder / SENTENCE_CONFIG), config.get("sentence_transformers")
    stated = [place.get("activation_fn") for place in places if isinstance(place, dict)]
    path = next(filter(None, [*stated, config.get("sbert_ce_default_activation_function")]), None)
    if path is None:
        return None
    if (name := str(path).rpartition(".")[2].lower()) not in _ACTIVATIONS:
        raise InputError(
            f"The cross-encoder of {origin} has the activation {path}, which kjbert lacks. "
            f"Set it to {' or '.join(_ACTIVATIONS.values())}."
        )
    return name


def _labels(config: dict[str, Any], origin: str, outputs: int) -> tuple[str, ...]:
    numbers = [str(i) for i in range(outputs)]
    names = config.get("id2label") or dict(zip(numbers, numbers, strict=True))
    if not isinstance(names, dict) or set(names) != set(numbers):
        raise InputError(
            f"{origin}: id2label must name the head's {outputs} outputs, from 0 to {outputs - 1}."
        )
    # LABEL_0 is what transformers writes for a label that was never named.
    labels = tuple(i if names[i] == f"LABEL_{i}" else str(names[i]) for i in numbers)
    if len(set(labels)) < outputs:
        raise InputError(f"{origin}: id2label gives two outputs the same name. Rename one.")
    return labels
