"""Reads and writes KerasNLP presets.

A preset is a few JSON files and HDF5 arrays. They are handled directly, so that no code that a file
names is run. KerasNLP's `save_to_preset` would also take a second to import, need a second model in
memory, and crash the process on a full disk. The tests hold both directions against KerasNLP.
"""

import dataclasses
import datetime
import importlib.metadata
import logging
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from kjbert import tasks
from kjbert.errors import InputError
from kjbert.model.families import Family, family_of, family_of_backbone
from kjbert.model.families.config import KerasNlpClasses
from kjbert.model.heads import head_of
from kjbert.model.spec import Architecture, TrainedModel
from kjbert.model.weights import keras_shape, name_in_format, parameter_count, weight_shapes
from kjbert.weights.description import read_description, write_description
from kjbert.weights.stored import StoredModel, names_to_find, shapes_of, usable_length
from kjbert.weights.tensors import open_h5, save_h5
from kjbert.weights.textfiles import read_json, read_optional_json, read_text, write_json
from kjbert.weights.tokenizers.files import read_tokenizer_files, write_assets
from kjbert.weights.tokenizers.tokenizer_json import Json

log = logging.getLogger(__name__)

ASSETS = "assets/tokenizer"


def dataset_name(arch: Architecture, name: str) -> str:
    """Return where Keras keeps one of kjbert's weights in a `.weights.h5` file."""
    group, part = name_in_format(arch, name, "preset")
    if not group:  # KerasNLP has no class with this head
        return name
    if group == "dense":  # Each file numbers its layers of one class, in their order.
        dense = [
            other
            for other in weight_shapes(arch, 1)
            if name_in_format(arch, other, "preset") == (group, part)
            and _in_task_file(arch, other) == _in_task_file(arch, name)
        ]
        group += f"_{dense.index(name)}"
    group = f"{group}/".replace("_0/", "/")  # the first has no number
    return f"layers/{group}vars/{1 if part in ('bias', 'beta') else 0}"


def _in_task_file(arch: Architecture, name: str) -> bool:
    """Return whether a weight lies in the classifier's file, and not in the backbone's."""
    family = family_of(arch)
    is_outside = name in family.pooler_shapes(arch) and not family.encoder_has_pooler
    return is_outside or name in head_of(arch).weight_shapes(arch, 1)


def read_preset(folder: Path, origin: str) -> StoredModel:
    """Open a backbone's or a classifier's preset."""
    config_file = folder / "config.json"
    backbone = read_json(config_file)
    family = family_of_backbone(backbone.get("class_name"), origin)
    description = read_description(folder)
    numbers = description.numbers if description else {}
    arch = family.parse_backbone_arguments(_arguments(backbone), numbers, str(config_file))
    if description:
        arch = dataclasses.replace(arch, pooling=description.pooling).for_task(description.task)

    files = sorted(folder.glob("model.weights.h5")) or sorted(folder.glob("model_*.weights.h5"))
    if not files:
        raise InputError(f"{origin} has no model.weights.h5. Copy the whole preset.")
    datasets = {key: tensor for file in files for key, tensor in open_h5(file).items()}
    has_head = description or _is_classifier(folder, family)
    task_datasets = open_h5(folder / "task.weights.h5") if has_head else {}
    tensors = {}
    for name in names_to_find(arch):
        key, in_task_file = dataset_name(arch, name), _in_task_file(arch, name)
        if tensor := (task_datasets if in_task_file else datasets).get(key):
            tensors[name] = tensor
        elif in_task_file and has_head:
            raise InputError(
                f"{origin}: task.weights.h5 has no tensor {key} ({name}). Copy the whole preset."
            )

    options = _arguments(read_optional_json(folder / "tokenizer.json"))
    lower_case = description.lower_case if description else None
    config = {
        "do_lower_case": options.get("lowercase") if lower_case is None else lower_case,
        "add_prefix_space": options.get("add_prefix_space"),
    }
    if not description:  # kjbert's own presets have all their rules among the assets
        config |= _normalizer_options(options, folder / ASSETS / "vocabulary.txt")
    tokenizer, lower_case = read_tokenizer_files(folder / ASSETS, family, config)
    outputs = head_of(arch).count_outputs(arch, shapes_of(tensors))
    return StoredModel(
        "preset",
        origin,
        arch,
        str(config_file),
        tensors,
        key_of=lambda name: f"{dataset_name(arch, name)} ({name})",
        task=description.task if description else _classifier_task(folder, arch, outputs),
        tokenizer=tokenizer,
        lower_case=lower_case,
        described=bool(description),
        familiarity=description.familiarity if description else None,
    )


