"""Opens the model that a job starts from, whatever its format. Imports neither JAX nor Keras."""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np

from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError
from kjbert.model.families import family_of, parse_architecture
from kjbert.model.heads import HEADS, head_of, output_layer
from kjbert.model.heads.head import Head
from kjbert.model.spec import Architecture, Vocabulary, Weights
from kjbert.model.weights import parameter_count, weight_shapes
from kjbert.storage import paths
from kjbert.tasks import TASKS, Task
from kjbert.weights import huggingface
from kjbert.weights.head import draw, head_columns, is_unnamed, known_columns
from kjbert.weights.hubs import fetch, pinned_name
from kjbert.weights.preset import read_preset
from kjbert.weights.stored import StoredModel, check_tensors, read_tensor
from kjbert.weights.tensorflow import checkpoint as tf_checkpoint
from kjbert.weights.textfiles import read_json
from kjbert.weights.tokenizers.vocabulary import read_tokens, settle_vocabulary
from kjbert.wording import listing

log = logging.getLogger(__name__)

_KINDS = {
    "huggingface": "Hugging Face",
    "preset": "KerasNLP preset",
    "tensorflow": "TensorFlow checkpoint",
    "random": "random weights",
}


class Source:
    """A model whose config, vocabulary and tensor shapes are checked. `load` reads the weights."""

    def __init__(self, stored: StoredModel, vocabulary: Vocabulary | None) -> None:
        self._stored = stored
        self.kind, self.pinned = stored.kind, stored.pinned
        self.architecture = dataclasses.replace(stored.architecture, head=Architecture.head)
        self.vocabulary = vocabulary
        self.task = stored.task
        self.head_outputs = None if stored.kind == "random" else check_tensors(stored)
        if self.task and self.task.num_outputs != self.head_outputs:
            raise InputError(
                f"{stored.origin} names {self.task.num_outputs} outputs, but its tensor "
                f"{stored.spell(output_layer.KERNEL)} has {self.head_outputs}. "
                "Copy the model again."
            )
        positions = self.architecture.max_position_embeddings
        if self.task and self.task.max_seq_length > positions:
            raise InputError(
                f"{stored.origin} has max_seq_length {self.task.max_seq_length} in its "
                f"kjbert.json, but the model has only {positions} positions. Set it to "
                f"{positions} or less there."
            )

    @property
    def description(self) -> str:
        arch, name = self.architecture, self.pinned or self._stored.origin
        return (
            f"{name} ({_KINDS[self.kind]}; {arch.num_hidden_layers} layers, "
            f"{arch.hidden_size} wide, {parameter_count(arch) / 1e6:.1f}M weights)"
        )

    @property
    def head_trained(self) -> bool:
        return self.head_outputs is not None and (self.task is None or self.task.trained)

    def can_score(self, problem_type: str | None) -> bool:
        """With a trained head, or as a masked language model with its pretrained one."""
        head = HEADS.get(TASKS[problem_type].head) if problem_type else None
        return self.head_trained or bool(head and head.is_pretrained and self._stored.carries(head))

    def head_fits(self, task: Task) -> bool:
        """Whether `load` keeps the stored head for this task, instead of drawing a new one."""
        return self._columns(task) is not None

    def known_outputs(self, task: Task) -> dict[int, int]:
        """The task's classes that the head was trained on, each with its column there."""
        if not (self.head_trained and task.labels):
            return {}
        columns = self._columns(task)
        return dict(enumerate(columns)) if columns else known_columns(self.task, task)

    def load(self, task: Task | None, seed: int, to_probe: bool = False) -> Weights:
        """All weights as float32, with a head for `task`; with no task, the stored head if any.

        A head that is `to_probe` keeps its `known_outputs`, even where it does not fit as a whole.
        """
        stored, origin = self._stored, self._stored.origin
        own = weight_shapes(stored.architecture, self.head_outputs)
        arch = stored.architecture.for_task(task) if task else stored.architecture
        family, head = family_of(arch), head_of(arch)
        expects_pooler = self.kind != "random" and family.pretrains_pooler and head.uses_pooler
        has_pooler = family.pooler_shapes(arch).keys() <= stored.tensors.keys()
        if expects_pooler and (task or self.head_outputs) and not (has_pooler or to_probe):
            log.warning("%s has no pooler, so a new one is drawn at random.", origin)
        kept: dict[int, int] = {}
        if task and to_probe:
            kept = self.known_outputs(task)
        elif task:
            self._announce_head(task, self._columns(task))
            kept = dict(enumerate(self._columns(task) or ()))

        misfits = (
            head.weight_shapes(arch, 0) if head.is_pretrained and not stored.carries(head) else {}
        )

        def weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
            is_head = task is not None and name in output_layer.WEIGHTS
            if name in stored.tensors and not (is_head or name in misfits):
                return read_tensor(stored.tensors[name], shape, origin)
            drawn = draw(name, shape, arch.initializer_range, seed)
            if is_head and kept:
                old = read_tensor(stored.tensors[name], own[name], origin)
                drawn[..., list(kept)] = old[..., list(kept.values())]
            return drawn

        shapes = weight_shapes(arch, task.num_outputs) if task else own
        return {name: weight(name, shape) for name, shape in shapes.items()}

    def _columns(self, task: Task) -> list[int] | None:
        if (head := self._head_for(task)).is_pretrained:
            return [] if self._stored.carries(head) else None
        is_alike = self._stored.architecture.head == task.head
        return head_columns(self.head_outputs, self.task, task) if is_alike else None

    def _head_for(self, task: Task) -> Head:
        return head_of(self.architecture.for_task(task))

    def _announce_head(self, task: Task, columns: list[int] | None) -> None:
        if columns is None and (not self.head_outputs or self._head_for(task).is_pretrained):
            log.info("The head is new, drawn at random for %s.", _outputs(task))
        elif columns is None:
            old = _outputs(self.task) if self.task else f"{self.head_outputs} outputs"
            log.warning(
                "The checkpoint's head (%s) does not fit %s, so it is replaced by a new one.",
                old,
                _outputs(task),
            )
        elif columns != sorted(columns):
            log.info("The checkpoint's head is kept, reordered to match the labels by name.")
        elif is_unnamed(self.task) != is_unnamed(task) and task.labels:
            log.info("The checkpoint's head is kept, and read in order as %s.", _outputs(task))
        else:
            log.info("The checkpoint's head is kept.")


