"""The state of a training run: weights, optimizer moments, and the Keras model that owns them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kjbert.config.settings import TrainingSettings
from kjbert.data.examples import JobData
from kjbert.kernels.program import aligned_floats
from kjbert.model.families import family_of
from kjbert.model.heads import head_of, output_layer
from kjbert.model.names import WORD_EMBEDDINGS
from kjbert.model.spec import Architecture, Weights
from kjbert.model.weights import keras_shape, unused_weights, weight_shapes
from kjbert.runtime.mesh import REPLICATED, aligned, place, share
from kjbert.training.steps.common import Arrays, StepState, slot_spec
from kjbert.training.steps.optimizers import MOMENTS, keras_optimizer, scalar_slots, slots_by_name
from kjbert.training.vocabulary import TrainedVocabulary

_IDLE_FACTOR = "idle_word_factor"
_zeros = partial(aligned_floats, zeros=True)


class TrainState:
    """The `values` that the steps change, the `frozen` weights, and the run's counters.

    As in Keras's `fit()`, each step passes `values` to the next, and the Keras variables get them
    only in `synchronize`. If they are shared, as on the native kernels, each value is one array
    for all devices, which the steps change in place.

    The head is trained on labels that were standardized by `scale`, a centre and a unit. Snapshots
    and initial weights are for the labels as they were given.
    """

    def __init__(
        self,
        architecture: Architecture,
        data: JobData,
        settings: TrainingSettings,
        mesh: Mesh,
        scale: tuple[float, float],
    ) -> None:
        examples, self._num_outputs = data.training_examples, data.task.num_outputs
        self._settings, self._mesh, self._is_scaled = settings, mesh, scale != (0, 1)
        self._centre, self._unit = np.array(scale, np.float32)
        self.step, self.idle_word_factor = 0, 1.0
        self.model: Any = None
        self.example_losses = np.zeros((len(examples), 2), np.float32)  # sums, and their counts
        self.kept_counts = np.zeros(5, np.int64)  # See `kept_shares`.
        self._shared: dict[str, np.ndarray] | None = None  # by checkpoint key
        self._frozen_blocks = frozen = settings.frozen_blocks(architecture)

        is_whole = bool(frozen) or not settings.pack or head_of(architecture).ties_word_embeddings
        self.vocabulary = words = TrainedVocabulary(
            architecture.vocab_size, examples, data.all_examples, is_whole
        )
        self.architecture = dataclasses.replace(architecture, vocab_size=len(words.trained_ids))
        self.shapes = weight_shapes(self.architecture, self._num_outputs)

        # The values are only shapes until `load`, so that the step can compile meanwhile.
        shapes = {
            name: jax.ShapeDtypeStruct(keras_shape(architecture, name, shape), np.float32)
            for name, shape in self.shapes.items()
        }
        untrained = {*family_of(architecture).frozen_weights(architecture, frozen)}
        untrained.update(unused_weights(architecture))
        self.frozen: Arrays = {name: shape for name, shape in shapes.items() if name in untrained}
        weights = {name: shape for name, shape in shapes.items() if name not in self.frozen}
        slots: Arrays = {f"{part}/{n}": shape for n, shape in weights.items() for part in MOMENTS}
        slots |= scalar_slots(0)
        if settings.optimizer != "nadam":
            del slots["momentum_product"]
        self.values = StepState(weights, slots)

    def build(self) -> None:
        """Import Keras and make `model` and its optimizer, once. Their variables get no values."""
        if self.model is not None:
            return
        from kjbert.keras_bridge.classifier import uninitialized
        from kjbert.training.keras_fit.model import Trainable

        self.model = model = Trainable.without_values(self.architecture, self._num_outputs)
        model.set_dropout(self._frozen_blocks)
        self._named = model.variables_by_name()
        for name in self.frozen:
            self._named[name].trainable = False
        optimizer = keras_optimizer(self._settings)
        names = model.names_of(model.trainable_variables)
        if self._settings.optimizer == "nadam":  # It needs a real value for one of its variables.
            optimizer.build(model.trainable_variables)
        else:
            uninitialized(lambda: optimizer.build(model.trainable_variables))
        self.variables = StepState(
            {n: self._named[n] for n in names}, slots_by_name(optimizer, names)
        )
        model.compile(optimizer=optimizer, loss=None, jit_compile=False)

    def allocate(self, zeros: Callable[[int], np.ndarray] = _zeros) -> dict[str, np.ndarray]:
        """Return a flat array for each trained weight and its two moments, by checkpoint key.

        `zeros(n)` returns n floats that are all 0.
        """
        return {
            f"{part}/{name}": zeros(math.prod(self.shapes[name]))
            for part in ("weights", *MOMENTS)
            for name in self.values.weights
        }

    def load(
        self,
        initial: Weights,
        saved: Mapping[str, np.ndarray] | None = None,
        shared: dict[str, np.ndarray] | None = None,
    ) -> None:
        """Take the values from a checkpoint's `saved` arrays, or else start from `initial`.

        The frozen weights and the idle words are in no checkpoint, and always come from `initial`.
        `shared` is the result of `allocate`, whose arrays all devices then use without a copy.
        """
        mesh, (weights, slots), self._shared = self._mesh, self.values, shared
        self.frozen_weights = {name: aligned(initial[name]) for name in self.frozen}
        self.vocabulary.keep_initial(initial[WORD_EMBEDDINGS])
        arrays = {n: self.frozen_weights[n].reshape(a.shape) for n, a in self.frozen.items()}
        self.frozen = {n: place(a, mesh, REPLICATED, writable=False) for n, a in arrays.items()}
        if saved is None:
            if self._is_scaled:
                initial = output_layer.unscaled(initial, self._unit, self._centre)
            saved = {f"weights/{name}": initial[name] for name in weights}
            if WORD_EMBEDDINGS in weights:
                rows = self.vocabulary.trained_ids
                saved[f"weights/{WORD_EMBEDDINGS}"] = initial[WORD_EMBEDDINGS][rows]
        self.example_losses[...] = saved.get("example_losses", 0)
        self.kept_counts[...] = saved.get("kept_counts", 0)
        scalars = scalar_slots(self.step)

        def placed(key: str, shape: tuple[int, ...], spec: Any) -> Any:
            if shared is None:
                array = scalars.get(key, saved.get(key, np.zeros(shape, np.float32)))
                return place(array.reshape(shape), mesh, spec, writable=True)
            if key in scalars:
                return scalars[key]
            if key in saved:
                shared[key][:] = saved[key].reshape(-1)
            return share(shared[key].reshape(shape), mesh)

        self.values = StepState(
            {name: placed(f"weights/{name}", a.shape, REPLICATED) for name, a in weights.items()},
            {key: placed(key, a.shape, slot_spec(a.shape, mesh)) for key, a in slots.items()},
        )

    def host_weights(self) -> Weights:
        """Return views of all weights as the step has them. The next step changes them."""
        return self.frozen_weights | {n: self._view(f"weights/{n}") for n in self.values.weights}

    def synchronize(self) -> None:
        """Give the Keras variables the present values."""
        for name, array in self.frozen.items():
            self._named[name].assign(array)
        for variables, values in zip(self.variables, self.values, strict=True):
            for name, variable in variables.items():
                variable.assign(values[name])

    def snapshot(self, copy: bool = True) -> Weights:
        """Return the trained weights and the idle words' decay, from which `full_weights` follow.

        Without `copy`, the arrays are valid only until the next step.
        """
        weights = {n: aligned(self._view(f"weights/{n}"), copy) for n in self.values.weights}
        if self._is_scaled:
            weights = output_layer.scaled(weights, self._unit, self._centre)
        return weights | {_IDLE_FACTOR: np.array([self.idle_word_factor], np.float32)}

    def full_weights(self, weights: Weights, for_scoring: bool = False) -> Weights:
        """Return all of the model's weights, given a `snapshot` or weights that are full already.

        With `for_scoring`, the word embeddings have only the rows of `vocabulary.scored_ids`.
        """
        if _IDLE_FACTOR not in weights:
            ids = self.vocabulary.scored_ids if for_scoring else slice(None)
            return weights | {WORD_EMBEDDINGS: weights[WORD_EMBEDDINGS][ids]}
        weights = self.frozen_weights | weights
        words = self.vocabulary.merge(weights[WORD_EMBEDDINGS], weights[_IDLE_FACTOR], for_scoring)
        return {name: weights[name] for name in self.shapes} | {WORD_EMBEDDINGS: words}

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return a checkpoint's arrays, which are valid until the next step."""
        keys = (f"{part}/{name}" for part in ("weights", *MOMENTS) for name in self.values.weights)
        return {
            "trained_words": self.vocabulary.trained_ids,
            "example_losses": self.example_losses,
            "kept_counts": self.kept_counts,
            **{key: self._view(key) for key in keys},
        }

    def kept_shares(self) -> dict[str, float]:
        """Return the shares of the examples and of the dense layers' rows that sampling kept."""
        examples, kept_examples, rows, input_rows, weight_rows = self.kept_counts.tolist()
        pairs = {"examples": (kept_examples, examples)}
        pairs |= {"input_rows": (input_rows, rows), "weight_rows": (weight_rows, rows)}
        return {
            key: round(kept / total, 4) if total else 1.0 for key, (kept, total) in pairs.items()
        }

    def release(self) -> None:
        """Let go of the values. Arrays that `snapshot` or `to_arrays` returned stay valid."""
        self.model = self._shared = None
        self.values = self.variables = StepState({}, {})
        self._named = {}

    def _view(self, key: str) -> np.ndarray:
        part, _, name = key.partition("/")
        if self._shared is not None:
            return self._shared[key].reshape(self.shapes[name])
        value = self.values.weights[name] if part == "weights" else self.values.slots[key]
        return np.array(value).reshape(self.shapes[name])  # A copy: the next step donates `value`.
