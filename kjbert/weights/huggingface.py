"""Reads and writes Hugging Face folders."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kjbert import tasks
from kjbert.errors import InputError
from kjbert.model.families import family_of, parse_architecture
from kjbert.model.heads import PRETRAINED_HEADS, head_of
from kjbert.model.names import WORD_EMBEDDINGS
from kjbert.model.spec import Architecture, TrainedModel
from kjbert.model.weights import name_in_format, unused_weights, weight_shapes
from kjbert.tasks import Task
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.special_tokens import special_tokens
from kjbert.weights import stored
from kjbert.weights.description import read_description, write_description
from kjbert.weights.sentence_encoder import MODULES, SENTENCE_CONFIG, read_modules, write_modules
from kjbert.weights.tensors import Tensor, open_safetensors, save_safetensors, transpose
from kjbert.weights.textfiles import read_json, read_optional_json, write_json
from kjbert.weights.tokenizers.files import read_tokenizer_files, write_tokenizer_files

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
NO_PICKLES = (
    "kjbert does not load pickles such as pytorch_model.bin, because they can run code. If you "
    "trust the model, load it in transformers and call save_pretrained, which writes safetensors."
)
_ACTIVATIONS = {"identity": "torch.nn.Identity", "sigmoid": "torch.nn.Sigmoid"}
_POSITION, _SEGMENT = "embeddings/position", "embeddings/segment"
_REMEDIES = {  # for the files of the formats that kjbert does not read
    "pytorch_model.bin": NO_PICKLES,
    "pytorch_model.bin.index.json": NO_PICKLES,
    "tf_model.h5": "kjbert does not read its tf_model.h5. Load it in transformers 4 with "
    "from_tf=True, and call save_pretrained, which writes safetensors.",
    "saved_model.pb": "It holds a SavedModel, which is for serving, and kjbert cannot start from "
    "one. Give what it was exported from: a TensorFlow checkpoint, or a kjbert job's model/.",
}


def refuse_other_weights(origin: str, has: Callable[[str], bool]) -> None:
    """Refuse a model without safetensors, with the remedy, if it `has` another format's file."""
    for file, remedy in _REMEDIES.items():
        if has(file):
            raise InputError(f"{origin} has no {WEIGHTS_FILE}. {remedy}")


def tensor_name(arch: Architecture, name: str, task: type[Task] = tasks.SingleLabel) -> str:
    """Return the name of one of kjbert's weights in transformers' model for that task."""
    module, part = name_in_format(arch, name, "huggingface")
    assert module, f"Neither the family nor the head has transformers' name for {name}."
    if name in head_of(arch).label_weights and family_of(arch).names_head_by_task:
        module = task.transformers_head or module
    return f"{module}.{'bias' if part in ('bias', 'beta') else 'weight'}"


def _prefix(arch: Architecture) -> str:
    """Return what the encoder's tensor names start with in a model with a head: "bert."."""
    return tensor_name(arch, WORD_EMBEDDINGS).split(".")[0] + "."


def _tensor_parts(
    arch: Architecture, names: Iterable[str], task: type[Task]
) -> dict[str, list[str]]:
    """Return kjbert's weights for each tensor. Kernels with the same name there are one, joined."""
    parts: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        parts.setdefault(tensor_name(arch, name, task), []).append(name)
    return parts


def shard_names(index: Path) -> list[str]:
    """Return the files that a sharded model's index lists, which must all lie beside it."""
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{index} has no weight_map of files beside it. Copy the model again.")
    return sorted(set(names))


def read_huggingface(folder: Path, origin: str, config_file: str | None) -> stored.StoredModel:
    """Open a folder of safetensors. `config_file` stands in for a missing config.json."""
    if (folder / "config.json").is_file():
        config_file = str(folder / "config.json")
    elif config_file is None:
        raise InputError(f"{origin} has no config.json. Give one with --bert_config_file.")
    config = read_json(config_file)
    arch = parse_architecture(config, config_file)
    # Only the class tells which task a head is for: several kinds are all called "classifier".
    classes = str(config.get("architectures") or [tasks.SingleLabel.transformers_class])
    with_heads = (task for task in tasks.TASKS.values() if task.has_head)
    named = next((task for task in with_heads if task.transformers_class in classes), None)
    description = read_description(folder) if named or (folder / MODULES).is_file() else None
    if description and description.task.has_head != bool(named):
        description = None  # Another program has saved another kind of model over kjbert's.
    if description:
        arch = dataclasses.replace(arch, pooling=description.pooling)
    elif named and head_of(arch.for_task(named)).is_pretrained:
        named = None  # A pretrained model has no task, though it may carry such a head.
    kind = named or tasks.SingleLabel
    arch = arch.for_task(kind)

    ignored = set() if named else set(head_of(arch).label_weights)
    for head in PRETRAINED_HEADS:
        if head.ties_word_embeddings and not config.get("tie_word_embeddings", True):
            ignored.update(head.weight_shapes(arch, 0))
    tensors = _find_tensors(folder, origin, arch, kind)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in ignored}
    task = description.task if description else None
    if isinstance(task, Embedding) and (modules := read_modules(folder, origin, arch)):
        # These files overrule kjbert.json, so that an edit has the same effect in both libraries.
        encoder, length = modules.encoder, modules.max_seq_length
        task = dataclasses.replace(task, encoder=encoder, max_seq_length=length)
        arch, tensors = arch.for_task(task), tensors | modules.tensors
    if (outputs := head_of(arch).count_outputs(arch, stored.shapes_of(tensors))) is None:
        task = None
    elif task is None:
        task = _read_task(kind, config, config_file, outputs, folder, arch)
    key_of = functools.partial(tensor_name, arch, task=kind)
    tokenizer, lower_case = read_tokenizer_files(folder, family_of(arch))
    return stored.StoredModel(
        *("huggingface", origin, arch, config_file, tensors, key_of, task, tokenizer, lower_case),
        described=bool(description),
        folder=folder,
        familiarity=description.familiarity if description else None,
    )


