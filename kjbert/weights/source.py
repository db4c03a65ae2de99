"""Opens the model that a job starts from, whatever its format. Imports neither JAX nor Keras."""

import logging
import os
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from kjbert.config.settings import ModelSettings
from kjbert.errors import FlagName, InputError
from kjbert.model.families import family_of, parse_architecture
from kjbert.model.heads import head_of
from kjbert.model.heads.head import Head
from kjbert.model.spec import Architecture, Vocabulary, Weights
from kjbert.model.weights import parameter_count, weight_shapes
from kjbert.storage import paths
from kjbert.tasks import TASKS, Task, numbered
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.sentence_encoder import SentenceEncoder
from kjbert.weights import huggingface
from kjbert.weights.head import draw, head_columns, is_unnamed, known_columns
from kjbert.weights.hubs import fetch, fetch_files, pinned_name
from kjbert.weights.preset import read_preset
from kjbert.weights.sentence_encoder import Modules, fetch_modules, read_modules
from kjbert.weights.stored import StoredModel, check_tensors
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

    def __init__(self, stored: StoredModel) -> None:
        self._stored = stored
        self.kind, self.pinned = stored.kind, stored.pinned
        self.architecture = replace(stored.architecture, head=Architecture.head, encoder=None)
        self.vocabulary: Vocabulary | None = None
        self.task = stored.task  # if the model's files state one
        self.familiarity = stored.familiarity
        self.head_outputs = None if stored.kind == "random" else check_tensors(stored)
        if self.task and self.task.num_outputs != self.head_outputs:
            kernel = stored.key_of(head_of(stored.architecture).label_weights[0])
            raise InputError(
                f"{stored.origin} names {self.task.num_outputs} outputs, but its tensor {kernel} "
                f"has {self.head_outputs}. Copy the model again."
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
        """The model's name, format and size, for the log."""
        arch, name = self.architecture, self.pinned or self._stored.origin
        return (
            f"{name} ({_KINDS[self.kind]}; {arch.num_hidden_layers} layers, "
            f"{arch.hidden_size} wide, {parameter_count(arch) / 1e6:.1f}M weights)"
        )

    @property
    def head_trained(self) -> bool:
        """Whether the model has a head, other than one that was exported without training."""
        return self.head_outputs is not None and (self.task is None or self.task.trained)

    @property
    def head_task(self) -> Task | None:
        """The task stored with the head, or else what its size implies. None without a head."""
        if self.task or self.head_outputs is None:
            return self.task
        return numbered(self.head_outputs, max_seq_length=self.architecture.max_position_embeddings)

    @cached_property
    def _modules(self) -> Modules | None:
        """The files of a published sentence encoder. Only a command that embeds needs them."""
        stored, pinned = self._stored, self.pinned
        if stored.folder is None or self.head_trained:
            return None
        if pinned:
            fetch_modules(stored.folder, partial(fetch_files, pinned, stored.folder))
        return read_modules(stored.folder, pinned or stored.origin, self.architecture)

    @property
    def is_sentence_encoder(self) -> bool:
        """Whether the model was trained to embed, by kjbert or by sentence-transformers."""
        return isinstance(self.task, Embedding) or bool(self._modules)

    @property
    def own_embedding(self) -> Embedding:
        """How the model embeds a text, even if kjbert cannot run that: see `embedding_task`.

        A classifier gives what its head reads. A model that states nothing gets mean pooling.
        """
        arch, task = self.architecture, self.head_task
        if isinstance(task, Embedding):
            return task
        embedding = Embedding(
            encoder=SentenceEncoder(arch.hidden_size), max_seq_length=arch.max_position_embeddings
        )
        if modules := self._modules:
            return Embedding(encoder=modules.encoder, max_seq_length=modules.max_seq_length)
        if not (task and self.head_trained):
            return embedding
        if task.per_token:
            return replace(embedding, max_seq_length=task.max_seq_length)
        kept = ("max_seq_length", "truncation", "name", "text_columns", "id_column")
        encoder = SentenceEncoder(arch.hidden_size, (arch.pooling,))
        return Embedding(encoder=encoder, **{name: getattr(task, name) for name in kept})

    def embedding_task(
        self, pooling: str | None = None, normalize: bool | None = None
    ) -> Embedding:
        """Return `own_embedding` with the user's options, or refuse one that kjbert cannot run."""
        own = self.own_embedding
        return replace(own, encoder=own.encoder.changed(pooling, normalize))

    def can_score(self, problem_type: str | None) -> bool:
        """Return whether the model has a trained head, or all that that problem needs."""
        if problem_type and not TASKS[problem_type].has_head:
            return True
        head = self._head_for(TASKS[problem_type]) if problem_type else None
        return self.head_trained or bool(head and self._stored.has_pretrained(head))

    def head_fits(self, task: Task) -> bool:
        """Return whether `load` keeps the stored head for this task, or must draw a new one."""
        return self._columns(task) is not None

    def known_outputs(self, task: Task) -> dict[int, int]:
        """Map the index of each class of `task` that the head was trained on to its column."""
        if not (self.head_trained and task.labels):
            return {}
        columns = self._columns(task)
        return dict(enumerate(columns)) if columns else known_columns(self.task, task)

    def load(
        self, task: Task | None, seed: int, to_probe: bool = False, pooling: str | None = None
    ) -> Weights:
        """Read all weights as float32, and draw those that the model lacks from `seed`.

        The head is that for `task` and `pooling`, or without them the stored one, if any. With
        `to_probe`, the head keeps its `known_outputs` even where it does not fit as a whole.
        """
        stored, origin = self._stored, self._stored.origin
        arch = replace(self.architecture, pooling=pooling or self.architecture.pooling)
        arch = arch.for_task(task) if task else stored.architecture
        family, head = family_of(arch), head_of(arch)
        expects_pooler = self.kind != "random" and family.pretrains_pooler and head.uses_pooler
        has_pooler = family.pooler_shapes(arch).keys() <= stored.tensors.keys()
        if expects_pooler and (task or self.head_outputs) and not (has_pooler or to_probe):
            log.warning("%s has no pooler, so a new one is drawn at random.", origin)
        kept: dict[int, int] = {}  # from an output of the new head to a column of the stored one
        if task and to_probe:
            kept = self.known_outputs(task)
        elif task and task.has_head:
            self._announce_head(task, self._columns(task))
            kept = dict(enumerate(self._columns(task) or ()))
        redrawn = set(head.label_weights if task else ())
        if head.is_pretrained and not stored.has_pretrained(head):
            redrawn.update(head.weight_shapes(arch, 0))

        tensors = stored.tensors
        if arch.encoder and arch.encoder.dense and self._modules:
            tensors = tensors | self._modules.tensors
        weights, outputs = {}, task.num_outputs if task else self.head_outputs
        for name, shape in weight_shapes(arch, outputs).items():
            if name in tensors and name not in redrawn:
                weights[name] = tensors[name].as_float32(origin).reshape(shape)
                continue
            weights[name] = draw(name, shape, arch.initializer_range, seed)
            if kept and name in head.label_weights:
                old = stored.tensors[name].as_float32(origin)
                weights[name][..., list(kept)] = old[..., list(kept.values())]
        return weights

    def _columns(self, task: Task) -> list[int] | None:
        """Return the stored head's column for each output of `task`. None if it does not fit."""
        if (head := self._head_for(task)).is_pretrained:
            return [] if self._stored.has_pretrained(head) else None
        is_same_head = head is head_of(self._stored.architecture)
        return head_columns(self.head_outputs, self.task, task) if is_same_head else None

    def _head_for(self, task: Task | type[Task]) -> Head:
        return head_of(self.architecture.for_task(task))

    def _announce_head(self, task: Task, columns: list[int] | None) -> None:
        has_head = self.head_outputs and not isinstance(self.task, Embedding)
        if columns is None and (not has_head or self._head_for(task).is_pretrained):
            log.info("The head is new, drawn at random for %s.", _describe(task))
        elif columns is None:
            old = _describe(self.task) if self.task else f"{self.head_outputs} outputs"
            message = "The checkpoint's head (%s) does not fit %s, so it is replaced by a new one."
            log.warning(message, old, _describe(task))
        elif columns != sorted(columns):
            log.info("The checkpoint's head is kept, reordered to match the labels by name.")
        elif is_unnamed(self.task) != is_unnamed(task) and task.labels:
            log.info("The checkpoint's head is kept, and read in order as %s.", _describe(task))
        else:
            log.info("The checkpoint's head is kept.")


def open_source(settings: ModelSettings) -> Source:
    """Find the model and the tokenizer that the flags name, and check them. Read no weights."""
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
        stored = _as_read_by_0_1(stored)
    tokenizer, lower_case = stored.tokenizer, stored.lower_case
    if settings.vocab_file and tokenizer and tokenizer.rules:
        raise InputError(
            f"--vocab_file is for WordPiece, and {stored.origin} has another tokenizer of its own. "
            "Leave the flag out."
        )
    if settings.vocab_file:
        tokenizer = read_tokens(settings.vocab_file)
        if stored.tokenizer and stored.tokenizer.tokens == tokenizer.tokens:
            tokenizer = replace(stored.tokenizer, unsupported=None)  # keeps its other rules
        elif stored.tokenizer:
            lower_case = None
            log.warning("%s differs from the model's own vocabulary.", settings.vocab_file)
    elif tokenizer is None and config_file:
        beside = paths.join(paths.parent(config_file), "vocab.txt")
        tokenizer = read_tokens(beside) if paths.exists(beside) else None
    # The tensors are checked first: a config that does not fit explains a vocabulary that does not.
    source = Source(stored)
    if tokenizer:
        size = stored.architecture.vocab_size
        source.vocabulary = settle_vocabulary(tokenizer, size, lower_case, settings.do_lower_case)
    return source


def _as_read_by_0_1(stored: StoredModel) -> StoredModel:
    """Return the model as kjbert 0.1 read it, so that a job that began then resumes unchanged.

    WordPiece followed Google's rules, and another program's head had no length or activation.
    """
    tokenizer = stored.tokenizer and replace(stored.tokenizer, wordpiece_rules={}, unsupported=None)
    task = stored.task if stored.described or stored.kind == "huggingface" else None
    if task and not task.per_token and not stored.described:
        length = min(task.usual_length, stored.architecture.max_position_embeddings)
        task = type(task)(labels=task.labels, max_seq_length=length)
    return replace(stored, tokenizer=tokenizer, task=task)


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
            raise InputError(FlagName("initial_checkpoint"), f": {huggingface.NO_PICKLES}")
        raise InputError(
            FlagName("initial_checkpoint"),
            f": {given} is a file. Give the model's folder, or a TensorFlow checkpoint's prefix.",
        )
    return _open_named(given, config_file)


def _open_named(name: str, config_file: str | None) -> StoredModel:
    folder = fetch(name)
    stored = _open_folder(folder, name, config_file)
    return replace(stored, pinned=pinned_name(name, folder))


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
                FlagName("initial_checkpoint"),
                f": {path} holds no model: no config.json (Hugging Face or "
                "KerasNLP) and no .index file (TensorFlow). Give the folder that has one.",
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
    own = stored.architecture
    arch = replace(arch, pooling=own.pooling, head=own.head, encoder=own.encoder)
    configured = replace(stored, architecture=arch, config_origin=config_file)
    if arch.family == stored.architecture.family:
        check_tensors(configured)
    # The shapes of safetensors do not show the family or the number of heads.
    for field in ("family", "num_attention_heads", "num_hidden_layers"):
        given, actual = getattr(arch, field), getattr(stored.architecture, field)
        if given != actual:
            raise InputError(
                f"{config_file} has {field} {given}, but {stored.origin} has {actual}. "
                "Leave --bert_config_file out: this model has a config of its own."
            )
    return configured


def _describe(task: Task) -> str:
    if not task.labels:
        return f"the task {task.problem_type}"
    owner = f"{task.name}'s" if task.name else "the"
    return f"{owner} labels {listing(task.labels, quote=False, most=5)}"
