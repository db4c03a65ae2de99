import numpy as np
import pytest

from kjbert.data.examples import Examples
from kjbert.data.packing import balance
from kjbert.model.spec import Architecture
from kjbert.tasks import SingleLabel
from kjbert.training.batches import BatchLayout, make_batch

BASE = Architecture(30522, 768, 12, 12, 3072)


def examples_of(lengths):
    ids, labels = np.arange(lengths.sum(), dtype=np.int32), np.arange(len(lengths))
    return Examples(ids, (ids % 2).astype(np.int8), np.append(0, np.cumsum(lengths)), labels)


@pytest.mark.parametrize("seed", range(60))
def test_every_example_lies_whole_in_one_tile_of_the_planned_capacity(seed):
    rng = np.random.default_rng(seed)
    longest, count = int(rng.choice([2, 9, 47, 128, 300, 3000])), int(rng.choice([1, 3, 32, 200]))
    lengths = np.clip(rng.exponential(longest / 3, count).astype(int), 2, longest)
    examples, devices = examples_of(lengths), int(rng.integers(1, 9))
    task, engine = (
        SingleLabel(("a", "b"), truncation="windows"),
        ("native", "xla", "stock")[seed % 3],
    )
    sizes = {"tokens": lengths.sum(), "examples": count, "longest": lengths.max()}
    layout = BatchLayout.plan(BASE, task, engine, devices, **sizes)
    batch, owners = make_batch(examples, np.arange(count), layout, slice(None), 0, 1, 1.0)
    assert sorted(owners[owners >= 0]) == list(range(count))
    np.testing.assert_array_equal(batch.targets.labels[owners >= 0], owners[owners >= 0])
    for number, own in enumerate(owners):
        tiles, expected = layout.tile.tile_of(batch.tiles[:, number]), examples.take(own[own >= 0])
        real = np.arange(layout.tile.tokens) < tiles.starts[:, -1:]
        np.testing.assert_array_equal(tiles.token_ids[real], expected.token_ids)
        np.testing.assert_array_equal(tiles.segments[real], expected.segment_ids)
        positions = np.arange(real.sum()) - expected.offsets[:-1].repeat(expected.lengths)
        np.testing.assert_array_equal(tiles.positions[real], positions % 128)
        assert real.sum() <= layout.whole.tokens and (
            number < batch.micro_batches or not real.any()
        )


def test_shares_differ_by_few_tokens():
    lengths = np.random.default_rng(0).integers(10, 128, 32)
    tokens = [lengths[share].sum() for share in balance(np.arange(32), lengths, 4)]
    assert max(tokens) - min(tokens) < 20


def test_micro_batches_depend_neither_on_the_batchs_size_nor_on_the_devices():
    large, huge = (
        BatchLayout.plan(BASE, None, "native", devices, tokens=70 * n, examples=n, longest=128)
        for n, devices in ((256, 1), (4096, 8))
    )
    assert large.whole.tokens == huge.whole.tokens < 2000
    assert huge.micro_batches > 8 * large.micro_batches
