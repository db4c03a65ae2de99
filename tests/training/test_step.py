"""How a batch is shared out changes no result."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from kjbert.errors import RunError
from tests.steps import DROPPING, Run, assert_close, random_examples, use_small_tiles

EXAMPLES = random_examples(50)  # in batches of 12, the last has 2
TOLERANCES = {"float32": 1e-5, "int16": 1e-3}


def trained(devices, arch=DROPPING, **settings):
    """The losses and the weights of 12 steps with dropout."""
    run = Run(EXAMPLES, arch, devices, max_steps=12, **settings)
    return run.train(), run.weights()


@cache
def on_one_device(precision):
    return trained(1, precision=precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("devices", [2, 3, 8])
def test_any_number_of_devices_gives_the_same_losses_with_dropout(devices, precision):
    losses, _ = trained(devices, precision=precision, scale_loss=devices == 3)
    np.testing.assert_allclose(
        losses, on_one_device(precision)[0], atol=TOLERANCES[precision], rtol=0
    )


def test_the_twins_drop_the_same_elements():
    np.testing.assert_allclose(trained(3, kernels="xla")[0], on_one_device("float32")[0], atol=1e-5)


def test_the_stock_backbones_dropout_does_not_depend_on_devices():
    arch = replace(DROPPING, num_hidden_layers=1)
    losses = trained(1, arch, pack=False)[0]
    np.testing.assert_allclose(trained(3, arch, pack=False)[0], losses, atol=1e-5)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_several_tiles_a_device_equal_one(monkeypatch, precision):
    expected, _ = on_one_device(precision)
    use_small_tiles(monkeypatch)
    run = Run(EXAMPLES, DROPPING, max_steps=12, precision=precision)
    assert np.count_nonzero(run.batches.make(1).batch.tiles.tokens, axis=1).min() > 1
    np.testing.assert_allclose(run.train(), expected, atol=TOLERANCES[precision], rtol=0)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_threads_change_no_bit(precision):
    np.testing.assert_equal(trained(1, threads=3, precision=precision), on_one_device(precision))


def test_an_epoch_shows_every_example_once_in_a_new_order():
    batches = Run(EXAMPLES, devices=3).batches
    places = [batches.make(step).places for step in range(1, 11)]
    first, second = (np.concatenate([p[p >= 0] for p in five]) for five in (places[:5], places[5:]))
    assert sorted(first) == sorted(second) == list(range(50))
    assert set(first[:12]) != set(second[:12])


@pytest.mark.parametrize(
    ("optimizer", "devices", "tolerance"), [("adamw", 3, 1e-5), ("nadam", 2, 0)]
)
def test_a_checkpoints_arrays_resume(optimizer, devices, tolerance):
    first = Run(EXAMPLES, DROPPING, 2, max_steps=30, optimizer=optimizer)
    first.train(24)
    saved = 24, first.state.to_arrays()
    second = Run(EXAMPLES, DROPPING, devices, saved=saved, max_steps=30, optimizer=optimizer)
    np.testing.assert_allclose(second.train(), first.train(), atol=tolerance, rtol=0)


def test_the_moments_are_sharded_and_the_weights_are_updated_in_place():
    run, name = Run(EXAMPLES, devices=3), "layer_0/intermediate/kernel"

    def places():
        shards = run.state.values.weights[name].addressable_shards
        return [shard.data.unsafe_buffer_pointer() for shard in shards]

    run.train(2)
    before = places()
    run.train(1)
    assert places() == before
    shards = run.state.values.slots[f"first_moment/{name}"].addressable_shards
    assert [shard.data.shape for shard in shards] == [(7, 37)] * 3


@pytest.mark.parametrize("settings", [{"precision": "int16"}, {"optimizer": "adamax"}], ids=str)
def test_a_nan_stops_the_run_and_leaves_the_state_whole(settings):
    run = Run(EXAMPLES, **settings)
    run.train(2)
    before, drawn = run.state.to_arrays(), run.batches.make(3)
    drawn.batch.shares[1, 0, 0] = np.nan
    with pytest.raises(RunError, match="loss is not finite at step 3"):
        run.learner.train(drawn, 1e-3)
    assert run.state.step == 2
    assert_close(run.state.to_arrays(), before, atol=0)

    kernel = run.initial["layer_0/intermediate/kernel"].copy()
    kernel[5, 36] = np.nan
    run.state.load(run.initial | {"layer_0/intermediate/kernel": kernel})
    with pytest.raises(RunError, match="loss is not finite"):
        run.train(1)