def write_huggingface(model: TrainedModel, folder: Path) -> None:
    """Write a folder that transformers' `AutoModel` for the task loads.

    sentence-transformers loads it too, if it is a sentence encoder or a reranker.
    """
    arch, task, family = model.architecture, model.task, family_of(model.architecture)
    folder.mkdir(parents=True, exist_ok=True)
    outputs = task.num_outputs if task.has_head else None
    weights = {name: model.weights[name] for name in weight_shapes(arch, outputs)}
    # A bare ModernBERT has no place for its pooler, which is a part of its heads.
    if not family.pretrains_pooler or family.pooler_serves_every_head:
        for name in unused_weights(arch):
            del weights[name]
    if family.has_constant_segment:
        weights[_SEGMENT] = np.zeros_like(weights[_POSITION][:1])
    if family.first_position:
        weights[_POSITION] = np.pad(weights[_POSITION], ((family.first_position, 0), (0, 0)))
    tensors = {}
    for key, names in _tensor_parts(arch, weights, type(task)).items():
        value = np.hstack([weights[name] for name in names]) if names[1:] else weights[names[0]]
        tensors[key] = transpose(value) if names[0].endswith("/kernel") else value
    if arch.encoder:
        tensors = {key.removeprefix(_prefix(arch)): value for key, value in tensors.items()}
        write_modules(model, folder)
    save_safetensors(tensors, folder / WEIGHTS_FILE)
    write_all_but_weights(model, folder)


def write_all_but_weights(model: TrainedModel, folder: Path) -> None:
    """Write config.json with the label names, kjbert.json and the tokenizer into `folder`."""
    family = family_of(model.architecture)
    tokens = model.vocabulary.tokens if model.vocabulary else ()
    pad = special_tokens(tokens).get("pad_token")
    config = {
        "architectures": [family.class_prefix + model.task.transformers_class],
        "pad_token_id": tokens.index(pad) if pad else 0,
        **family.to_config(model.architecture),
        **_task_config(model.task),
    }
    write_json(folder / "config.json", config)
    write_description(model, folder)
    write_tokenizer_files(model, folder)


def _task_config(task: Task) -> dict[str, Any]:
    config: dict[str, Any] = {}
    labels = task.labels
    if task.in_transformers:
        config["problem_type"], labels = task.in_transformers, labels or ("score",)
    if activation := task.score_activation:
        if task.num_texts == 2:  # or CrossEncoder would put a sigmoid on any score
            config["sentence_transformers"] = {"activation_fn": _ACTIVATIONS[activation]}
        if activation == "sigmoid":  # which a pipeline leaves out for a regression
            config.pop("problem_type", None)
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: i for i, label in enumerate(labels)}
    return config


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
    by_key, family, prefix = {}, family_of(arch), _prefix(arch)
    for file in files:
        for key, tensor in open_safetensors(folder / file).items():
            # A bare encoder has no prefix, and early conversions kept Google's gamma and beta.
            key = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
            by_key[key.removeprefix(prefix)] = tensor
    names = [*stored.names_to_find(arch), *stored.pretrained_head_weights(arch)]
    names += [_SEGMENT] if family.has_constant_segment else []
    tensors: dict[str, Tensor] = {}
    for key, parts in _tensor_parts(arch, names, kind).items():
        if whole := by_key.get(key.removeprefix(prefix)):
            whole = dataclasses.replace(whole, transposed=parts[0].endswith("/kernel"))
            tensors |= {name: whole.part(n, len(parts)) for n, name in enumerate(parts)}
    if family.first_position and _POSITION in tensors and len(tensors[_POSITION].shape) == 2:
        segment = tensors.pop(_SEGMENT, None) if family.has_constant_segment else None
        tensors[_POSITION] = _positions_from_0(tensors[_POSITION], segment, arch, origin)
    return tensors


def _positions_from_0(
    positions: Tensor, segment: Tensor | None, arch: Architecture, origin: str
) -> Tensor:
    """Drop the rows before the family's first position, and add its constant segment, if any."""
    family, (rows, width) = family_of(arch), positions.shape
    if family.has_constant_segment and not (segment and segment.shape[1:] == (width,)):
        raise InputError(
            f"{origin} has no tensor {tensor_name(arch, _SEGMENT)} as wide as {positions.key}. "
            f"Use a complete {family.title} checkpoint."
        )

    def read() -> np.ndarray:
        table = positions.as_float32(origin)[family.first_position :]
        return table + segment.as_float32(origin)[:1] if segment else table

    return Tensor(positions.key, (rows - family.first_position, width), read)


def _read_task(
    kind: type[Task],
    config: dict[str, Any],
    origin: str,
    outputs: int,
    folder: Path,
    arch: Architecture,
) -> Task:
    """Return the task of a head that transformers or sentence-transformers saved in `folder`."""
    tokenizer = read_optional_json(folder / "tokenizer_config.json")  # Its limit may be 1e30.
    length = stored.usable_length(tokenizer.get("model_max_length", tokenizer.get("max_len")), arch)
    if kind.per_token:
        if not kind.fits_length:  # question answering has the same windows in transformers
            length = min(length, kind.usual_length)
        return kind.of_head(_labels(config, origin, outputs), max_seq_length=length)
    by_problem_type = {task.in_transformers: task for task in reversed(tasks.TASKS.values())}
    kind = by_problem_type.get(str(config.get("problem_type")), tasks.SingleLabel)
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
    """Return the label names in a config's id2label, in the order of the outputs."""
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
