"""The step of several processes, beside a second process that has nothing to add."""

import numpy as np
import pytest

from kjbert.distributed.group import ProcessGroup
from kjbert.training.parcels import Parcel
from tests.steps import DROPPING, Run, random_examples, use_small_tiles

EXAMPLES = random_examples(26)  # in batches of 24, the last leaves one of three devices idle


class Pair(ProcessGroup):
    size = 2


def test_several_tiles_and_an_idle_device_give_the_losses_of_one_process(monkeypatch):
    expected = Run(EXAMPLES, DROPPING, devices=1, max_steps=6, train_batch_size=24).train()
    use_small_tiles(monkeypatch)
    run = Run(EXAMPLES, DROPPING, devices=3, group=Pair(), max_steps=6, train_batch_size=24)
    tiles = [np.count_nonzero(run.batches.make(n).batch.tiles.tokens, axis=1) for n in (1, 2)]
    assert tiles[0].max() > 1 and tiles[1].min() == 0
    np.testing.assert_allclose(run.train(), expected, atol=1e-5, rtol=0)


def test_gradients_leave_in_the_order_of_the_backward_pass(monkeypatch):
    receive, parts = Parcel.receive, []

    def noting(parcel, *given):
        parts.append(next(iter(parcel.shapes)).partition("/")[0])
        receive(parcel, *given)

    monkeypatch.setattr(Parcel, "receive", noting)
    Run(EXAMPLES, devices=1, group=Pair()).train(1)
    assert parts.index("layer_1") < parts.index("layer_0") < parts.index("embeddings")


def test_a_pass_that_fails_ends_the_step(monkeypatch):
    def failing(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(Parcel, "receive", failing)
    with pytest.raises(Exception, match="no room"):
        Run(EXAMPLES, devices=1, group=Pair()).train(1)
