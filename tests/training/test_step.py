"""How a batch is shared out changes no result."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from kjbert.errors import RunError
from tests.steps import DROPPING, STILL, Run, assert_close, random_examples, use_small_micro_batches

EXAMPLES = random_examples(50)  # in batches of 12, the last has 2
ARITHMETIC = {
    "default": {"precision": "int8", "gradients": "sampled"},
    "int16": {"precision": "int16"},
    "float32": {},
}


def trained(devices, arch=DROPPING, **settings):
    """The losses and the weights of 12 steps with dropout."""
    run = Run(EXAMPLES, arch, devices, max_steps=12, **settings)
    return run.train(), run.weights()


@cache
def on_one_device(arithmetic):
    return trained(1, **ARITHMETIC[arithmetic])


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
@pytest.mark.parametrize(("devices", "threads"), [(1, 3), (2, 1), (3, 2), (8, 1)])
def test_devices_and_threads_change_no_bit(devices, threads, arithmetic):
    found = trained(devices, threads=threads, **ARITHMETIC[arithmetic])
    np.testing.assert_equal(found, on_one_device(arithmetic))


def test_the_mean_of_many_sampled_gradients_is_the_exact_one():
    """Without dropout, steps at a rate of 0 on all the examples differ only in what they sample."""
    examples, steps = replace(EXAMPLES, weights=np.geomspace(0.1, 3, 50, dtype=np.float32)), 400

    def gradients(kind, count):
        run = Run(examples, STILL, gradients=kind, train_batch_size=50, max_steps=steps)
        for step in range(1, count + 1):
            run.learner.train(run.batches.make(step), 0.0)
            yield run.learner.step.gradient.ops.gradient.copy()
        shares.append(run.state.kept_shares())

    shares = []
    (exact,) = gradients("exact", 1)
    sampled = np.array(list(gradients("sampled", steps)))
    assert set(shares[0].values()) == {1} and max(shares[1].values()) < 0.7
    noise = np.linalg.norm(sampled.std(0))
    assert noise > 0.1 * np.linalg.norm(exact)
    assert np.linalg.norm(sampled.mean(0) - exact) < 1.5 * noise / steps**0.5


def test_the_twins_drop_the_same_elements():
    np.testing.assert_allclose(trained(3, kernels="xla")[0], on_one_device("float32")[0], atol=1e-5)


def test_the_stock_backbones_dropout_does_not_depend_on_devices():
    arch = replace(DROPPING, num_hidden_layers=1)
    losses = trained(1, arch, pack=False)[0]
    np.testing.assert_allclose(trained(3, arch, pack=False)[0], losses, atol=1e-5)


@pytest.mark.parametrize("path", [{}, {"kernels": "xla"}], ids=str)
def test_several_micro_batches_equal_one(monkeypatch, path):
    expected, _ = on_one_device("float32")
    use_small_micro_batches(monkeypatch)
    run = Run(EXAMPLES, DROPPING, max_steps=12, **path)
    assert run.batches.make(1).batch.micro_batches > 1
    np.testing.assert_allclose(run.train(), expected, atol=1e-5, rtol=0)


def test_with_several_micro_batches_too_the_devices_change_no_bit(monkeypatch):
    use_small_micro_batches(monkeypatch)
    np.testing.assert_equal(*(trained(devices, **ARITHMETIC["default"]) for devices in (1, 3)))


def test_an_epoch_shows_every_example_once_in_a_new_order():
    batches = Run(EXAMPLES, devices=3).batches
    places = [batches.make(step).owners for step in range(1, 11)]
    first, second = (np.concatenate([p[p >= 0] for p in five]) for five in (places[:5], places[5:]))
    assert sorted(first) == sorted(second) == list(range(50))
    assert set(first[:12]) != set(second[:12])


def test_int8_backward_has_the_loss_of_int16_and_nearly_its_gradient():
    def first_step(precision):
        run = Run(EXAMPLES, DROPPING, precision=precision)
        return run.train(1), run.learner.step.gradient.ops.gradient

    (loss, gradient), (exact_loss, exact) = first_step("int8_backward"), first_step("int16")
    assert loss == exact_loss
    assert 0 < np.linalg.norm(gradient - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("optimizer", "precision"), [("adamw", "int8"), ("nadam", "int8_backward")]
)
def test_a_checkpoints_arrays_resume_to_the_bit_on_other_devices(optimizer, precision):
    settings = {"max_steps": 30, "optimizer": optimizer, "precision": precision}
    settings["gradients"] = "sampled"
    first = Run(EXAMPLES, DROPPING, 2, **settings)
    first.train(24)
    second = Run(EXAMPLES, DROPPING, 3, saved=(24, first.arrays()), **settings)
    assert second.train() == first.train()
    np.testing.assert_equal(second.arrays(), first.arrays())


def test_the_keras_variables_are_the_one_copy_that_the_step_updates():
    run, name = Run(EXAMPLES, devices=3), "layer_0/intermediate/kernel"
    run.train(2)
    variable = run.learner.keras_model().variables_by_name()[name]
    assert (
        len({shard.data.unsafe_buffer_pointer() for shard in variable.value.addressable_shards})
        == 1
    )
    np.testing.assert_array_equal(variable.numpy(), run.weights()[name])
    assert (variable.numpy() != run.initial[name]).all()


@pytest.mark.parametrize("settings", [ARITHMETIC["default"], {"kernels": "xla"}], ids=str)
def test_a_nan_stops_the_run_and_leaves_the_state_whole(settings):
    run = Run(EXAMPLES, **settings)
    run.train(2)
    before, batch = run.arrays(), run.batches.make(3)
    batch.batch.targets.weights[0, 1] = np.nan
    with pytest.raises(RunError, match="loss is not finite at step 3"):
        run.learner.train(batch, 1e-3)
    assert run.state.step == 2
    assert_close(run.arrays(), before, atol=0)

    kernel = run.initial["layer_0/intermediate/kernel"].copy()
    kernel[5, 36] = np.nan
    run.learner.load(run.initial | {"layer_0/intermediate/kernel": kernel})
    with pytest.raises(RunError, match="loss is not finite"):
        run.train(1)
