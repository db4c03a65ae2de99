"""Takes each layer's gradient out of the backward pass as soon as that has made it."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from kjbert.runtime.mesh import AXIS, aligned
from kjbert.training.optimizers import WORD
from kjbert.training.step import Arrays

_LINE = 16  # floats: XLA reads an array in place only if it starts at a cache line


class Parcel:
    """Gradients that travel together. Each device adds its tiles' up in a vector of its own."""

    def __init__(self, weights: Arrays, devices: int) -> None:
        self.shapes = {name: array.shape for name, array in weights.items()}
        self._sizes = [array.size for array in weights.values()]
        *self._starts, size = np.cumsum([0, *(n + -n % _LINE for n in self._sizes)])
        self.vectors = [aligned(np.zeros(size, np.float32)) for _ in range(devices)]
        self.arrivals = threading.Semaphore(0)  # of tiles

    def arrays(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        places = zip(self.shapes.items(), self._starts, self._sizes, strict=True)
        return {name: vector[at : at + size].reshape(shape) for (name, shape), at, size in places}

    def receive(self, _context: Any, _results: Any, device: Any, tile: Any, given: Arrays) -> None:
        for name, total in self.arrays(self.vectors[np.asarray(device).item()]).items():
            if np.asarray(tile):
                total += np.asarray(given[name])
            else:
                total[...] = np.asarray(given[name])
        self.arrivals.release()


class Parcels:
    """In the order of the backward pass: the head, the layers from the last, the embeddings."""

    def __init__(self, weights: Arrays, devices: int) -> None:
        groups = itertools.groupby(sorted(weights, key=lambda name: (_turn(name), name)), _turn)
        self._parcels = [Parcel({n: weights[n] for n in names}, devices) for _, names in groups]
        self._abandoned = False

    def __iter__(self) -> Iterator[Parcel]:
        return iter(self._parcels)

    def deliver(self, tile: Any, gradient: Arrays) -> None:
        """Traced, on each device."""
        for parcel in self._parcels:
            send = buffer_callback(parcel.receive, (), has_side_effect=True)
            send(jax.lax.axis_index(AXIS), tile, {name: gradient[name] for name in parcel.shapes})

    def arriving(self, tiles: int) -> Iterator[Parcel]:
        """Each, once that many tiles are in it and its first vector has the sum of all."""
        for parcel in self._parcels:
            for _ in range(tiles):
                parcel.arrivals.acquire()
                if self._abandoned:
                    return
            total, *others = parcel.vectors
            for other in others:
                total += other
            yield parcel

    def abandon(self) -> None:
        """Ends `arriving`."""
        self._abandoned = True
        for parcel in self._parcels:
            parcel.arrivals.release()


def _turn(name: str) -> tuple[int, int]:
    part = name.partition("/")[0]
    if part == "embeddings":
        return 2, name == WORD
    return (1, -int(part.removeprefix("layer_"))) if part.startswith("layer_") else (0, 0)
