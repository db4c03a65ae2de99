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
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from kjbert import tasks
from kjbert.errors import InputError
from kjbert.model.families import Family, family_of, family_of_backbone
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.heads import head_of, output_layer
from kjbert.model.names import keras_shape
from kjbert.model.spec import Architecture, TrainedModel
from kjbert.model.weights import name_in_format, parameter_count, weight_shapes
from kjbert.weights.description import read_description, write_description
from kjbert.weights.hdf5 import open_h5, save_h5
from kjbert.weights.stored import StoredModel, Tensor, sought_names, usable_length
from kjbert.weights.textfiles import read_json, read_text, write_json
from kjbert.weights.tokenizers.files import read_tokenizer_files
from kjbert.weights.tokenizers.preset_assets import write_assets

log = logging.getLogger(__name__)

ASSETS = "assets/tokenizer"


def dataset_name(arch: Architecture, name: str) -> str:
    """Return where Keras keeps one of kjbert's weights in a `.weights.h5` file."""
    group, part = name_in_format(arch, name, "preset")
    if not group:  # KerasNLP has no class with this head
        return name
    if group == "dense":  # a file numbers its layers of one class
        dense = ["embeddings/projection/"] * bool(arch.embedding_size) + ["pooler/", "head/"]
        dense = [each for each in dense if _of_task(arch, each) == _of_task(arch, name)]
        group += f"_{dense.index(name.removesuffix(part))}"
    group = f"{group}/".replace("_0/", "/")  # the first has no number
    return f"layers/{group}vars/{int(part in ('bias', 'beta'))}"


def _of_task(arch: Architecture, name: str) -> bool:
    """Whether a weight lies in the classifier's file, and not in the backbone's."""
    layer = name.partition("/")[0]
    return layer in head_of(arch).names or (
        layer == "pooler" and not family_of(arch).encoder_has_pooler
    )


def read_preset(folder: Path, origin: str) -> StoredModel:
    """Open a backbone's or a classifier's preset."""
    config_file = folder / "config.json"
    backbone = read_json(config_file)
    family = family_of_backbone(backbone.get("class_name"), origin)
    described = read_description(folder)
    numbers = described.config if described else {}
    arch = family.parse_backbone_arguments(_arguments(backbone), numbers, str(config_file))
    if described:
        arch = dataclasses.replace(arch, pooling=described.pooling).for_task(described.task)

    files = sorted(folder.glob("model.weights.h5")) or sorted(folder.glob("model_*.weights.h5"))
    if not files:
        raise InputError(f"{origin} has no model.weights.h5. Copy the whole preset.")
    datasets = {key: tensor for file in files for key, tensor in open_h5(file).items()}
    has_head = described or _is_classifier(folder, family)
    head, tensors = open_h5(folder / "task.weights.h5") if has_head else {}, {}
    for name in sought_names(arch, 1):
        key, of_task = dataset_name(arch, name), _of_task(arch, name)
        if tensor := (head if of_task else datasets).get(key):
            tensors[name] = tensor
        elif of_task and has_head:
            raise InputError(
                f"{origin}: task.weights.h5 has no tensor {key} ({name}). Copy the whole preset."
            )

    tokenizer = folder / "tokenizer.json"
    options = _arguments(read_json(tokenizer)) if tokenizer.is_file() else {}
    own = described.lower_case if described else None
    config = {
        "do_lower_case": options.get("lowercase") if own is None else own,
        "add_prefix_space": options.get("add_prefix_space"),
    }
    if not described:  # kjbert's own presets have all their rules among the assets
        config |= _normalizer_options(options, folder / ASSETS / "vocabulary.txt")
    tokens, lower_case = read_tokenizer_files(folder / ASSETS, config)
    return StoredModel(
        "preset",
        origin,
        arch,
        str(config_file),
        tensors,
        spell=lambda name: f"{dataset_name(arch, name)} ({name})",
        task=described.task if described else _classifier_task(folder, arch, tensors),
        tokens=tokens,
        lower_case=lower_case,
        described=bool(described),
    )


