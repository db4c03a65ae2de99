"""Reads and writes Hugging Face folders."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from kjbert import tasks
from kjbert.errors import InputError
from kjbert.spec import Architecture, TrainedModel, weight_shapes
from kjbert.tasks import Task
from kjbert.weights.bert_config import parse_architecture
from kjbert.weights.record import read_record, write_record
from kjbert.weights.stored import StoredModel, Tensor, open_safetensors, save_safetensors
from kjbert.weights.textfiles import read_json, write_json
from kjbert.weights.tokenizer_files import read_tokenizer_files, write_tokenizer_files

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
NO_PICKLES = (
    "kjbert does not load pickles such as pytorch_model.bin, because they can run code. If you "
    "trust the model, load it in transformers and call save_pretrained, which writes safetensors."
)

_MODULES = {
    "embeddings/word": "bert.embeddings.word_embeddings",
    "embeddings/position": "bert.embeddings.position_embeddings",
    "embeddings/segment": "bert.embeddings.token_type_embeddings",
    "embeddings/norm": "bert.embeddings.LayerNorm",
    "pooler": "bert.pooler.dense",
    "head": "classifier",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "intermediate": "intermediate.dense",
    "output": "output.dense",
    "output_norm": "output.LayerNorm",
}


def tensor_name(name: str) -> str:
    """The name of one of kjbert's weights in a `BertForSequenceClassification`."""
    if name in _MODULES:
        return f"{_MODULES[name]}.weight"
    layer, part = name.rsplit("/", 1)
    match = re.fullmatch(r"layer_(\d+)/(\w+)", layer)
    module = f"bert.encoder.layer.{match[1]}.{_MODULES[match[2]]}" if match else _MODULES[layer]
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
    arch = parse_architecture(config, config_file)
    tensors = _find_tensors(folder, origin, arch)

    # Token classifiers and multiple-choice models call their heads "classifier" too.
    classes = config.get("architectures") or ["BertForSequenceClassification"]
    task = None
    if "SequenceClassification" not in str(classes):
        tensors = {name: tensor for name, tensor in tensors.items() if "head/" not in name}
    elif "head/bias" in tensors and len(tensors["head/bias"].shape) == 1:
        record = read_record(folder)
        outputs = tensors["head/bias"].shape[0]
        task = record.task if record else _task(config, config_file, outputs, arch)
    tokens, lower_case = read_tokenizer_files(folder)
    return StoredModel(
        "huggingface", origin, arch, config_file, tensors, tensor_name, task, tokens, lower_case
    )


def write_huggingface(model: TrainedModel, folder: Path) -> None:
    """Write a folder that `AutoModelForSequenceClassification.from_pretrained` loads."""
    arch, task = model.architecture, model.task
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        tensor_name(name): model.weights[name].T if "kernel" in name else model.weights[name]
        for name in weight_shapes(arch, task.num_outputs)
    }
    save_safetensors(tensors, folder / WEIGHTS_FILE)
    write_description(model, folder)


def write_description(model: TrainedModel, folder: Path) -> None:
    """Write all but the weights: config.json with the label names, and the tokenizer."""
    labels = model.task.labels or ("score",)
    tokens = model.vocabulary.tokens if model.vocabulary else ()
    config = {
        "architectures": ["BertForSequenceClassification"],
        "model_type": "bert",
        **dataclasses.asdict(model.architecture),
        "hidden_act": "gelu_new",  # the tanh form, as trained
        "layer_norm_eps": 1e-12,
        "pad_token_id": tokens.index("[PAD]") if "[PAD]" in tokens else 0,
        "problem_type": model.task.in_transformers,
        "id2label": dict(enumerate(labels)),
        "label2id": {label: i for i, label in enumerate(labels)},
    }
    write_json(folder / "config.json", config)
    write_record(model, folder)
    write_tokenizer_files(model, folder)


def _find_tensors(folder: Path, origin: str, arch: Architecture) -> dict[str, Tensor]:
    if (folder / WEIGHTS_FILE).is_file():
        files = [WEIGHTS_FILE]
    elif (folder / INDEX_FILE).is_file():
        files = shard_names(folder / INDEX_FILE)
    elif any(folder.glob("*.bin")) or any(folder.glob("*.pt")):
        raise InputError(f"{origin} has no {WEIGHTS_FILE}. {NO_PICKLES}")
    else:
        raise InputError(f"{origin} has no {WEIGHTS_FILE}. Copy the whole model.")
    stored = {}
    for file in files:
        for key, tensor in open_safetensors(folder / file).items():
            # A bare BertModel has no prefix, and early conversions kept Google's gamma and beta.
            key = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
            stored[key.removeprefix("bert.")] = tensor
    # One more layer than the config has, so that a surplus is noticed.
    names = [*weight_shapes(arch, 1), f"layer_{arch.num_hidden_layers}/query/kernel"]
    return {
        name: dataclasses.replace(stored[key], transposed=name.endswith("/kernel"))
        for name in names
        if (key := tensor_name(name).removeprefix("bert.")) in stored
    }


def _task(config: dict[str, Any], origin: str, outputs: int, arch: Architecture) -> Task | None:
    length = min(128, arch.max_position_embeddings)
    named = {task.in_transformers: task for task in tasks.TASKS.values()}
    kind = named.get(str(config.get("problem_type")), tasks.SingleLabel)
    if outputs == 1 and not kind.several_labels:
        return tasks.numbered(1, max_seq_length=length)
    if not kind.fewest_labels:
        raise InputError(
            f"{origin} describes a regression with {outputs} outputs, and kjbert's has one. "
            "Save the model's encoder alone, as a BertModel."
        )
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
    return kind(labels, max_seq_length=length)
