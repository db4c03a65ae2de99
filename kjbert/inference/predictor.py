"""Loads a trained model and runs it on tokenized examples."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kjbert.config.settings import CoreSettings, ModelSettings, TrainingSettings
from kjbert.data.checks.model import check_length
from kjbert.data.examples import Examples
from kjbert.data.passages import encode_rows
from kjbert.data.tokenizers.tokenizer import Encoded, Tokenizer
from kjbert.errors import InputError
from kjbert.inference.runners.gathering import Parts, Runner, gather, over_windows
from kjbert.inference.runners.native import NativeModel
from kjbert.kernels.build import library_path
from kjbert.kernels.choice import choose_instruction_set
from kjbert.model.forward import WITH_FAMILIARITY
from kjbert.model.spec import TrainedModel, Vocabulary
from kjbert.runtime.planning.plan import CorePlan
from kjbert.runtime.start import start_runtime
from kjbert.tasks import Task
from kjbert.weights.source import Source, open_source

if TYPE_CHECKING:
    from kjbert.inference.runners.xla import CompiledModel

log = logging.getLogger(__name__)

_DEFAULTS = TrainingSettings()
PRECISIONS = ("float32", "int16", "int8")
_SLICE_TOKENS = 1536  # for each thread: enough to keep it busy, yet seconds at most for BERT-base

# Runs a step of some work when its turn has come, and returns the step's result. It passes the step
# one argument: whether to use only half of the threads.
Scheduler = Callable[[Callable[[bool], Any]], Any]


class Predictor:
    """Runs a trained model, on the native kernels if they are built. Threads may share one.

    The first call packs the weights, or compiles the model with XLA. Only `kernels` and `pack` are
    read from `settings`. `precision` applies to the encoder's dense layers.
    """

    def __init__(
        self,
        model: TrainedModel,
        cores: CorePlan,
        batch_size: int = 32,
        settings: TrainingSettings = _DEFAULTS,
        precision: str = "float32",
    ) -> None:
        self.task, self.architecture, self.cores = model.task, model.architecture, cores
        self.model = model  # Its weights are dropped at the first call, to free their memory.
        self._batch_size = batch_size
        # What `runner` takes to compute the rows of `outputs`.
        self.output_name = WITH_FAMILIARITY if model.familiarity else None
        self._instruction_set = choose_instruction_set(settings.kernels, settings.pack)
        self._pack, self.precision = settings.pack, precision
        if precision not in PRECISIONS:
            raise InputError(
                f"Prediction has no precision {precision!r}. Choose from {', '.join(PRECISIONS)}."
            )
        if precision != "float32" and self._instruction_set is None:
            raise InputError(
                f"Predicting in {precision} needs the native kernels, which are not built for this "
                "machine. Install kjbert again, or leave the precision at float32."
            )
        self._opening = threading.Lock()
        self._engine: NativeModel | CompiledModel | None = None
        self._runners: dict[tuple[str | None, bool], Runner] = {}

    @classmethod
    def load(
        cls,
        path: str,
        cores: CoreSettings | None = None,
        precision: str = "float32",
        max_seq_length: int | None = None,
        source: Source | None = None,
    ) -> "Predictor":
        """Open a job directory, its `model/`, or any checkpoint with a trained head.

        Texts are cut at `max_seq_length` tokens, or by default at the model's own length. Give
        its `source` if the model is open already.
        """
        source = source or open_model(ModelSettings(initial_checkpoint=path))
        task = source.head_task
        if source.is_sentence_encoder:
            raise InputError(
                f"{path} is a sentence encoder, which has no trained head and no classes of its "
                "own. Fine-tune it with `kjbert train`, or give `kjbert predict` the classes, as "
                "in --labels=billing,shipping."
            )
        if task is None or not source.head_trained:
            raise InputError(
                f"{path} has no trained head, so its predictions would be random. "
                "Fine-tune it with `kjbert train`, and give that job's directory."
            )
        task.check_predicts()
        task = replace(task, max_seq_length=max_seq_length or task.max_seq_length)
        return cls.of(source, task, cores, precision)

    @classmethod
    def of(
        cls, source: Source, task: Task, cores: CoreSettings | None, precision: str
    ) -> "Predictor":
        """Start the runtime, and load the weights of `source` with its stored head, if any."""
        check_length(task.max_seq_length, source.architecture)
        plan = start_runtime(cores or CoreSettings(), source.architecture, None)
        warn_of_unused_devices(cores or CoreSettings())
        return cls(stored_model(source, task), plan, precision=precision)

    @property
    def vocabulary(self) -> Vocabulary:
        """The model's vocabulary. A model without one raises an InputError."""
        if self.model.vocabulary is None:
            raise InputError(
                "The model has no vocabulary, so it cannot read text. Export it again with "
                "`kjbert train --mode=export_only --vocab_file=...`."
            )
        return self.model.vocabulary

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that cuts texts as the model's task says."""
        return Tokenizer(self.vocabulary, self.task.max_seq_length, self.task.truncation)

    def encode(self, texts: Sequence[tuple[str, ...]], passages: Any = None) -> Encoded:
        """Tokenize rows of one or two texts. A per-token task may be given their `passages`."""
        return encode_rows(self.task, self.tokenizer, texts, passages)

    def logits(self, examples: Examples, halved: bool = False) -> np.ndarray:
        """Return a row of logits for each example. With `halved`, use half of the threads."""
        if not len(examples):
            return np.zeros((0, self.task.num_outputs), np.float32)
        return gather(self.task, self.runner(None, halved), examples)

    def outputs(self, examples: Examples, halved: bool = False) -> np.ndarray:
        """Return `logits`, and in one more column each unfamiliarity, if the model has that."""
        if not self.output_name:
            return self.logits(examples, halved)
        return self._with_unfamiliarity(self.runner(self.output_name, halved), examples)

    def logits_in_slices(self, examples: Examples, schedule: Scheduler) -> np.ndarray:
        """Return the same as `outputs`, computed a bounded number of tokens at a time.

        Even one long example is divided, between its windows. Each slice runs through `schedule`,
        which may let other work go first, or raise an exception to drop the rest.
        """

        def run_slice(windows: Examples, indices: np.ndarray, halved: bool) -> list[Any]:
            return list(self.runner(self.output_name, halved)(windows, indices))

        def run(windows: Examples, indices: np.ndarray) -> Parts:
            numbers = windows.lengths[indices].cumsum() // (_SLICE_TOKENS * self.cores.threads)
            for part in np.split(indices, np.flatnonzero(np.diff(numbers)) + 1):
                yield from schedule(partial(run_slice, windows, part))

        if self.output_name:
            return self._with_unfamiliarity(over_windows(run, self.task.window), examples)
        return gather(self.task, over_windows(run, self.task.window), examples)

    def _with_unfamiliarity(self, run: Runner, examples: Examples) -> np.ndarray:
        familiarity, width = self.model.familiarity, self.task.num_outputs
        assert familiarity is not None
        result = np.zeros((len(examples), width + 1), np.float32)
        for indices, rows in run(examples, np.arange(len(examples))):
            logits, *parts = np.hsplit(rows, [width, width + self.architecture.hidden_size])
            result[indices, :width] = logits
            result[indices, width] = familiarity.unfamiliarity(familiarity.similarities(*parts))
        return result

    def outcomes(self, examples: Examples) -> np.ndarray:
        """Return the outcomes of labelled examples, which `Task.score` takes."""
        return gather(self.task, self.runner(None), examples, as_outcomes=True)

    def embeddings(self, examples: Examples, pooling: str) -> np.ndarray:
        """Return the last layer's pooled vectors, as [examples, hidden size]."""
        result = np.zeros((len(examples), self.architecture.hidden_size), np.float32)
        for indices, vectors in self.runner(pooling)(examples, np.arange(len(examples))):
            result[indices] = vectors
        return result

    def replace_runner(self, pooling: str | None, runner: Runner) -> None:
        """Use `runner` from now on, in place of the model's own for `pooling`."""
        self._runners[pooling, False] = runner

    def runner(self, pooling: str | None, halved: bool = False) -> Runner:
        """Return what computes the vectors of a `pooling`, or without one the logits."""
        with self._opening:
            if self._engine is None:
                self._engine = self._open()
                self.model = replace(self.model, weights={})  # so that packing can free them
            if (pooling, halved) not in self._runners:
                self._runners[pooling, halved] = self._engine.runner(pooling, halved)
            return self._runners[pooling, halved]

    def _open(self) -> "NativeModel | CompiledModel":
        model = self.model
        if model.familiarity:
            model = replace(model, weights=model.weights | model.familiarity.weights)
        if self._instruction_set:
            library = library_path(self._instruction_set)
            return NativeModel(model, library, self.precision, self.cores.threads)
        from kjbert.inference.runners.xla import CompiledModel

        return CompiledModel(model, self._pack, self.cores.devices, self._batch_size)


def stored_model(source: Source, task: Task) -> TrainedModel:
    """Load the weights of `source` with its stored head, or for a `task` that embeds."""
    weights = source.load(None if task.has_head else task, 0)
    familiarity = source.familiarity if task.has_head else None
    return TrainedModel(source.architecture, weights, task, source.vocabulary, familiarity)


def warn_of_unused_devices(cores: CoreSettings) -> None:
    """Say so if a number of devices was asked for, and the native kernels will predict."""
    if cores.num_devices and choose_instruction_set("auto"):
        log.warning("The number of devices has no effect: prediction goes by the cores alone.")


def open_model(settings: ModelSettings) -> Source:
    """Open the model that a command's --model names."""
    path = settings.initial_checkpoint or ""
    # A mistyped folder is not worth a question to Hugging Face, whose names are OWNER/MODEL.
    owner, _, name = path.partition("/")
    is_local = "://" not in path and (not owner or not name or os.path.isdir(owner))
    if is_local and not any(map(os.path.exists, (path, f"{path}.index"))):
        raise InputError(f"{path} does not exist. Give a job directory, or the model folder in it.")
    return open_source(settings)
