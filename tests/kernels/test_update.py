"""The native optimizer against Keras's, on a team of devices that share the arrays."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import numpy as np
import pytest

from kjbert.config.settings import TrainingSettings
from kjbert.kernels.backward import TrainingOps
from kjbert.kernels.library import Team, open_library
from kjbert.kernels.program import Argument, Buffer, Instruction, MemoryPlan, Program
from kjbert.kernels.recording import InferenceOps, WeightMatrix
from kjbert.runtime.keras_import import import_keras
from kjbert.training.steps.common import StepState
from kjbert.training.steps.optimizers import (
    KerasUpdate,
    advance,
    keras_optimizer,
    slots_by_name,
    update_instructions,
)

SHAPES = {
    "large/kernel": (6, 33203),
    "packed/kernel": (300, 133),  # of several tiles each way
    "odd/bias": (37,),
    "norm/gamma": (1,),
}
# Devices, their threads, and the largest norm.
each_setup = pytest.mark.parametrize("setup", [(1, 1, 1.0), (3, 2, 1.0), (2, 1, 0.0)], ids=str)


def settings(max_norm):
    return TrainingSettings(weight_decay=0.3, max_grad_norm=max_norm)


@cache
def twin(max_norm):
    """The compiled update, and the first state."""
    keras, weights = import_keras(), draw(1, 100)
    optimizer = keras_optimizer(settings(max_norm))
    optimizer.build([keras.Variable(a, name=name.split("/")[1]) for name, a in weights.items()])
    slots = {k: np.asarray(v.value) for k, v in slots_by_name(optimizer, list(weights)).items()}
    slots["learning_rate"] = np.array(0.01, np.float32)
    return jax.jit(KerasUpdate(optimizer, list(weights), list(slots))), StepState(weights, slots)


def draw(size, seed=0):
    rng = np.random.default_rng(seed)
    return {name: size * rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def run_on_team(program, team, addresses):
    """As XLA's devices would. `addresses` gives each device's table."""
    run, extents = open_library(program.library).kjbert_run, np.zeros(12, np.int32)

    def on_device(device):
        table = np.array([array.ctypes.data for array in addresses(device)], np.uint64)
        arguments = table.ctypes.data, extents.ctypes.data, team.address, device
        run(np.frombuffer(program.structure, np.uint8).ctypes.data, *arguments)

    with ThreadPoolExecutor(team.devices) as pool:
        list(pool.map(on_device, range(team.devices)))


def native(library, setup, state, gradient):
    """The next state, the norm, and the ops that hold the packed weights."""
    devices, threads, max_norm = setup
    ops = TrainingOps(library, "int8", SHAPES, SHAPES, {}, None, 1)
    for transposed in (False, True):
        ops.packed(WeightMatrix("packed/kernel", transposed), "int8")[:] = 0
    for name, array in gradient.items():
        ops.gradient_of(name).flat = array
    state = jax.tree.map(np.array, state)
    scalars, factors = advance(settings(max_norm), state.slots)
    arguments = state.weights | state.slots | {"factors": factors, "norm": np.zeros(1, np.float32)}
    program = Program(library, update_instructions(ops, settings(max_norm)), MemoryPlan(()))
    team = Team(library, devices, threads)
    run_on_team(program, team, lambda _: [arguments[name] for name in program.inputs])
    return StepState(state.weights, state.slots | scalars), arguments["norm"][0], ops


@each_setup
def test_it_matches_keras_over_several_steps(library, setup):
    update, expected = twin(setup[2])
    found, norms = expected, []
    for seed, size in enumerate([1e-3, 1, 0, 1e-2]):
        expected, expected_norm = update(expected, draw(size, seed))
        found, norm, _ = native(library, setup, found, draw(size, seed))
        norms.append(norm)
        np.testing.assert_allclose(norm, expected_norm, rtol=1e-5)
        for ours, theirs in zip(found, expected, strict=True):
            for name, array in theirs.items():
                limit = 2e-6 * np.abs(array).max()
                np.testing.assert_allclose(ours[name], array, rtol=0, atol=limit, err_msg=name)
    assert norms[0] < 1 < norms[1]  # One step is clipped, and one is not.


def test_devices_and_threads_change_no_bit(library):
    one, many = (native(library, (n, n, 1.0), twin(1.0)[1], draw(1))[:2] for n in (1, 3))
    jax.tree.map(np.testing.assert_array_equal, one, many)


@pytest.mark.parametrize("transposed", [False, True])
def test_it_leaves_the_new_weights_packed(library, transposed, monkeypatch):
    state, _, ops = native(library, (3, 2, 1.0), twin(1.0)[1], draw(1))
    monkeypatch.setattr("kjbert.kernels.recording.aligned_floats", lambda n: np.zeros(n, "f4"))
    kernel = WeightMatrix("packed/kernel", transposed)
    expected = InferenceOps(library, state.weights, "int8", 1).packed(kernel, "int8")
    assert (
        expected.view(np.uint8).any() and ops.packed(kernel, "int8").tobytes() == expected.tobytes()
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("spoiled", ["large/kernel", "norm/gamma"])
def test_a_gradient_that_is_not_finite_leaves_the_state_alone(library, spoiled, value):
    (update, first), gradient = twin(1.0), draw(1, 1)
    before, *_ = native(library, (3, 1, 1.0), first, draw(1))
    gradient[spoiled].flat[-1] = value
    for after, norm, *_ in (
        native(library, (3, 1, 1.0), before, gradient),
        update(before, gradient),
    ):
        assert not np.isfinite(norm)
        for name, array in (before.weights | before.slots).items():
            if name != "updates":
                np.testing.assert_array_equal((after.weights | after.slots)[name], array, name)


def test_a_device_that_cannot_allocate_releases_the_others(library):
    """Device 1 is told of an example whose attention would need 500 TB."""
    x, starts = np.zeros((1, 1 << 14), np.float32), Argument("starts", 1)
    how = {"heads": 1, "window": 0, "relative_arrays": 0, "salt": 0, "threshold": 0, "scale": 1}
    instructions = [
        Instruction("attention", [starts, starts, x, x, x, x, x], how),
        Instruction("barrier", []),
        Instruction("copy", [np.ones((1, 1), np.float32), passed := Buffer(1, 1)]),
    ]
    program, team = Program(library, instructions, MemoryPlan(instructions)), Team(library, 3, 2)
    slot, tables = np.zeros(1, np.float32), np.array([[0, 1], [0, 2**31 - 99], [0, 1]], np.int32)
    run_on_team(program, team, lambda device: [slot, tables[device]])
    assert program.plan.slots[passed] == 0 and not slot.any()
    with pytest.raises(MemoryError, match="out of memory"):
        team.check()