def open_source(settings: ModelSettings) -> Source:
    config_file = settings.bert_config_file
    if settings.initial_checkpoint:
        stored = _open_checkpoint(settings.initial_checkpoint, config_file)
        if config_file and stored.config_origin != config_file:
            stored = _with_config(stored, config_file)
    elif config_file:
        arch = parse_architecture(read_json(config_file), config_file)
        stored = StoredModel("random", config_file, arch, config_file, {}, str)
        log.warning("There is no --initial_checkpoint, so the model starts from random weights.")
    else:
        raise InputError(
            "Give the model to start from, such as "
            "--initial_checkpoint=google-bert/bert-base-uncased."
        )

    if settings.legacy:
        stored = _as_first_read(stored)
    tokens, lower_case = stored.tokens, stored.lower_case
    if settings.vocab_file and tokens and tokens.rules:
        raise InputError(
            f"--vocab_file is for WordPiece, and {stored.origin} has another tokenizer of its own. "
            "Leave the flag out."
        )
    if settings.vocab_file:
        tokens = read_tokens(settings.vocab_file)
        if stored.tokens and stored.tokens.tokens == tokens.tokens:
            # With its own rules, and any tokens that were added.
            tokens = dataclasses.replace(stored.tokens, unsupported=None)
        elif stored.tokens:
            lower_case = None
            log.warning("%s differs from the model's own vocabulary.", settings.vocab_file)
    elif tokens is None and config_file:
        beside = paths.join(paths.parent(config_file), "vocab.txt")
        tokens = read_tokens(beside) if paths.exists(beside) else None
    # The tensors first: a config that does not fit explains a vocabulary that does not.
    source = Source(stored, None)
    if tokens:
        size = stored.architecture.vocab_size
        source.vocabulary = settle_vocabulary(tokens, size, lower_case, settings.do_lower_case)
    return source


