"""Runs a job's steps through Keras's `fit()`, for --use_keras_compile_fit."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from kjbert.runtime.keras_import import import_keras
from kjbert.training.hooks.history import StepRecord
from kjbert.training.steps.common import StepState
from kjbert.training.trainer import Trainer

keras = import_keras()


class _Hooks(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Calls the trainer's hooks after each step, as the custom loop does."""

    async_safe = False  # or Keras might call it from another thread, too late to stop

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Keras has made floats of all logs.
        types = StepRecord.__annotations__
        self._trainer.after_step(StepRecord(*(cast(logs[key]) for key, cast in types.items())))
        if self._trainer.finished:
            self.model.stop_training = True


def fit_loop(trainer: Trainer) -> None:
    """Train with `fit()`, which gets the trainer's packed batches and its compiled step."""
    state, structure = trainer.state, None

    def inputs() -> Iterator[Any]:
        nonlocal structure
        for batch in trainer.batches:
            arrays, structure = jax.tree.flatten(batch)
            yield (tuple(arrays),)

    def train_function(keras_state: Any, iterator: Iterator[Any]) -> tuple[dict[str, Any], Any]:
        weights, others, slots, metrics = keras_state
        pairs = zip(state.variables, (weights, slots), strict=True)
        state.values = StepState(*(dict(zip(*pair, strict=True)) for pair in pairs))
        record = trainer.train(jax.tree.unflatten(structure, map(np.asarray, next(iterator)[0])))
        pairs = zip(state.variables, state.values, strict=True)
        weights, slots = ([values[name] for name in names] for names, values in pairs)
        return record._asdict(), (weights, others, slots, metrics)

    model = trainer.learner.keras_model()
    model.train_function = train_function
    steps = trainer.schedule.total - state.step
    model.fit(
        inputs(), steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=[_Hooks(trainer)]
    )