def write_preset(model: TrainedModel, folder: Path) -> None:
    """Write a preset that `from_preset` of the family's text classifier in KerasNLP loads."""
    arch, family = model.architecture, family_of(model.architecture)
    classes = family.keras_nlp
    assert classes, "Only a family that KerasNLP has is stored as a preset."
    encoder: dict[str, np.ndarray] = {}
    # KerasNLP compiles a classifier as it loads it, and warns if that Adam has no state here.
    head = {"optimizer/vars/0": np.array(0, np.int32), "optimizer/vars/1": np.array(5e-5, "f4")}
    for name, shape in weight_shapes(arch, model.task.num_outputs).items():
        value = np.asarray(model.weights[name], np.float32)
        file = head if _in_task_file(arch, name) else encoder
        file[dataset_name(arch, name)] = value.reshape(keras_shape(arch, name, shape))
    folder.mkdir(parents=True, exist_ok=True)
    save_h5(encoder, folder / "model.weights.h5")
    save_h5(head, folder / "task.weights.h5")

    backbone = _serialize(classes, "Backbone", trainable=True, **family.backbone_arguments(arch))
    task = _serialize(
        classes,
        "TextClassifier",
        backbone=backbone,
        preprocessor=_write_preprocessor(model, classes, folder),
        num_classes=model.task.num_outputs,
        activation="linear",
        dropout=arch.head_dropout,
    )
    metadata = {
        "keras_version": importlib.metadata.version("keras"),
        "keras_hub_version": importlib.metadata.version("keras-hub"),
        "parameter_count": parameter_count(arch),
        "date_saved": datetime.datetime.now().strftime("%Y-%m-%d@%H:%M:%S"),
        "tasks": ["MaskedLM", "TextClassifier"] if classes.has_classifier else [],
    }
    # KerasNLP's classifier would give any other head the wrong input.
    if classes.has_classifier and head_of(arch).in_keras_nlp:
        write_json(folder / "task.json", task)
    write_json(folder / "metadata.json", metadata)
    write_description(model, folder)
    write_json(folder / "config.json", backbone)


def _write_preprocessor(model: TrainedModel, classes: KerasNlpClasses, folder: Path) -> Json | None:
    """Write the tokenizer, and return the preprocessor's config if KerasNLP can have one."""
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
    tokenizer = _serialize(classes, "Tokenizer", **options)
    write_json(folder / "tokenizer.json", tokenizer)
    if not classes.has_classifier:
        return None
    preprocessor = _serialize(
        classes,
        "TextClassifierPreprocessor",
        tokenizer=tokenizer,
        sequence_length=model.task.max_seq_length,
        truncate="round_robin",
    )
    write_json(folder / "preprocessor.json", preprocessor)
    return preprocessor


def _serialize(classes: KerasNlpClasses, kind: str, **config: Any) -> Json:
    """Return what Keras would store for the family's class of that kind, such as "Backbone"."""
    class_name = classes.prefix + kind
    name = classes.module + re.sub(r"(?=[A-Z])", "_", kind).lower()
    return {
        "module": f"keras_hub.src.models.{classes.module}.{name}",
        "class_name": class_name,
        "config": {"name": name, **config},
        "registered_name": f"keras_hub>{class_name}",
    }


def _arguments(serialized: Json) -> Json:
    config = serialized.get("config")
    return config if isinstance(config, dict) else {}


def _normalizer_options(options: Json, vocabulary: Path) -> Json:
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


def _classifier_task(folder: Path, arch: Architecture, outputs: int | None) -> tasks.Task | None:
    """Return the task of a classifier that KerasNLP saved, or None if its config states none."""
    if outputs is None:
        return None
    config = _arguments(read_json(folder / "task.json"))
    stated = _arguments(config.get("preprocessor") or {}).get("sequence_length")
    length = usable_length(stated, arch)
    if config.get("activation") == "sigmoid":
        return tasks.MultiLabel(tuple(map(str, range(outputs))), max_seq_length=length)
    return tasks.numbered(outputs, max_seq_length=length) if stated else None


def _is_classifier(folder: Path, family: Family) -> bool:
    if not (family.keras_nlp and (folder / "task.weights.h5").is_file()):
        return False
    names = [family.keras_nlp.prefix + kind for kind in ("TextClassifier", "Classifier")]
    return read_optional_json(folder / "task.json").get("class_name") in names