def _as_first_read(stored: StoredModel) -> StoredModel:
    """Return the model as kjbert 0.1 read it, for a job that began then and must go on alike.

    WordPiece followed Google's rules, and another program's head had no length or activation.
    """
    tokens = stored.tokens and dataclasses.replace(stored.tokens, own_rules={}, unsupported=None)
    task = stored.task if stored.described or stored.kind == "huggingface" else None
    if task and not task.per_token and not stored.described:
        length = min(task.usual_length, stored.architecture.max_position_embeddings)
        task = type(task)(labels=task.labels, max_seq_length=length)
    return dataclasses.replace(stored, tokens=tokens, task=task)


def _open_checkpoint(given: str, config_file: str | None) -> StoredModel:
    if given.startswith(("hf://", "kaggle://")):
        return _open_named(given, config_file)
    path = os.path.expanduser(given)
    if prefix := tf_checkpoint.as_prefix(path):
        return tf_checkpoint.read_checkpoint(prefix, config_file)
    if paths.is_dir(path):
        return _open_directory(path, config_file)
    if paths.exists(path):
        if path.endswith((".bin", ".pt", ".pth", ".pkl")):
            raise InputError(f"--initial_checkpoint: {huggingface.NO_PICKLES}")
        raise InputError(
            f"--initial_checkpoint: {given} is a file. Give the model's folder, "
            "or a TensorFlow checkpoint's prefix."
        )
    return _open_named(given, config_file)


def _open_named(name: str, config_file: str | None) -> StoredModel:
    folder = fetch(name)
    stored = _open_folder(folder, name, config_file)
    return dataclasses.replace(stored, pinned=pinned_name(name, folder))


def _open_directory(path: str, config_file: str | None) -> StoredModel:
    # Each test names one file, so that a job directory in a bucket is not downloaded whole.
    def has(*parts: str) -> bool:
        return paths.exists(paths.join(path, *parts))

    if not any(map(has, (huggingface.WEIGHTS_FILE, huggingface.INDEX_FILE, "model.weights.h5"))):
        if has("model", "config.json"):
            return _open_directory(paths.join(path, "model"), config_file)
        if prefix := tf_checkpoint.find_in_folder(path):
            return tf_checkpoint.read_checkpoint(prefix, config_file)
        if has("run.flags"):
            raise InputError(f"The job in {path} has not written its model/ yet. Finish it first.")
        if not has("config.json"):
            huggingface.refuse_other_weights(path, has)
            raise InputError(
                f"--initial_checkpoint: {path} holds no model: no config.json (Hugging Face or "
                "KerasNLP) and no .index file (TensorFlow). Give the folder that has one."
            )
    return _open_folder(paths.local(path), path, config_file)


def _open_folder(folder: Path, origin: str, config_file: str | None) -> StoredModel:
    config = folder / "config.json"
    is_keras = config.is_file() and "class_name" in read_json(config)
    if is_keras or (folder / "model.weights.h5").is_file():
        return read_preset(folder, origin)
    return huggingface.read_huggingface(folder, origin, config_file)


def _with_config(stored: StoredModel, config_file: str) -> StoredModel:
    """Let --bert_config_file set the dropout rates of a model that has its own config."""
    arch = parse_architecture(read_json(config_file), config_file)
    arch = dataclasses.replace(
        arch, pooling=stored.architecture.pooling, head=stored.architecture.head
    )
    stored_with = dataclasses.replace(stored, architecture=arch, config_origin=config_file)
    if arch.family == stored.architecture.family:
        check_tensors(stored_with)
    # The shapes of safetensors do not show the family or the number of heads.
    for field in ("family", "num_attention_heads", "num_hidden_layers"):
        given, own = getattr(arch, field), getattr(stored.architecture, field)
        if given != own:
            raise InputError(
                f"{config_file} has {field} {given}, but {stored.origin} has {own}. "
                "Leave --bert_config_file out: this model has a config of its own."
            )
    return stored_with


def _outputs(task: Task) -> str:
    if not task.labels:
        return f"the task {task.problem_type}"
    owner = f"{task.name}'s" if task.name else "the"
    return f"{owner} labels {listing(task.labels, quote=False, most=5)}"
