"""Writes a job's `model/`, and the formats of `--export_formats`."""

import dataclasses
import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kjbert.errors import InputError
from kjbert.extras import require
from kjbert.model.families import family_of
from kjbert.model.heads import head_of
from kjbert.model.spec import Architecture, TrainedModel
from kjbert.tasks.sentence_encoder import SentenceEncoder
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.preset import write_preset
from kjbert.weights.tensorflow.process import run_with_tensorflow
from kjbert.weights.tensors import save_safetensors
from kjbert.weights.tokenizers.files import write_tokenizer_files

log = logging.getLogger(__name__)

# Each format, with the packages that it needs. The extra that installs them has the first's name.
_FORMATS = {
    "huggingface": [],
    "onnx": ["onnx"],
    "onnx_int8": ["onnx", "onnxruntime"],
    "saved_model": ["tensorflow"],
}


def check_formats(formats: Sequence[str], architecture: Architecture) -> None:
    """Refuse, before any training, a format that could not be written."""
    family = family_of(architecture)
    for name in formats:
        if name not in _FORMATS:
            raise InputError(
                f"--export_formats: there is no format {name!r}. Choose from {', '.join(_FORMATS)}."
            )
        if architecture.encoder:
            _check_encoder_format(name, architecture.encoder)
        elif name == "huggingface" and architecture.pooling not in family.poolings_in_transformers:
            raise InputError(
                f"--export_formats=huggingface cannot hold --pooling={architecture.pooling}: "
                "transformers' classifier reads [CLS]. Export to onnx, "
                "or train with --pooling=cls."
            )
        if name == "saved_model" and family.has_relative_positions:
            raise InputError(
                f"--export_formats: kjbert writes no saved_model of {family.title}. "
                "Export to onnx or huggingface."
            )
        for package in _FORMATS[name]:
            require(package, _FORMATS[name][0], f"The {name} export (--export_formats)")


def _check_encoder_format(name: str, encoder: SentenceEncoder) -> None:
    if name in ("saved_model", "onnx_int8"):
        raise InputError(
            f"--export_formats: kjbert writes no {name} of a sentence encoder. Export to "
            "huggingface or onnx, or run it with kjbert's own --precision=int8."
        )
    if name == "onnx" and not encoder.include_prompt and any(dict(encoder.prompts).values()):
        raise InputError(
            "--export_formats: this encoder leaves its prompts out of the pooling, and an ONNX "
            "graph cannot see where a prompt ends. Export to huggingface."
        )


def write_format(name: str, model: TrainedModel, folder: Path) -> None:
    """Write one export into `folder`. A SavedModel leaves a preset that is there as it is."""
    check_formats([name], model.architecture)
    folder.mkdir(parents=True, exist_ok=True)
    if name == "huggingface":
        write_huggingface(model, folder)
    elif name == "saved_model":
        _write_saved_model(model, folder)
    elif name == "onnx":
        from kjbert.weights.onnx.graph import write_onnx

        write_onnx(model, folder)
    else:
        from kjbert.weights.onnx.int8 import write_onnx_int8

        write_onnx_int8(model, folder)


def write_own_format(model: TrainedModel, folder: Path) -> str:
    """Write a job's `model/`, and return the name of its format, for the log.

    That is a KerasNLP preset, or a Hugging Face folder for a sentence encoder and where KerasNLP
    lacks the family.
    """
    if model.architecture.encoder:
        write_huggingface(model, folder)
        return "a sentence-transformers folder"
    family, head = family_of(model.architecture), head_of(model.architecture)
    if not family.keras_nlp:
        write_huggingface(model, folder)
        if model.architecture.pooling not in family.poolings_in_transformers:
            log.info("transformers has no such head, so only kjbert computes this model's logits.")
        return "a Hugging Face folder"
    write_preset(model, folder)
    if not (head.in_keras_nlp and family.keras_nlp.has_classifier):
        log.info("KerasNLP has no such head, so it loads only the backbone. kjbert loads it all.")
    return "a KerasNLP preset"


def _write_saved_model(model: TrainedModel, folder: Path) -> None:
    # On the export's own disk: /tmp is often small, or held in memory.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        weights = Path(scratch, "weights.safetensors")
        save_safetensors(model.weights, weights)
        architecture = json.dumps(dataclasses.asdict(model.architecture))
        run_with_tensorflow(
            "saved_model", architecture, str(weights), str(folder), *model.task.output_names
        )
    if model.vocabulary:  # in TensorFlow's place for files that a graph does not read
        (folder / "assets.extra").mkdir(exist_ok=True)
        write_tokenizer_files(model, folder / "assets.extra")
