"""The sum over processes, with a thread for each, on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from kjbert.distributed.ring import Ring
from tests.hosts.processes import PATIENCE


def on_each(size, work):
    places, met = [None] * size, threading.Barrier(size, timeout=PATIENCE)

    def process(number):
        def exchange(place):
            places[number] = place
            met.wait()
            return places

        with closing(Ring(number, "127.0.0.1", exchange)) as ring:
            return work(ring, number)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(process, range(size)))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_get_the_same_sums_of_vectors_of_any_length(size):
    rng = np.random.default_rng(size)
    given = [rng.normal(size=(size, n)).astype(np.float32) for n in (0, 1, 2, 4, 7, 1_600_003)]

    def work(ring, number):
        own = [vectors[number].copy() for vectors in given]
        for vector in own:
            ring.sum(vector)
        return own

    first, *others = on_each(size, work)
    np.testing.assert_equal(others, [first] * (size - 1))
    for found, vectors in zip(first, given, strict=True):
        np.testing.assert_allclose(found, vectors.sum(0), atol=1e-5)


def test_a_process_that_leaves_is_an_error_for_the_others():
    def work(ring, number):
        if number:
            with pytest.raises(OSError):
                ring.sum(np.ones(9))
        return number

    assert on_each(3, work) == [0, 1, 2]
