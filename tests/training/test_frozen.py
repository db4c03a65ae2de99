"""Frozen layers in the step, and the cache of their output."""

from dataclasses import replace

import numpy as np
import pytest

from kjbert.config.settings import TrainingSettings
from kjbert.inference.runners.native import NativeModel
from kjbert.inference.runners.xla import CompiledModel
from tests.steps import DROPPING, STILL, Run, assert_close, random_examples, use_small_micro_batches
from tests.toys import toy_architecture

EXAMPLES = random_examples(50)  # 5 steps an epoch
ALL_BYTES = 4 * STILL.hidden_size * len(EXAMPLES.token_ids)


def frozen_run(layers, arch=DROPPING, devices=2, budget=2 * ALL_BYTES, **settings):
    usual = {"max_steps": 15, "freeze_layers": layers or 0.1, "frozen_cache_gb": (budget + 1) / 1e9}
    return Run(EXAMPLES, arch, devices, **usual | settings)


@pytest.fixture
def computed(monkeypatch):
    """The examples that go through a forward program: in training, the frozen layers'."""
    seen = []

    def counting(runner_of):
        def counted_runner_of(*arguments, **keywords):
            run = runner_of(*arguments, **keywords)
            return lambda examples, indices: seen.extend(indices.tolist()) or run(examples, indices)

        return counted_runner_of

    for engine in (NativeModel, CompiledModel):
        monkeypatch.setattr(engine, "runner_of", counting(engine.runner_of))
    return seen


@pytest.mark.parametrize("layers", [0, 1, 2])
def test_frozen_weights_stay_and_the_losses_are_the_stock_backbones(layers):
    run, stock = (frozen_run(layers, STILL, weight_decay=0.4, pack=pack) for pack in (True, False))
    np.testing.assert_allclose(run.train(), stock.train(), atol=1e-5)
    frozen = ("embeddings/", *(f"layer_{i}/" for i in range(layers)))
    for one in (run, stock):
        kept = {name for name, w in one.weights().items() if (w == one.initial[name]).all()}
        assert kept == {name for name in one.initial if name.startswith(frozen)}
        assert not any(name.split("/", 1)[-1].startswith(frozen) for name in one.state.to_arrays())


def test_frozen_layers_drop_nothing():
    # This dropout is in the layers alone, not in the head.
    arch = replace(STILL, attention_probs_dropout_prob=0.5)
    undropped = frozen_run(2, STILL).train(1)
    for pack in (True, False):
        assert frozen_run(2, arch, pack=pack).train(1) == pytest.approx(undropped, abs=1e-6)
    assert frozen_run(1, arch).train(1) != pytest.approx(undropped, abs=1e-4)


@pytest.mark.parametrize(
    "path", [{"precision": "int8", "gradients": "sampled"}, {"kernels": "xla"}], ids=str
)
def test_the_budget_changes_the_work_but_no_bit_of_the_result(computed, path):
    results, counts = [], []
    for budget in (ALL_BYTES, ALL_BYTES // 2, 0):
        computed.clear()
        run = frozen_run(1, budget=budget, **path)
        results.append((run.train(), run.weights()))
        counts.append(len(computed))
        assert sum(output.nbytes for output in run.learner.frozen_outputs._cache.values()) <= budget
    assert counts[0] == 50 < counts[1] < counts[2] == 150
    for losses, weights in results[1:]:
        assert losses == results[0][0]
        assert_close(weights, results[0][1], atol=0)


def test_a_single_epoch_keeps_nothing(computed):
    run = frozen_run(2, max_steps=5)
    run.train()
    assert sorted(computed) == list(range(50)) and not run.learner.frozen_outputs._cache


def test_other_devices_and_micro_batches_and_a_resume_give_the_same_losses(monkeypatch):
    first = frozen_run(1)
    start, saved = first.train(7), (7, first.arrays())
    rest = first.train()
    assert frozen_run(1, saved=saved).train() == rest
    use_small_micro_batches(monkeypatch)
    np.testing.assert_allclose(frozen_run(1, devices=3).train(), start + rest, atol=1e-5)


@pytest.mark.parametrize(
    ("asked", "depth", "blocks"),
    [
        (0, 12, 0),
        (1, 12, 2),
        (12, 12, 13),
        (0.5, 12, 7),
        (0.67, 6, 5),
        (0.29, 100, 30),
        (0.4, 2, 1),
    ],
)
def test_a_count_or_a_share_of_the_layers(asked, depth, blocks):
    arch = toy_architecture(num_hidden_layers=depth)
    assert TrainingSettings(freeze_layers=asked).frozen_blocks(arch) == blocks
