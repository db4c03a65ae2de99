"""The step of several processes, beside a second process that has nothing to add."""

import numpy as np
import pytest

from kjbert.distributed.group import ProcessGroup
from tests.steps import DROPPING, Run, random_examples, use_small_micro_batches

EXAMPLES = random_examples(26)  # In batches of 24, the last leaves one of three devices idle.
USUAL = {"max_steps": 6, "train_batch_size": 24}


class Pair(ProcessGroup):
    size = 2


@pytest.mark.parametrize("path", [{"gradients": "sampled"}, {"kernels": "xla"}], ids=str)
def test_micro_batches_and_an_idle_device_give_the_losses_of_one_process(monkeypatch, path):
    use_small_micro_batches(monkeypatch)
    expected = Run(EXAMPLES, DROPPING, devices=1, **USUAL, **path).train()
    run = Run(EXAMPLES, DROPPING, devices=3, group=Pair(), **USUAL, **path)
    assert run.batches.make(1).batch.micro_batches > 1
    np.testing.assert_allclose(run.train(), expected, atol=1e-5, rtol=0)


def test_each_part_of_the_gradient_is_summed_once_it_is_complete_and_from_the_last_layer_on():
    sent = []

    class Noting(Pair):
        def sum(self, array):
            sent.append((array, array.copy()))
            return array

    run = Run(EXAMPLES, group=Noting())
    run.train(1)
    ops = run.learner.step.gradient.ops
    parts = [(part, then) for part, then in sent if np.shares_memory(part, ops.gradient)]
    assert all((part == then).all() for part, then in parts)

    def turn(name):
        (number,) = (
            n for n, (a, _) in enumerate(parts) if np.shares_memory(a, ops.gradient_of(name))
        )
        return number

    turns = {name: turn(name) for name in ops.gradient_slices if name != "embeddings/word"}
    assert turns["layer_1/output/kernel"] < turns["layer_0/query/kernel"]


def test_a_pass_that_fails_ends_the_step():
    def failing(*_):
        raise MemoryError("no room")

    run = Run(EXAMPLES, devices=1, group=Pair())
    run.learner.step._backward = failing
    with pytest.raises(MemoryError, match="no room"):
        run.train(1)
