"""The update: a job's optimizer as one native kernel, or any optimizer as Keras wrote it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kjbert.config.settings import TrainingSettings
from kjbert.kernels.dropout import Array
from kjbert.kernels.native import NativeOps
from kjbert.runtime.frameworks import import_keras
from kjbert.runtime.mesh import AXIS, SPLIT, WHOLE, on_each_device
from kjbert.training.step import Arrays, State, slot_spec

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-6
MOMENTS = ("first_moment", "second_moment")
WORD = "embeddings/word"
# LazyAdam is Adam, with the word rows that a batch lacks left as they were.
_KERAS_NAMES = {"adamw": "AdamW", "adamax": "Adamax", "nadam": "Nadam"}
_UNDECAYED = ("bias", "gamma", "beta")


def keras_optimizer(settings: TrainingSettings) -> Any:
    optimizer = getattr(import_keras().optimizers, _KERAS_NAMES.get(settings.optimizer, "Adam"))(
        settings.learning_rate,
        beta_1=BETA_1,
        beta_2=BETA_2,
        epsilon=EPSILON,
        weight_decay=settings.weight_decay,
        global_clipnorm=settings.max_grad_norm or None,
    )
    optimizer.exclude_from_weight_decay(var_names=[f"^{name}$" for name in _UNDECAYED])
    return optimizer


def slots_by_name(optimizer: Any, weights: list[str]) -> dict[str, Any]:
    """The variables of a `keras_optimizer` that was built for these weights, in their order."""
    names = [
        "updates",
        "learning_rate",
        *(f"{part}/{name}" for name in weights for part in MOMENTS),
    ]
    return dict(zip([*names, "momentum_product"], optimizer.variables, strict=False))


def scalar_slots(updates: int) -> dict[str, np.ndarray]:
    """The slots that follow from the number of updates so far, and so are in no checkpoint."""
    # Nadam's product is 0 in float32 after a thousand steps.
    steps = np.arange(1, min(updates, 1000) + 1)
    return {
        "updates": np.array(updates, np.int32),
        "learning_rate": np.array(0, np.float32),
        "momentum_product": np.array(np.prod(BETA_1 * (1 - 0.5 * 0.96**steps)), np.float32),
    }


@dataclass(frozen=True, eq=False)
class KerasUpdate:
    """See `Update`. XLA divides the work as the moments are divided."""

    optimizer: Any
    weights: list[str]  # in the order of the variables that it was built for
    slots: list[str]  # in the order of its own
    factor: float = 1.0  # of the summed gradient
    lazy: bool = False

    def __call__(self, state: State, gradients: Arrays, losses: Array) -> tuple[State, Array]:
        summed = {
            name: gradients[name].reshape(-1, *state.weights[name].shape).sum(0) * self.factor
            for name in self.weights
        }
        norm = jnp.sqrt(sum(jnp.sum(array * array) for array in summed.values()))
        weights, slots = self.optimizer.stateless_apply(
            [state.slots[name] for name in self.slots],
            list(summed.values()),
            [state.weights[name] for name in self.weights],
        )
        sound = jnp.isfinite(norm + losses.sum())

        def kept(names: list[str], new: list[Array], old: Arrays) -> Arrays:
            def changes(name: str) -> Array:
                lazy = self.lazy and name.endswith(WORD)
                return sound & summed[WORD].any(1, keepdims=True) if lazy else sound

            return {n: jnp.where(changes(n), a, old[n]) for n, a in zip(names, new, strict=True)}

        weights = kept(self.weights, weights, state.weights)
        return State(weights, kept(self.slots, slots, state.slots)), norm


@dataclass(frozen=True)
class NativeUpdate:
    """See `Update`. Its twin is `KerasUpdate` with a `keras_optimizer`, on the same slots."""

    ops: NativeOps
    mesh: Mesh
    settings: TrainingSettings
    factor: float = 1.0

    def __call__(self, state: State, gradients: Arrays, losses: Array) -> tuple[State, Array]:
        slots = {name: slot_spec(array.shape, self.mesh) for name, array in state.slots.items()}
        layout = State(dict.fromkeys(state.weights, WHOLE), slots)
        update = on_each_device(self._on_device, self.mesh, (layout, SPLIT, SPLIT), (layout, WHOLE))
        return update(state, gradients, losses)

    def _on_device(self, state: State, gradients: Arrays, losses: Array) -> tuple[State, Array]:
        settings, names = self.settings, list(state.weights)
        scalars, factors = _advance(settings.optimizer, state.slots)
        decays = np.array([not name.endswith(_UNDECAYED) for name in names], np.float32)
        decays = state.slots["learning_rate"] * decays * settings.weight_decay
        arguments = [jax.lax.axis_index(AXIS), losses, jnp.stack(factors), decays]
        in_place: dict[int, int] = {}
        for name in names:
            for array in (
                state.weights[name],
                *(state.slots[f"{part}/{name}"] for part in MOMENTS),
            ):
                in_place[len(arguments)] = 1 + len(in_place)
                arguments.append(array)
            arguments.append(gradients[name])
        norm, *results = self.ops.call(
            "update",
            [factors[0], *(arguments[i] for i in in_place)],
            *arguments,
            in_place=in_place,
            devices=self.mesh.size,
            factor=self.factor,
            max_norm=settings.max_grad_norm,
            beta_1=BETA_1,
            beta_2=BETA_2,
            epsilon=EPSILON,
            maximum=settings.optimizer == "adamax",
            lazy=names.index(WORD) if settings.optimizer == "lazy_adam" and WORD in names else -1,
        )
        slots = state.slots | scalars
        for n, part in enumerate(MOMENTS, 1):
            slots |= {f"{part}/{name}": a for name, a in zip(names, results[n::3], strict=True)}
        return State(dict(zip(names, results[::3], strict=True)), slots), norm


def _advance(optimizer: str, slots: Arrays) -> tuple[Arrays, list[Array]]:
    """The scalar slots after this update, and a, b and c of its step (a m + b g) / (√(c v) + ε)."""
    updates, rate = slots["updates"] + 1, slots["learning_rate"]
    t, zero, one = updates.astype(np.float32), np.float32(0), np.float32(1)
    first, second = (1 - np.float32(beta) ** t for beta in (BETA_1, BETA_2))
    if optimizer != "nadam":
        correction = one if optimizer == "adamax" else jnp.sqrt(second)
        return {"updates": updates}, [rate * correction / first, zero, one]
    now, then = (BETA_1 * (1 - 0.5 * np.float32(0.96) ** step) for step in (t, t + 1))
    product = slots["momentum_product"] * now
    factors = [rate * then / (1 - product * then), rate * (1 - now) / (1 - product), 1 / second]
    return {"updates": updates, "momentum_product": product}, factors
