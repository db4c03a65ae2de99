"""A job's loop as Keras's `fit()` of its model."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from kjbert.runtime.keras_import import import_keras
from kjbert.training.hooks.history import StepRecord
from kjbert.training.steps.common import State
from kjbert.training.trainer import Trainer

keras = import_keras()


class _Hooks(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Validation, checkpoints and the history, as in the custom loop."""

    async_safe = False  # or Keras might call it from another thread, too late to stop

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Keras has made floats of all logs.
        kinds = StepRecord.__annotations__
        self._trainer.after_step(StepRecord(*(kind(logs[key]) for key, kind in kinds.items())))
        if self._trainer.finished:
            self.model.stop_training = True


def fit_loop(trainer: Trainer) -> None:
    """The job's batches are packed already, and its step is compiled: `fit()` gets both."""
    state, structure = trainer.state, None

    def inputs() -> Iterator[Any]:
        nonlocal structure
        for drawn in trainer.batches:
            arrays, structure = jax.tree.flatten(drawn)
            yield (tuple(arrays),)

    def train_function(keras_state: Any, iterator: Iterator[Any]) -> tuple[dict[str, Any], Any]:
        weights, others, slots, metrics = keras_state
        pairs = zip(state.variables, (weights, slots), strict=True)
        state.values = State(*(dict(zip(*pair, strict=True)) for pair in pairs))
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
