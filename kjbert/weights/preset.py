"""Reads and writes KerasNLP presets.

A preset is a few JSON files and HDF5 arrays, handled directly so that no code that a file names is
run. `save_to_preset` would make export_only import KerasNLP, which takes 1 s of CPU where writing a
tiny preset takes 0.05 s. It would also need a second model in memory, and HDF5 would crash the
process on a full disk. The tests hold both directions against stock KerasNLP.
"""

import dataclasses
import datetime
import importlib.metadata
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from kjbert.errors import InputError
from kjbert.families import Family, family_of, family_of_backbone, parameter_count, weight_shapes
from kjbert.spec import TrainedModel
from kjbert.weights.description import read_description, write_description
from kjbert.weights.hdf5 import open_h5, save_h5
from kjbert.weights.stored import StoredModel, sought_names, split_heads
from kjbert.weights.textfiles import read_json, write_json
from kjbert.weights.tokenizer_files import read_tokenizer_files
from kjbert.weights.vocabulary import read_tokens, write_tokens

log = logging.getLogger(__name__)

VOCABULARY_FILE = "assets/tokenizer/vocabulary.txt"
RULES_FILE = "assets/tokenizer/tokenizer.json"  # kjbert's own addition


def dataset_name(family: Family, name: str) -> str:
    """Where Keras keeps one of kjbert's weights in a `.weights.h5` file."""
    group, part = family.locate(name, "preset")
    group = group.replace("_0/", "/")  # the first layer of a class has no number
    return f"layers/{group}/vars/{int(part in ('bias', 'beta'))}"


def read_preset(folder: Path, origin: str) -> StoredModel:
    """Open a backbone's or a classifier's preset."""
    config_file = folder / "config.json"
    backbone = read_json(config_file)
    family = family_of_backbone(backbone.get("class_name"), origin)
    arguments = _arguments(backbone)
    described = read_description(folder)
    config = {"attention_probs_dropout_prob": arguments.get("dropout")}
    config |= described.config if described else {}
    config |= {field: arguments.get(name) for field, name in family.backbone_arguments.items()}
    arch = family.parse(config, str(config_file))
    arch = dataclasses.replace(arch, pooling=described.pooling if described else "cls")

    files = sorted(folder.glob("model.weights.h5")) or sorted(folder.glob("model_*.weights.h5"))
    if not files:
        raise InputError(f"{origin} has no model.weights.h5. Copy the whole preset.")
    datasets = {key: tensor for file in files for key, tensor in open_h5(file).items()}
    keys = {name: dataset_name(family, name) for name in sought_names(arch)}
    tensors = {name: datasets[key] for name, key in keys.items() if key in datasets}
    if described or _is_classifier(folder, family):
        head = open_h5(folder / "task.weights.h5")
        for name in ("head/kernel", "head/bias"):
            if (key := dataset_name(family, name)) not in head:
                raise InputError(
                    f"{origin}: task.weights.h5 has no tensor {key} ({name}). "
                    "Copy the whole preset."
                )
            tensors[name] = head[key]

    lower_case = described.lower_case if described else None
    if lower_case is None and (folder / "tokenizer.json").is_file():
        lower_case = _arguments(read_json(folder / "tokenizer.json")).get("lowercase")
    vocabulary = folder / VOCABULARY_FILE
    tokens = read_tokens(vocabulary) if vocabulary.is_file() else None
    if (folder / RULES_FILE).is_file():
        tokens, _ = read_tokenizer_files((folder / RULES_FILE).parent, family)
    return StoredModel(
        "preset",
        origin,
        arch,
        str(config_file),
        tensors,
        spell=lambda name: f"{dataset_name(family, name)} ({name})",
        task=described.task if described else None,
        tokens=tokens,
        lower_case=lower_case,
    )


