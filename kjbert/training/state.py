"""A job's Keras model and optimizer, and their variables' values on the mesh."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kjbert.config.settings import TrainingSettings
from kjbert.data.examples import Examples
from kjbert.kernels.program import aligned_floats
from kjbert.model.families import family_of
from kjbert.model.heads import head_of, output_layer
from kjbert.model.names import WORD_EMBEDDINGS, keras_shape
from kjbert.model.spec import Architecture, Weights
from kjbert.model.weights import unused_weights, weight_shapes
from kjbert.runtime.mesh import REPLICATED, aligned, place, share
from kjbert.training.steps.common import Arrays, State, slot_spec
from kjbert.training.steps.optimizers import MOMENTS, keras_optimizer, scalar_slots, slots_by_name
from kjbert.training.vocabulary import OffloadedArray

_IDLE_FACTOR = "idle_word_factor"


class TrainState:
    """The backbone's vocabulary is the training set's words, unless it is frozen, not packed, or
    the head's too.

    The other words have no gradient and so no moments: all that happens to them is weight decay,
    which is kept as one factor and applied to a snapshot. Only the rows that the `scored` examples
    use are needed before the end. Frozen weights are in no checkpoint.

    As in Keras's `fit()`, steps pass `values` on, and the variables get them when they are read.
    If they are `shared`, each value is one array for all devices, which steps change in place.

    The head is trained for labels in `scale`, a centre and a unit. Snapshots and initial weights
    are for the labels as they were given.
    """

    def __init__(
        self,
        architecture: Architecture,
        num_outputs: int,
        settings: TrainingSettings,
        examples: Examples,
        mesh: Mesh,
        shared: bool,
        scale: tuple[float, float] = (0.0, 1.0),
        scored: Iterable[Examples] = (),
    ) -> None:
        self.step, self.idle_word_factor = 0, 1.0
        self.model: Any = None
        self._centre, self._unit = np.array(scale, np.float32)
        self._is_scaled = scale != (0, 1)
        self.example_losses = np.zeros((len(examples), 2), np.float32)  # sums, and their counts
        # All examples and those that sampling kept; all rows, and those kept for either gradient.
        self.kept_counts = np.zeros(5, np.int64)
        self._shared: dict[str, np.ndarray] | None = {} if shared else None  # by checkpoint's name
        self._settings, self._mesh, self._num_outputs = settings, mesh, num_outputs
        self._frozen_blocks = frozen = settings.frozen_blocks(architecture)
        self._plain_shapes = weight_shapes(architecture, num_outputs)

        self._whole = whole = (
            bool(frozen) or not settings.pack or head_of(architecture).ties_word_embeddings
        )
        present = np.full(architecture.vocab_size, whole)
        present[examples.token_ids] = True
        self.trained_words = np.flatnonzero(present)
        self.word_rows = _rows_of(present)
        for split in scored:
            present[split.token_ids] = True
        self._scored_words = slice(None) if whole else np.flatnonzero(present)
        self.scored_rows = _rows_of(present)
        self.architecture = dataclasses.replace(architecture, vocab_size=len(self.trained_words))
        self.shapes = weight_shapes(self.architecture, num_outputs)

        # Only shapes until they are loaded, so that the step compiles meanwhile.
        heads = architecture.num_attention_heads
        shapes = {
            name: jax.ShapeDtypeStruct(keras_shape(name, shape, heads), np.float32)
            for name, shape in self.shapes.items()
        }
        idle = {*family_of(architecture).frozen_weights(architecture, frozen)}
        idle.update(unused_weights(architecture))
        self.frozen: Arrays = {name: shape for name, shape in shapes.items() if name in idle}
        weights = {name: shape for name, shape in shapes.items() if name not in self.frozen}
        slots: Arrays = {f"{part}/{n}": shape for n, shape in weights.items() for part in MOMENTS}
        slots |= scalar_slots(0)
        if settings.optimizer != "nadam":
            del slots["momentum_product"]
        self.values = State(weights, slots)

    def build(self) -> None:
        """Load Keras, and make `model` with its optimizer, once. Their variables have no values."""
        if self.model is not None:
            return
        from kjbert.keras_bridge.classifier import uninitialized
        from kjbert.training.keras_fit.model import Trainable

        self.model = model = Trainable.without_values(self.architecture, self._num_outputs)
        model.set_dropout(self._frozen_blocks)
        self._named = model.variables_by_name()
        for name in self.frozen:
            self._named[name].trainable = False
        optimizer, names = (
            keras_optimizer(self._settings),
            model.names_of(model.trainable_variables),
        )
        if self._settings.optimizer == "nadam":  # it makes one variable from a value
            optimizer.build(model.trainable_variables)
        else:
            uninitialized(lambda: optimizer.build(model.trainable_variables))
        self.variables = State({n: self._named[n] for n in names}, slots_by_name(optimizer, names))
        model.compile(optimizer=optimizer, loss=None, jit_compile=False)

    def load(self, initial: Weights, saved: Mapping[str, np.ndarray] | None = None) -> None:
        """Take the values from the arrays of a checkpoint, or else start from `initial`."""
        mesh, (weights, slots) = self._mesh, self.values
        self.frozen_weights = {name: aligned(initial[name]) for name in self.frozen}
        if not self._whole:
            self._initial_words = OffloadedArray(initial[WORD_EMBEDDINGS])
            self._initial_scored = initial[WORD_EMBEDDINGS][self._scored_words]
        self.frozen = {
            name: place(
                self.frozen_weights[name].reshape(shape.shape), mesh, REPLICATED, writable=False
            )
            for name, shape in self.frozen.items()
        }
        if saved is None:
            if self._is_scaled:
                initial = output_layer.unscaled(initial, self._unit, self._centre)
            saved = {f"weights/{name}": initial[name] for name in weights}
            if WORD_EMBEDDINGS in weights:
                saved[f"weights/{WORD_EMBEDDINGS}"] = initial[WORD_EMBEDDINGS][self.trained_words]
        self.example_losses[...] = saved.get("example_losses", 0)
        self.kept_counts[...] = saved.get("kept_counts", 0)
        scalars = scalar_slots(self.step)

        def placed(key: str, shape: tuple[int, ...], spec: Any) -> Any:
            if self._shared is None:
                array = scalars.get(key, saved.get(key, np.zeros(shape, np.float32)))
                return place(array.reshape(shape), mesh, spec, writable=True)
            if key in scalars:
                return scalars[key]
            array = self._shared[key] = aligned_floats(math.prod(shape), zeros=key not in saved)
            if key in saved:
                array[:] = saved[key].reshape(-1)
            return share(array.reshape(shape), mesh)

        self.values = State(
            {name: placed(f"weights/{name}", a.shape, REPLICATED) for name, a in weights.items()},
            {key: placed(key, a.shape, slot_spec(a.shape, mesh)) for key, a in slots.items()},
        )

    def host_weights(self) -> Weights:
        """All weights as the step has them. They are no copy, so the next step changes them."""
        return self.frozen_weights | {n: self._view(f"weights/{n}") for n in self.values.weights}

    def synchronize(self) -> None:
        """Give the Keras variables the present values."""
        for name, array in self.frozen.items():
            self._named[name].assign(array)
        for variables, values in zip(self.variables, self.values, strict=True):
            for name, variable in variables.items():
                variable.assign(values[name])

    def snapshot(self, copy: bool = True) -> Weights:
        """The model without its frozen weights and its idle words' rows.

        Unless it is a `copy`, it holds only until the next step.
        """
        weights = {n: aligned(self._view(f"weights/{n}"), copy) for n in self.values.weights}
        if self._is_scaled:
            weights = output_layer.scaled(weights, self._unit, self._centre)
        return weights | {_IDLE_FACTOR: np.array([self.idle_word_factor], np.float32)}

    def full_weights(self, weights: Weights, for_scoring: bool = False) -> Weights:
        """The model, from its `changes` or from all its weights, which older checkpoints hold.

        The word table is whole, or `for_scoring` has the rows that `scored_rows` points to.
        """
        if _IDLE_FACTOR not in weights:
            return (
                weights | {WORD_EMBEDDINGS: weights[WORD_EMBEDDINGS][self._scored_words]}
                if for_scoring
                else weights
            )
        weights = self.frozen_weights | weights
        if not self._whole:
            words = (self._initial_scored if for_scoring else self._initial_words).copy()
            words *= weights[_IDLE_FACTOR]
            rows = self.scored_rows[self.trained_words] if for_scoring else self.trained_words
            words[rows], weights[WORD_EMBEDDINGS] = weights[WORD_EMBEDDINGS], words
        return {name: weights[name] for name in self._plain_shapes}

    def to_arrays(self) -> dict[str, np.ndarray]:
        """A checkpoint's arrays, which do not depend on the devices. They hold until the next
        step."""
        arrays: dict[str, np.ndarray] = {
            "trained_words": self.trained_words,
            "example_losses": self.example_losses,
        }
        keys = (f"{part}/{name}" for part in ("weights", *MOMENTS) for name in self.values.weights)
        return arrays | {"kept_counts": self.kept_counts} | {key: self._view(key) for key in keys}

    def kept_shares(self) -> dict[str, float]:
        """What went through the backward pass: of the examples, and of the dense layers' rows for
        the gradients of their inputs and of their weights."""
        examples, kept_examples, rows, input_rows, weight_rows = self.kept_counts.tolist()
        pairs = {"examples": (kept_examples, examples)}
        pairs |= {"input_rows": (input_rows, rows), "weight_rows": (weight_rows, rows)}
        return {
            name: round(kept / every, 4) if every else 1.0 for name, (kept, every) in pairs.items()
        }

    def release(self) -> None:
        """Let go of the values. Arrays that `changes` or `to_arrays` returned stay valid."""
        self.model = self._shared = None
        self.values = self.variables = State({}, {})
        self._named = {}

    def _view(self, key: str) -> np.ndarray:
        part, _, name = key.partition("/")
        if self._shared is not None:
            return self._shared[key].reshape(self.shapes[name])
        value = self.values.weights[name] if part == "weights" else self.values.slots[key]
        return np.array(value).reshape(self.shapes[name])  # The next step uses up the original.


def _rows_of(present: np.ndarray) -> np.ndarray:
    """Each token id's row in a table of the `present` words alone."""
    return np.maximum(np.cumsum(present) - 1, 0).astype(np.uint32)
