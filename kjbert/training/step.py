"""The training step: one pure function, on a mesh of devices."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kjbert.data.packing import Tile
from kjbert.kernels.dropout import Array
from kjbert.model.encoder import Encoder
from kjbert.runtime.heap import Workspace
from kjbert.runtime.mesh import SPLIT, WHOLE, on_each_device

Arrays = dict[str, Array]
Deliver = Callable[[Any, Arrays], None]  # a tile's number and gradient; an idle device has one too

# Steps that are queued together can deadlock in XLA, and the native update has one meeting place.
_ONE_AT_A_TIME = threading.Lock()
# XLA would hand parts of a large sum to the other devices' busy threads, and wait for them.
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class State(NamedTuple):
    """The values of the Keras variables that a step changes, by name."""

    weights: Arrays
    slots: Arrays  # the optimizer's


class Batch(NamedTuple):
    """Every array starts with [devices, tiles], and is split over the devices."""

    tiles: Tile
    labels: Array  # [picks, ...]
    shares: Array  # float32 [picks]: each loss's factor; 0 for an empty place


class Outcome(NamedTuple):
    losses: Array  # [devices]: each one's sum of share times loss
    logits: Array  # [devices, tiles, picks, outputs], or their digest
    norm: Array  # of the gradient


class Update(Protocol):
    def __call__(self, state: State, gradients: Arrays, losses: Array) -> tuple[State, Array]:
        """The next state and the gradient's norm, from the devices' gradients.

        Those lie end to end along the first axis: an axis of their own would take XLA seconds to
        compile. Where a loss or the norm is not finite, the weights and moments stay as they are.
        """


@dataclass(frozen=True)
class Recipe:
    """All that a step has compiled in."""

    mesh: Mesh
    encoder: Encoder
    losses: Callable[[Array, Array], Array]  # of each pick, from labels and logits
    update: Update
    threads: int = 1  # of a device
    digest: Callable[[Array, Array], Array] = lambda labels, logits: logits  # see `Task`


def train_step(recipe: Recipe, state: State, frozen: Arrays, batch: Batch) -> tuple[State, Outcome]:
    return take_step(recipe, state, *gradients_of(recipe, state.weights, frozen, batch))


def gradients_of(
    recipe: Recipe, weights: Arrays, frozen: Arrays, batch: Batch, deliver: Deliver | None = None
) -> Any:
    """Each device's gradient, loss and logits. The gradient is empty if it goes to `deliver`."""
    on_device = partial(_device_gradient, recipe, deliver)
    everywhere = on_each_device(on_device, recipe.mesh, (WHOLE, WHOLE, SPLIT), SPLIT)
    return everywhere(weights, frozen, batch)


@jax.named_scope("optimizer")
def take_step(
    recipe: Recipe, state: State, gradients: Arrays, losses: Array, logits: Array
) -> tuple[State, Outcome]:
    state, norm = recipe.update(state, gradients, losses)
    return state, Outcome(losses, logits, norm)


def _device_gradient(
    recipe: Recipe, deliver: Deliver | None, weights: Arrays, frozen: Arrays, batch: Batch
) -> Any:
    def loss(weights: Arrays, own: Batch) -> tuple[Array, Array]:
        logits = recipe.encoder.logits(weights | frozen, own.tiles, training=True)
        total = (recipe.losses(own.labels, logits) * own.shares).sum()
        return total, recipe.digest(own.labels, logits)

    def of_tile(number: Any) -> Any:
        own = jax.tree.map(lambda array: array[0, number], batch)
        (value, logits), gradient = jax.value_and_grad(loss, has_aux=True)(weights, own)
        if deliver:
            deliver(number, gradient)
        return {} if deliver else gradient, value, logits

    def add_tile(number: Array, totals: Any) -> Any:
        *sums, logits = of_tile(number)
        return *jax.tree.map(jnp.add, list(totals[:2]), sums), totals[2].at[number].set(logits)

    if batch.shares.shape[1] == 1:  # with no sums to clear and to add to
        gradient, value, logits = of_tile(0)
        logits = logits[None]
    else:
        outputs = weights["head/bias" if "head/bias" in weights else "lm_output/bias"].size
        logits = jnp.zeros((*batch.shares.shape[1:], outputs), jnp.float32)
        labels = jax.tree.map(lambda array: array[0], batch.labels)
        logits = jnp.zeros_like(jax.eval_shape(jax.vmap(recipe.digest), labels, logits))
        nothing = jax.tree.map(jnp.zeros_like, {} if deliver else weights), jnp.float32(0), logits
        tiles = jnp.maximum(jnp.count_nonzero(batch.tiles.tokens), int(bool(deliver)))
        gradient, value, logits = jax.lax.fori_loop(0, tiles, add_tile, nothing)
    return gradient, value[None], logits[None]


def slot_spec(shape: Collection[int], mesh: Mesh) -> PartitionSpec:
    """A device holds a slice of each matrix's moments, where its rows divide among the devices."""
    rows, *rest = shape or [1]
    return SPLIT if rest and not rows % mesh.size else WHOLE


class Step:
    """`train_step`, compiled. A call uses up the arrays of the state that it is given."""

    def __init__(self, recipe: Recipe, state: State) -> None:
        """Only the shapes of `state` count."""
        mesh, self._workspace = recipe.mesh, Workspace(0, 0)
        self._whole, self._split = NamedSharding(mesh, WHOLE), NamedSharding(mesh, SPLIT)
        slots = {k: NamedSharding(mesh, slot_spec(v.shape, mesh)) for k, v in state.slots.items()}
        self._layout = State(dict.fromkeys(state.weights, self._whole), slots)
        self._options = _ONE_THREAD if recipe.threads == 1 else {}
        self.program = self._jit(partial(train_step, recipe), self._whole, self._split)

    def compile(self, state: State, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        """Trace for these shapes. What is returned compiles, and leaves the interpreter free."""
        lowered = self.program.lower(state, frozen, batch)
        return lambda: setattr(self, "program", self._compiled(lowered))

    def __call__(self, state: State, frozen: Arrays, batch: Batch) -> tuple[State, Outcome]:
        self._workspace.follow()
        return self._run(state, frozen, batch)

    def _compiled(self, lowered: Any) -> Any:
        """For the program that holds the activations."""
        program = lowered.compile()
        size = program.memory_analysis().temp_size_in_bytes
        self._workspace = Workspace(size, self._whole.num_devices)
        return program

    def _run(self, state: State, *arguments: Any) -> tuple[State, Outcome]:
        with _ONE_AT_A_TIME:
            state, outcome = self.program(state, *arguments)
            jax.block_until_ready(outcome)
        return state, outcome

    def _jit(self, function: Callable[..., Any], *layouts: NamedSharding) -> Any:
        return jax.jit(
            function,
            in_shardings=(self._layout, *layouts),
            out_shardings=(self._layout, Outcome(self._split, self._split, self._whole)),
            donate_argnums=0,
            compiler_options=self._options,
        )
