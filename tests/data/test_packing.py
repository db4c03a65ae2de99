import numpy as np
import pytest

from kjbert.data.capacity import plan_capacity
from kjbert.data.examples import Examples
from kjbert.data.packing import balance, lay_out
from kjbert.spec import Architecture

BASE = Architecture(30522, 768, 12, 12, 3072)


def examples_of(lengths):
    ids = np.arange(lengths.sum(), dtype=np.int32)
    return Examples(ids, (ids % 2).astype(np.int8), np.append(0, np.cumsum(lengths)))


@pytest.mark.parametrize("seed", range(25))
def test_every_example_lies_whole_in_one_tile_of_the_planned_capacity(seed):
    rng = np.random.default_rng(seed)
    longest, count = int(rng.choice([2, 9, 47, 128, 300, 512])), int(rng.choice([1, 3, 32, 700]))
    lengths = np.clip(rng.exponential(longest / 3, count).astype(int), 2, longest)
    examples, devices = examples_of(lengths), int(rng.integers(1, 5))
    shares = balance(np.arange(count), lengths, devices)
    tokens = int(min(lengths.sum(), lengths.sum() // devices + longest))
    capacity = plan_capacity(BASE, tokens, -(-count // devices), longest, seed % 3 > 0)
    tile, places = lay_out(examples, shares, capacity)
    assert sorted(places[places >= 0]) == list(range(count))
    assert tile.tokens.sum() == lengths.sum()
    for device, number, n in np.argwhere(places >= 0):
        index, own = places[device, number, n], slice(*tile.starts[device, number, n : n + 2])
        ids = np.arange(*examples.offsets[index : index + 2])
        assert list(tile.token_ids[device, number, own]) == list(ids)
        assert list(tile.segments[device, number, own]) == list(ids % 2)
        assert list(tile.positions[device, number, own]) == list(range(len(ids)))


def test_shares_differ_by_few_tokens():
    lengths = np.random.default_rng(0).integers(10, 128, 32)
    tokens = [lengths[share].sum() for share in balance(np.arange(32), lengths, 4)]
    assert max(tokens) - min(tokens) < 20


def test_tiles_do_not_grow_with_the_batch():
    large, huge = (plan_capacity(BASE, 70 * count, count, 128) for count in (256, 4096))
    assert large.tokens == huge.tokens <= 4096
    assert huge.tiles > 8 * large.tiles
