"""Dropout whose masks come from a hash of counters, and not from a generator with a state.

A mask is a function of seed, step, example, position, layer, site and feature, and of nothing else.
So it does not depend on where an example lands in a tile or on which device, and the backward pass
computes it again instead of storing it. `kernels/c/random.h` has the same hash.
"""

from typing import Any, NamedTuple

import numpy as np

# A NumPy or JAX array: the hash runs on the host and inside compiled programs alike.
Array = Any

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio, which spreads consecutive numbers


class Dropout(NamedTuple):
    """The dropout at one place in the model. The default drops nothing."""

    salt: int = 0  # makes the mask differ from those of other places
    threshold: int = 0  # An element is dropped if its hash is below this.
    scale: float = 1.0  # the factor for the elements that are kept

    @classmethod
    def at(cls, place: int, rate: float) -> "Dropout":
        """Return a dropout of that rate. `place` must be unique within the model."""
        salt = mix(np.array([place], np.uint32) * _GOLDEN)
        return cls(int(salt[0]), int(rate * 2.0**32), 1 / (1 - rate))

    def keeps(self, keys: Array, features: Array) -> Array:
        """Return the mask of kept elements, from uint32 token keys and feature indices."""
        rows = mix(keys ^ np.uint32(self.salt))
        return _scramble(rows + features * _GOLDEN) >= np.uint32(self.threshold)


def _scramble(x: Array) -> Array:
    """Apply the "lowbias32" hash without its last shift, which only improves the low bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def mix(x: Array) -> Array:
    """Hash each element of a uint32 array."""
    x = _scramble(x)
    return x ^ (x >> 16)


def token_keys(seed: int, step: int, examples: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return each token's uint32 key, from its example's index in the data and its position."""
    key = np.zeros(1, np.uint32)
    for word in (seed & 0xFFFFFFFF, seed >> 32, step, examples, positions):
        key = mix(key + _GOLDEN + np.asarray(word).astype(np.uint32) * _GOLDEN)
    return key
