"""Dropout from a counter hash.

A mask is a function of seed, step, example, position, layer, site and feature, and of nothing else.
So it does not depend on where an example lands in a tile or on which device, and the backward pass
computes it again instead of storing it. `c/random.h` has the same hash.
"""

from typing import Any, NamedTuple

import numpy as np

# A NumPy or JAX array: the hash runs on the host and inside compiled programs alike.
Array = Any

_GOLDEN = np.uint32(0x9E3779B9)


class Dropout(NamedTuple):
    """At one site of one layer. The default drops nothing."""

    salt: int = 0
    threshold: int = 0  # a hash below it drops
    scale: float = 1.0

    @classmethod
    def at(cls, place: int, rate: float) -> "Dropout":
        """`place` is a number that no other dropout of the model has."""
        salt = mix(np.array([place], np.uint32) * _GOLDEN)
        return cls(int(salt[0]), int(rate * 2.0**32), 1 / (1 - rate))

    def keeps(self, keys: Array, features: Array) -> Array:
        """Whether each element is kept. `keys` and `features` are uint32, and broadcast."""
        rows = mix(keys ^ np.uint32(self.salt))
        return _scramble(rows + features * _GOLDEN) >= np.uint32(self.threshold)


def _scramble(x: Array) -> Array:
    """The "lowbias32" integer hash without its last shift, which only improves the low bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def mix(x: Array) -> Array:
    x = _scramble(x)
    return x ^ (x >> 16)


def token_keys(seed: int, step: int, examples: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A uint32 for each token, from its example's index in the training set and its position."""
    key = np.zeros(1, np.uint32)
    for word in (seed & 0xFFFFFFFF, seed >> 32, step, examples, positions):
        key = mix(key + _GOLDEN + np.asarray(word).astype(np.uint32) * _GOLDEN)
    return key
