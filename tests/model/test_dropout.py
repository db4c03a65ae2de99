import itertools

import numpy as np
import pytest

from kjbert.model.dropout import Dropout, token_keys

FEATURES = np.arange(256, dtype=np.uint32)


def mask(seed=0, step=1, first=0, place=13, head=0, rate=0.5):
    """[examples, positions, features]"""
    keys = token_keys(seed, step, first + np.arange(16)[:, None], np.arange(64))
    return Dropout.at(place, rate).keeps(keys[..., None], FEATURES + np.uint32(head << 20))


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.9])
def test_the_share_dropped_is_the_rate(rate):
    dropped = ~mask(rate=rate)
    deviation = np.sqrt(rate * (1 - rate))
    assert dropped.mean() == pytest.approx(rate, abs=4 * deviation / 512)
    assert np.abs(dropped.mean((0, 1)) - rate).max() <= 4.5 * deviation / 32
    assert np.abs(dropped.mean(2) - rate).max() <= 4.5 * deviation / 16


def test_masks_are_independent_across_all_that_keys_them():
    masks = [mask(seed=1), mask(seed=1 << 32), mask(step=2), mask(seed=1, step=0), mask(first=16)]
    masks += [mask(place=place) for place in range(5, 20)]
    masks += [mask(head=head) for head in (1, 2, 11)]
    # 262,144 independent elements have a correlation with a deviation of 0.002.
    assert max(correlation(a, b) for a, b in itertools.combinations(masks, 2)) < 0.009


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_neighbours_are_independent(axis):
    kept = mask()
    assert max(correlation(kept, np.roll(kept, shift, axis)) for shift in (1, 2, 3, 4, 7)) < 0.009
