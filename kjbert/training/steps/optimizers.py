"""The update: a job's optimizer as one native kernel, or any optimizer as Keras wrote it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from kjbert.config.settings import TrainingSettings
from kjbert.kernels.backward import TrainingOps
from kjbert.kernels.program import BARRIER, Argument, Instruction, Operand
from kjbert.kernels.tape import PackedWeights
from kjbert.model.dropout import Array
from kjbert.model.names import WORD_EMBEDDINGS
from kjbert.runtime.keras_import import import_keras
from kjbert.training.steps.common import Arrays, StepState

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-6
MOMENTS = ("first_moment", "second_moment")
# LazyAdam is Adam, with the word rows that a batch lacks left as they were.
_KERAS_NAMES = {"adamw": "AdamW", "adamax": "Adamax", "nadam": "Nadam"}
_UNDECAYED = ("bias", "gamma", "beta")
_NORM_PART = 1 << 16  # floats, as in c/optimizer.c


def keras_optimizer(settings: TrainingSettings) -> Any:
    """Return the Keras optimizer that the settings describe, with its clipping and decay."""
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
    """Name the variables of a `keras_optimizer` that was built for `weights`, in that order."""
    moments = [f"{part}/{name}" for name in weights for part in MOMENTS]
    names = ["updates", "learning_rate", *moments, "momentum_product"]  # Only Nadam has the last.
    return dict(zip(names, optimizer.variables, strict=False))


def scalar_slots(updates: int) -> dict[str, np.ndarray]:
    """Return the slots that follow from the number of `updates`, and so need no checkpoint."""
    # Nadam's product is 0 in float32 after a thousand steps.
    steps = np.arange(1, min(updates, 1000) + 1)
    return {
        "updates": np.array(updates, np.int32),
        "learning_rate": np.array(0, np.float32),
        "momentum_product": np.array(np.prod(BETA_1 * (1 - 0.5 * 0.96**steps)), np.float32),
    }


def moments_of(slots: Arrays) -> Arrays:
    """Return the first and second moments among an optimizer's slots."""
    return {name: array for name, array in slots.items() if name.startswith(MOMENTS)}


@dataclass(frozen=True, eq=False)
class KerasUpdate:
    """Applies a Keras optimizer as a pure function. XLA shards the work like the moments."""

    optimizer: Any
    weights: list[str]  # in the order of the variables that it was built for
    slots: list[str]  # in the order of the optimizer's variables
    lazy: bool = False  # whether word rows without a gradient stay as they are

    def __call__(self, state: StepState, gradient: Arrays) -> tuple[StepState, Array]:
        """Return the next state and the gradient's norm. If that is not finite, nothing moves."""
        norm = jnp.sqrt(sum(jnp.sum(array * array) for array in gradient.values()))
        weights, slots = self.optimizer.stateless_apply(
            [state.slots[name] for name in self.slots],
            [gradient[name] for name in self.weights],
            [state.weights[name] for name in self.weights],
        )

        def where_valid(names: list[str], new: list[Array], old: Arrays) -> Arrays:
            def changes(name: str) -> Array:
                if self.lazy and name.endswith(WORD_EMBEDDINGS):
                    return jnp.isfinite(norm) & gradient[WORD_EMBEDDINGS].any(1, keepdims=True)
                return jnp.isfinite(norm)

            return {n: jnp.where(changes(n), a, old[n]) for n, a in zip(names, new, strict=True)}

        weights = where_valid(self.weights, weights, state.weights)
        return StepState(weights, where_valid(self.slots, slots, state.slots)), norm


def square_instructions(pieces: Sequence[np.ndarray]) -> tuple[list[Instruction], np.ndarray]:
    """Return the kernel calls that square `pieces` of a gradient, and the array of their sums."""
    ends = np.cumsum([-(-len(piece) // _NORM_PART) for piece in pieces])
    squares = np.zeros((ends[-1], 1))
    calls = [
        Instruction("square_gradient", [piece, sums], scope="optimizer")
        for piece, sums in zip(pieces, np.split(squares, ends[:-1]), strict=True)
    ]
    return [BARRIER, *calls, BARRIER], squares


def update_instructions(
    ops: TrainingOps,
    settings: TrainingSettings,
    shares: Mapping[str, tuple[int, int]] | None = None,
    squares: np.ndarray | None = None,
) -> list[Instruction]:
    """Return the kernel calls that do what `KerasUpdate` does with a `keras_optimizer`.

    Their arguments are the weights, the moments and the "factors" of `advance`. Their output is the
    gradient's "norm". Where ranks divide the update, `shares` gives this one's weights, each with
    (i, n) for the i-th of n shares, and `squares` will hold the squared norm of the whole gradient.
    """
    squaring: list[Instruction] = []
    if squares is None:
        squaring, squares = square_instructions([ops.gradient])
    by_weight: list[Operand] = []
    options = []
    for name, share in (shares or dict.fromkeys(ops.gradient_slices, (0, 1))).items():
        weight, packed = ops.weight(name), ops.packed_weights.get(name, PackedWeights())
        by_weight += [weight, *(replace(weight, name=f"{part}/{name}") for part in MOMENTS)]
        by_weight += [ops.gradient_of(name), packed.columns, packed.rows]
        is_lazy = settings.optimizer == "lazy_adam" and name == WORD_EMBEDDINGS
        precisions = packed.columns_precision, packed.rows_precision
        options.append([not name.endswith(_UNDECAYED), is_lazy, *precisions, *share])
    shared = squares, Argument("factors", 1, 4), np.array(options, np.int32), Argument("norm", 1)
    rule = {"beta_1": BETA_1, "beta_2": BETA_2, "epsilon": EPSILON}
    rule |= {"max_norm": settings.max_grad_norm, "adamax": settings.optimizer == "adamax"}
    return [
        *squaring,
        Instruction("update", [*shared, *by_weight], rule, scope="optimizer"),
        BARRIER,  # so that the first device to finish helps the others
    ]


def advance(settings: TrainingSettings, slots: Arrays) -> tuple[Arrays, np.ndarray]:
    """Return the scalar slots after the next update, and that update's four factors.

    These are a, b and c of the step (a m + b g) / (√(c v) + ε), and the share by which weights
    decay.
    """
    t, rate = int(slots["updates"]) + 1, float(slots["learning_rate"])
    scalars = {name: value for name, value in scalar_slots(t).items() if name in slots}
    first, second = 1 - BETA_1**t, 1 - BETA_2**t  # the moments' bias corrections
    factors = [rate * (1 if settings.optimizer == "adamax" else second**0.5) / first, 0, 1]
    if settings.optimizer == "nadam":
        momentum, next_momentum = (BETA_1 * (1 - 0.5 * 0.96**step) for step in (t, t + 1))
        product = float(scalars["momentum_product"])
        a = rate * next_momentum / (1 - product * next_momentum)
        factors = [a, rate * (1 - momentum) / (1 - product), 1 / second]
    scalars["learning_rate"] = slots["learning_rate"]
    return scalars, np.array([*factors, rate * settings.weight_decay], np.float32)