def write_preset(model: TrainedModel, folder: Path) -> None:
    """Write a preset that `from_preset` of the family's text classifier in KerasNLP loads."""
    arch, family = model.architecture, family_of(model.architecture)
    encoder: dict[str, np.ndarray] = {}
    # KerasNLP compiles a classifier as it loads it, and warns if that Adam has no state here.
    head = {"optimizer/vars/0": np.array(0, np.int32), "optimizer/vars/1": np.array(5e-5, "f4")}
    for name, shape in weight_shapes(arch, model.task.num_outputs).items():
        value = np.asarray(model.weights[name], np.float32)
        file = head if name.startswith("head/") else encoder
        shape = split_heads(name, shape, arch.num_attention_heads)
        file[dataset_name(family, name)] = value.reshape(shape)
    folder.mkdir(parents=True, exist_ok=True)
    save_h5(encoder, folder / "model.weights.h5")
    save_h5(head, folder / "task.weights.h5")

    backbone = _serialized(family, "Backbone", trainable=True, **family.arguments(arch))
    task = _serialized(
        family,
        "TextClassifier",
        backbone=backbone,
        preprocessor=_write_preprocessor(model, folder),
        num_classes=model.task.num_outputs,
        activation="linear",
        dropout=arch.head_dropout,
    )
    metadata = {
        "keras_version": importlib.metadata.version("keras"),
        "keras_hub_version": importlib.metadata.version("keras-hub"),
        "parameter_count": parameter_count(arch),
        "date_saved": datetime.datetime.now().strftime("%Y-%m-%d@%H:%M:%S"),
        "tasks": ["MaskedLM", "TextClassifier"],
    }
    if arch.pooling == "cls":  # KerasNLP's classifier would give this head the wrong input
        write_json(folder / "task.json", task)
    write_json(folder / "metadata.json", metadata)
    write_description(model, folder)
    write_json(folder / "config.json", backbone)


def _write_preprocessor(model: TrainedModel, folder: Path) -> dict[str, Any] | None:
    family, vocabulary = family_of(model.architecture), model.vocabulary
    if vocabulary is None:
        log.warning(
            "No vocabulary was found, so the model is written without a tokenizer. "
            "Give --vocab_file to include one."
        )
        return None
    (folder / VOCABULARY_FILE).parent.mkdir(parents=True, exist_ok=True)
    write_tokens(vocabulary, folder / VOCABULARY_FILE)
    if vocabulary.rules:
        (folder / RULES_FILE).write_text(vocabulary.rules, encoding="ascii")
        log.warning("KerasNLP's tokenizer has no added tokens, so only kjbert reads the preset's.")
        return None
    if not {"[PAD]", "[MASK]"} <= set(vocabulary.tokens):
        log.warning("KerasNLP's tokenizer needs [PAD] and [MASK], so the preset has none.")
        return None
    tokenizer = _serialized(
        family,
        "Tokenizer",
        vocabulary=None,
        lowercase=vocabulary.lower_case,
        strip_accents=vocabulary.lower_case,  # as Google's tokenizer does
    )
    preprocessor = _serialized(
        family,
        "TextClassifierPreprocessor",
        tokenizer=tokenizer,
        sequence_length=min(model.task.max_seq_length, model.architecture.max_position_embeddings),
        truncate="round_robin",
    )
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "preprocessor.json", preprocessor)
    return preprocessor


def _serialized(family: Family, kind: str, **config: Any) -> dict[str, Any]:
    class_name = family.class_prefix + kind
    name = family.keras_module + re.sub(r"(?=[A-Z])", "_", kind).lower()
    return {
        "module": f"keras_hub.src.models.{family.keras_module}.{name}",
        "class_name": class_name,
        "config": {"name": name, **config},
        "registered_name": f"keras_hub>{class_name}",
    }


def _arguments(serialized: dict[str, Any]) -> dict[str, Any]:
    config = serialized.get("config")
    return config if isinstance(config, dict) else {}


def _is_classifier(folder: Path, family: Family) -> bool:
    if not ((folder / "task.json").is_file() and (folder / "task.weights.h5").is_file()):
        return False
    class_name = read_json(folder / "task.json").get("class_name")
    return class_name in [family.class_prefix + kind for kind in ("TextClassifier", "Classifier")]