def write_preset(model: TrainedModel, folder: Path) -> None:
    """Write a preset that `from_preset` of the family's text classifier in KerasNLP loads."""
    arch, family = model.architecture, family_of(model.architecture)
    encoder: dict[str, np.ndarray] = {}
    # KerasNLP compiles a classifier as it loads it, and warns if that Adam has no state here.
    head = {"optimizer/vars/0": np.array(0, np.int32), "optimizer/vars/1": np.array(5e-5, "f4")}
    for name, shape in weight_shapes(arch, model.task.num_outputs).items():
        value = np.asarray(model.weights[name], np.float32)
        file = head if _of_task(arch, name) else encoder
        shape = keras_shape(name, shape, arch.num_attention_heads)
        file[dataset_name(arch, name)] = value.reshape(shape)
    folder.mkdir(parents=True, exist_ok=True)
    save_h5(encoder, folder / "model.weights.h5")
    save_h5(head, folder / "task.weights.h5")

    backbone = _serialized(family, "Backbone", trainable=True, **family.backbone_arguments(arch))
    task = _serialized(
        family,
        "TextClassifier",
        backbone=backbone,
        preprocessor=_write_preprocessor(model, folder),
        num_classes=model.task.num_outputs,
        activation="linear",
        dropout=arch.head_dropout,
    )
    has_classifier = _classes(family).has_classifier
    metadata = {
        "keras_version": importlib.metadata.version("keras"),
        "keras_hub_version": importlib.metadata.version("keras-hub"),
        "parameter_count": parameter_count(arch),
        "date_saved": datetime.datetime.now().strftime("%Y-%m-%d@%H:%M:%S"),
        "tasks": ["MaskedLM", "TextClassifier"] if has_classifier else [],
    }
    # KerasNLP's classifier would give any other head the wrong input.
    if has_classifier and head_of(arch).in_keras_nlp:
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
    options = write_assets(vocabulary, family.tokenizer_kind, folder / ASSETS)
    if options is None:
        log.warning(
            "KerasNLP's tokenizer for %s cannot stand for this model's, so there the preset takes "
            "token ids. kjbert reads text with it as usual.",
            family.title,
        )
        return None
    tokenizer = _serialized(family, "Tokenizer", **options)
    write_json(folder / "tokenizer.json", tokenizer)
    if not _classes(family).has_classifier:
        return None
    preprocessor = _serialized(
        family,
        "TextClassifierPreprocessor",
        tokenizer=tokenizer,
        sequence_length=model.task.max_seq_length,
        truncate="round_robin",
    )
    write_json(folder / "preprocessor.json", preprocessor)
    return preprocessor


def _classes(family: Family) -> KerasNlpClasses:
    assert family.keras_nlp, "Only a family that KerasNLP has is stored as a preset."
    return family.keras_nlp


def _serialized(family: Family, kind: str, **config: Any) -> dict[str, Any]:
    class_name = _classes(family).prefix + kind
    name = _classes(family).module + re.sub(r"(?=[A-Z])", "_", kind).lower()
    return {
        "module": f"keras_hub.src.models.{_classes(family).module}.{name}",
        "class_name": class_name,
        "config": {"name": name, **config},
        "registered_name": f"keras_hub>{class_name}",
    }


def _arguments(serialized: dict[str, Any]) -> dict[str, Any]:
    config = serialized.get("config")
    return config if isinstance(config, dict) else {}


def _normalizer_options(options: dict[str, Any], vocabulary: Path) -> dict[str, Any]:
    """Return the options of KerasNLP's WordPiece tokenizer, under transformers' names."""
    if "strip_accents" not in options or not vocabulary.is_file():
        return {}
    # False is KerasNLP's default. Its presets of Google's uncased models have it too, although
    # those were pretrained without accents, and would read every word with one as [UNK].
    knows_accents = not unicodedata.is_normalized("NFD", read_text(vocabulary))
    return {
        "strip_accents": options["strip_accents"] or (False if knows_accents else None),
        "tokenize_chinese_chars": options.get("split_on_cjk", True),
    }


def _classifier_task(
    folder: Path, arch: Architecture, tensors: dict[str, Tensor]
) -> tasks.Task | None:
    """Return the task of a classifier that KerasNLP saved, or None if only its head tells of it."""
    if output_layer.BIAS not in tensors:
        return None
    config = _arguments(read_json(folder / "task.json"))
    stated = _arguments(config.get("preprocessor") or {}).get("sequence_length")
    outputs, length = math.prod(tensors[output_layer.BIAS].shape), usable_length(stated, arch)
    if config.get("activation") == "sigmoid":
        return tasks.MultiLabel(tuple(map(str, range(outputs))), max_seq_length=length)
    return tasks.numbered(outputs, max_seq_length=length) if stated else None


def _is_classifier(folder: Path, family: Family) -> bool:
    if not ((folder / "task.json").is_file() and (folder / "task.weights.h5").is_file()):
        return False
    class_name = read_json(folder / "task.json").get("class_name")
    return class_name in [
        _classes(family).prefix + kind for kind in ("TextClassifier", "Classifier")
    ]
