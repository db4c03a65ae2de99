"""The native AdamW, with its own sum over devices, against Keras's."""

from functools import cache

import jax
import numpy as np
import pytest

from kjbert.config.settings import TrainingSettings
from kjbert.kernels.native import NativeOps
from kjbert.runtime.frameworks import import_keras
from kjbert.runtime.mesh import SPLIT, WHOLE, local_mesh, place
from kjbert.training.optimizers import KerasUpdate, NativeUpdate, keras_optimizer, slots_by_name
from kjbert.training.step import State, slot_spec

SHAPES = {
    "large/kernel": (6, 33203),  # each device's slice of the moments is over a part
    "heads/kernel": (12, 3, 5),
    "odd/kernel": (5, 7),  # no mesh divides it, so its moments are replicated
    "odd/bias": (37,),
    "norm/gamma": (1,),  # which leaves some devices nothing
}
# Devices, the largest norm, and the factor of the summed gradient.
each_setup = pytest.mark.parametrize("setup", [(1, 1, 1), (2, 0, 0.5), (3, 1, 1 / 3)], ids=str)


def settings(max_norm):
    return TrainingSettings(weight_decay=0.3, max_grad_norm=max_norm)


@cache
def twin(devices, max_norm, factor):
    """The compiled update, and the first state."""
    keras, rng = import_keras(), np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    optimizer = keras_optimizer(settings(max_norm))
    optimizer.build([keras.Variable(a, name=name.split("/")[1]) for name, a in weights.items()])
    slots = {k: np.asarray(v.value) for k, v in slots_by_name(optimizer, list(weights)).items()}
    slots["learning_rate"] = np.array(0.01, np.float32)
    update = KerasUpdate(optimizer, list(weights), list(slots), factor)
    return jax.jit(update), State(weights, slots)


@cache
def native(library, threads, devices, max_norm, factor):
    mesh = local_mesh(devices)
    ops = NativeOps(library=library, threads=threads)
    update = jax.jit(NativeUpdate(ops, mesh, settings(max_norm), factor), donate_argnums=0)

    def step(state, gradients, losses):
        weights = {k: place(v, mesh, WHOLE, True) for k, v in state.weights.items()}
        slots = {k: place(v, mesh, slot_spec(v.shape, mesh), True) for k, v in state.slots.items()}
        split = jax.tree.map(lambda array: place(array, mesh, SPLIT, False), (gradients, losses))
        return jax.tree.map(gathered, update(State(weights, slots), *split))

    return step


def gathered(array):
    """Reading an array takes one replica, and would miss a device that fell behind."""
    whole = np.array(array)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])
    return whole


def draw(devices, size, seed=0):
    """Each device's gradients and loss."""
    rng = np.random.default_rng(seed)
    arrays = {k: size * rng.standard_normal((devices, *s), np.float32) for k, s in SHAPES.items()}
    return arrays, np.ones(devices, np.float32)


def test_the_shapes_have_both_sharded_and_replicated_moments():
    for mesh in map(local_mesh, (2, 3)):
        assert [slot_spec(s, mesh) for s in SHAPES.values()] == [SPLIT] * 2 + [WHOLE] * 3


@each_setup
def test_it_matches_keras_over_several_steps(library, setup):
    update, expected = twin(*setup)
    found, norms = expected, []
    for seed, size in enumerate([1e-3, 1, 0, 1e-2]):
        given = draw(setup[0], size, seed)
        expected, expected_norm = update(expected, *given)
        found, norm = native(library, 1, *setup)(found, *given)
        norms.append(norm)
        np.testing.assert_allclose(norm, expected_norm, rtol=1e-5)
        for ours, theirs in zip(found, expected, strict=True):
            for name, array in theirs.items():
                limit = 2e-6 * np.abs(array).max()
                np.testing.assert_allclose(ours[name], array, rtol=0, atol=limit, err_msg=name)
    assert norms[0] < 1 < norms[1]  # one step is clipped, and one is not


@each_setup
def test_threads_change_no_bit(library, setup):
    given = twin(*setup)[1], *draw(setup[0], 1)
    one, three = (native(library, threads, *setup)(*given) for threads in (1, 3))
    jax.tree.map(np.testing.assert_array_equal, one, three)


@each_setup
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("spoiled", ["loss", "large/kernel", "norm/gamma"])
def test_what_is_not_finite_on_one_device_leaves_the_state_alone(library, setup, spoiled, value):
    (update, first), step = twin(*setup), native(library, 1, *setup)
    before, _ = step(first, *draw(setup[0], 1))
    gradients, losses = draw(setup[0], 1, 1)
    gradients.get(spoiled, losses).flat[-1] = value
    for after, norm in (step(before, gradients, losses), update(before, gradients, losses)):
        assert np.isfinite(norm) == (spoiled == "loss")
        for name, array in (before.weights | before.slots).items():
            if name != "updates":
                np.testing.assert_array_equal((after.weights | after.slots)[name], array, name)
