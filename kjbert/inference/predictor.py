"""A trained model, ready to score."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kjbert.config.settings import CoreSettings, ModelSettings, TrainingSettings
from kjbert.data.examples import Examples
from kjbert.data.passages import encode_rows
from kjbert.data.tokenizer import MOST_WINDOWED_TOKENS, Encoded, Tokenizer
from kjbert.errors import InputError
from kjbert.kernels.choice import choose_form, make_ops
from kjbert.runtime.plan import CorePlan
from kjbert.runtime.start import start_runtime
from kjbert.spec import TrainedModel
from kjbert.tasks import Task
from kjbert.weights.head import stored_task
from kjbert.weights.source import Source, open_source

if TYPE_CHECKING:
    from kjbert.inference.scorer import Scorer

PRECISIONS = ("float32", "int16", "int8")
_DEFAULTS = TrainingSettings()


class Predictor:
    """Loads JAX and compiles on the first call, for all later ones. Threads may share one.

    Of `settings`, only `kernels` and `pack` count. `precision` is that of the large matmuls.
    """

    def __init__(
        self,
        model: TrainedModel,
        cores: CorePlan,
        batch_size: int = 32,
        settings: TrainingSettings = _DEFAULTS,
        precision: str = "float32",
    ) -> None:
        self.task: Task = model.task
        self.cores = cores
        self._model, self._batch_size = model, batch_size
        self._form, self._pack = choose_form(settings.kernels, settings.pack), settings.pack
        self.precision = precision
        if precision not in PRECISIONS:
            raise InputError(f"There is no precision {precision!r}. Choose from {PRECISIONS}.")
        if precision == "int8" or (precision != "float32" and self._form is None):
            raise InputError(f"These kernels cannot predict in {precision}. Choose float32.")
        self._opening = threading.Lock()
        self._opened: tuple[Scorer, dict[str, Any]] | None = None
        self._tokenizer: Tokenizer | None = None

    @classmethod
    def load(
        cls, path: str, cores: CoreSettings | None = None, precision: str = "float32"
    ) -> "Predictor":
        """Open a job directory, its `model/`, or any checkpoint with a trained head."""
        source = _open_model(path)
        task = stored_task(source.task, source.head_outputs, source.architecture)
        if task is None or not source.head_trained:
            raise InputError(
                f"{path} has no trained head, so its predictions would be random. "
                "Fine-tune it with `kjbert train`, and give that job's directory."
            )
        task.check_predicts()
        plan = start_runtime(cores or CoreSettings(), source.architecture, None)
        model = TrainedModel(source.architecture, source.load(None, 0), task, source.vocabulary)
        return cls(model, plan, precision=precision)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            if self._model.vocabulary is None:
                raise InputError(
                    "The model has no vocabulary, so it cannot read text. Export it again with "
                    "`kjbert train --mode=export_only --vocab_file=...`."
                )
            self._tokenizer = Tokenizer(
                self._model.vocabulary, self.task.max_seq_length, self.task.truncation
            )
        return self._tokenizer

    def encode(self, texts: Sequence[tuple[str, ...]], passages: Any = None) -> Encoded:
        """See `encode_rows`."""
        return encode_rows(self.task, self.tokenizer, texts, passages)

    def predict(self, examples: Examples) -> list[dict[str, Any]]:
        """For each example, what a line of JSON Lines holds."""
        return self.task.predictions(self.logits(examples), examples.labels)

    def logits(self, examples: Examples) -> np.ndarray:
        """A row for each example: see `Task`."""
        if not len(examples):
            return np.zeros((0, self.task.num_outputs), np.float32)
        scorer, weights = self._open()
        return scorer.results(weights, examples)

    def outcomes(self, examples: Examples) -> np.ndarray:
        """Of labelled examples: see `Task`."""
        scorer, weights = self._open()
        return scorer.results(weights, examples, judged=True)

    def _open(self) -> tuple["Scorer", dict[str, Any]]:
        from kjbert.inference.scorer import Scorer
        from kjbert.model.encoder import PackedEncoder
        from kjbert.model.stock import StockEncoder
        from kjbert.model.windows import encoder_for
        from kjbert.runtime.mesh import local_mesh

        with self._opening:
            if self._opened is None:
                model, task = self._model, self.task
                longest = MOST_WINDOWED_TOKENS if task.window else task.max_seq_length
                make: Callable[[int], object]
                if self._pack:
                    ops = make_ops(self._form, self.precision, self.cores.threads_a_device)
                    make = partial(PackedEncoder, model.architecture, ops)
                else:
                    from kjbert.model.classifier import Classifier

                    stock = Classifier.without_values(model.architecture, self.task.num_outputs)
                    make = partial(StockEncoder, stock)
                encoder = encoder_for(task, longest, make)
                scorer = Scorer(
                    task, encoder, local_mesh(self.cores.devices), longest, self._batch_size
                )
                self._opened = scorer, scorer.placed(model.weights)
                self._model = TrainedModel(model.architecture, {}, model.task, model.vocabulary)
            return self._opened


def _open_model(path: str) -> Source:
    # A mistyped folder is not worth a question to Hugging Face, whose names are OWNER/MODEL.
    owner, _, name = path.partition("/")
    is_local = "://" not in path and (not owner or not name or os.path.isdir(owner))
    if is_local and not any(map(os.path.exists, (path, f"{path}.index"))):
        raise InputError(f"{path} does not exist. Give a job directory, or the model folder in it.")
    try:
        return open_source(ModelSettings(initial_checkpoint=path))
    except InputError as error:  # the caller gave no flag of that name
        raise InputError(str(error).removeprefix("--initial_checkpoint: ")) from None
