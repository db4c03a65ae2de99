"""A job's Keras model and optimizer, and their variables' values on the mesh."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kjbert.config.settings import TrainingSettings
from kjbert.data.examples import Examples
from kjbert.families import weight_shapes
from kjbert.runtime.heap import release_free_pages
from kjbert.runtime.mesh import WHOLE, aligned, place
from kjbert.spec import Architecture, Weights
from kjbert.training.optimizers import MOMENTS, WORD, keras_optimizer, scalar_slots, slots_by_name
from kjbert.training.shelf import Shelved
from kjbert.training.step import Arrays, State, slot_spec
from kjbert.weights.stored import split_heads

_IDLE_FACTOR = "idle_word_factor"


class TrainState:
    """The backbone's vocabulary is the training set's words, unless it is frozen, not packed, or
    the head's too.

    The other words have no gradient and so no moments: all that happens to them is weight decay,
    which is kept as one factor and applied to a snapshot. Only the rows that the `scored` examples
    use are needed before the end. Frozen weights are in no checkpoint.

    As in Keras's `fit()`, steps pass `values` on, and the variables get them when they are read.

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
        scale: tuple[float, float] = (0.0, 1.0),
        scored: Iterable[Examples] = (),
    ) -> None:
        self.step, self.idle_word_factor = 0, 1.0
        self.model: Any = None
        self._centre, self._unit = np.array(scale, np.float32)
        self._is_scaled = scale != (0, 1)
        self.example_losses = np.zeros((len(examples), 2), np.float32)  # sums, and their counts
        self._settings, self._mesh, self._num_outputs = settings, mesh, num_outputs
        self._frozen_blocks = frozen = settings.frozen_blocks(architecture)
        self._plain_shapes = weight_shapes(architecture, num_outputs)

        self._whole = whole = bool(frozen) or not settings.pack or architecture.head == "words"
        present = np.full(architecture.vocab_size, whole)
        present[examples.token_ids] = True
        self.trained_words = np.flatnonzero(present)
        self.word_rows = _rows_of(present)
        for split in scored:
            present[split.token_ids] = True
        self._scored_words = slice(None) if whole else np.flatnonzero(present)
        self.scored_rows = _rows_of(present)
        # Rows of zeros at its end let the table's moments be split.
        rows = len(self.trained_words) + (0 if whole else -len(self.trained_words) % mesh.size)
        self._architecture = dataclasses.replace(architecture, vocab_size=rows)

        # Only shapes until they are loaded, so that the step compiles meanwhile.
        heads = architecture.num_attention_heads
        shapes = {
            name: jax.ShapeDtypeStruct(split_heads(name, shape, heads), np.float32)
            for name, shape in weight_shapes(self._architecture, num_outputs).items()
        }
        blocks = ["embeddings/", *(f"layer_{i}/" for i in range(architecture.num_hidden_layers))]
        idle = (*blocks[:frozen], *["pooler/"] * (architecture.head != "pooled"))
        self.frozen: Arrays = {n: s for n, s in shapes.items() if n.startswith(idle)}
        weights = {name: shape for name, shape in shapes.items() if name not in self.frozen}
        slots: Arrays = {f"{part}/{n}": shape for n, shape in weights.items() for part in MOMENTS}
        slots |= scalar_slots(0)
        if settings.optimizer != "nadam":
            del slots["momentum_product"]
        self.values = State(weights, slots)

    def build(self) -> None:
        """Load Keras, and make `model` with its optimizer. Their variables have no values yet."""
        from kjbert.model.classifier import uninitialized
        from kjbert.training.keras_model import Trainable

        self.model = model = Trainable.without_values(self._architecture, self._num_outputs)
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
            self._initial_words = Shelved(initial[WORD])
            self._initial_scored = initial[WORD][self._scored_words]
        self.frozen = {
            name: place(self.frozen_weights[name].reshape(shape.shape), mesh, WHOLE, writable=False)
            for name, shape in self.frozen.items()
        }
        if saved is None:
            saved = {f"weights/{name}": initial[name] for name in weights}
            if self._is_scaled:
                saved["weights/head/kernel"] = initial["head/kernel"] / self._unit
                saved["weights/head/bias"] = (initial["head/bias"] - self._centre) / self._unit
            if WORD in weights:
                saved[f"weights/{WORD}"] = initial[WORD][self.trained_words]
        self.example_losses[...] = saved.get("example_losses", 0)
        known = {**saved, **scalar_slots(self.step)}

        def placed(key: str, wanted: Any, spec: Any) -> jax.Array:
            array = known[key] if key in known else np.zeros(wanted.shape, np.float32)
            if key.endswith(WORD):
                array = np.pad(array, ((0, wanted.shape[0] - len(array)), (0, 0)))
            return place(array.reshape(wanted.shape), mesh, spec, writable=True)

        self.values = State(
            {name: placed(f"weights/{name}", shape, WHOLE) for name, shape in weights.items()},
            {key: placed(key, shape, slot_spec(shape.shape, mesh)) for key, shape in slots.items()},
        )

    def synchronize(self) -> None:
        """Give the Keras variables the present values."""
        for name, array in self.frozen.items():
            self._named[name].assign(array)
        for variables, values in zip(self.variables, self.values, strict=True):
            for name, variable in variables.items():
                variable.assign(values[name])

    def changes(self) -> Weights:
        """A copy of the model without its frozen weights and its idle words' rows."""
        self.synchronize()
        weights = {name: self._copy(name, v) for name, v in self.variables.weights.items()}
        if self._is_scaled:
            weights["head/kernel"] *= self._unit
            weights["head/bias"] = weights["head/bias"] * self._unit + self._centre
        return weights | {_IDLE_FACTOR: np.array([self.idle_word_factor], np.float32)}

    def completed(self, weights: Weights, for_scoring: bool = False) -> Weights:
        """The model, from its `changes` or from all its weights, which older checkpoints hold.

        The word table is whole, or `for_scoring` has the rows that `scored_rows` points to.
        """
        if _IDLE_FACTOR not in weights:
            return weights | {WORD: weights[WORD][self._scored_words]} if for_scoring else weights
        weights = self.frozen_weights | weights
        if not self._whole:
            words = (self._initial_scored if for_scoring else self._initial_words).copy()
            words *= weights[_IDLE_FACTOR]
            rows = self.scored_rows[self.trained_words] if for_scoring else self.trained_words
            words[rows], weights[WORD] = weights[WORD], words
        return {name: weights[name] for name in self._plain_shapes}

    def snapshot(self) -> Weights:
        """A copy of the model's weights, with the whole word table."""
        return self.completed(self.changes())

    def to_arrays(self, changes: Weights | None = None) -> dict[str, np.ndarray]:
        """A copy for a checkpoint, by name: it does not depend on the devices.

        The `changes` of this very step, if there are any, spare a second copy of the weights.
        """
        release_free_pages()  # the copy may not land where the step's buffers were
        self.synchronize()
        weights, slots = self.variables
        arrays: dict[str, np.ndarray] = {"trained_words": self.trained_words}
        arrays["example_losses"] = self.example_losses.copy()
        for name, variable in weights.items():
            own = changes[name] if changes and not name.startswith("head/") else None
            arrays[f"weights/{name}"] = self._copy(name, variable) if own is None else own
        return arrays | {
            f"{part}/{name}": self._copy(name, slots[f"{part}/{name}"])
            for part in MOMENTS
            for name in weights
        }

    def release(self) -> None:
        """Free the values' memory."""
        for array in jax.tree.leaves(self.values):
            array.delete()

    def _copy(self, name: str, variable: Any) -> np.ndarray:
        value = variable.value
        shards = [np.asarray(shard.data) for shard in value.addressable_shards]
        array = (
            aligned(shards[0], copy=True) if value.is_fully_replicated else np.concatenate(shards)
        )
        if name == WORD:
            return array[: len(self.trained_words)]
        return array.reshape(self._plain_shapes[name])


def _rows_of(present: np.ndarray) -> np.ndarray:
    """Each token id's row in a table of the `present` words alone."""
    return np.maximum(np.cumsum(present) - 1, 0).astype(np.uint32)
