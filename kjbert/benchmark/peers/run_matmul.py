"""Multiply two float32 matrices over and over, in PyTorch or XLA, and report each product."""

import itertools
from collections.abc import Callable

import numpy as np
from peer_job import ProgressFile, read_job


def _torch_product(a: np.ndarray, b: np.ndarray, threads: int) -> Callable[[], object]:
    import torch

    torch.set_num_threads(threads)
    left, right = torch.from_numpy(a).clone(), torch.from_numpy(b).clone()
    out = left @ right
    return lambda: torch.mm(left, right, out=out)


def _xla_product(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    import jax

    left, right = jax.device_put(a), jax.device_put(b)
    # The last result is donated, so that page faults of a new one are not timed.
    multiply = jax.jit(lambda x, y, old: x @ y, donate_argnums=2, keep_unused=True)
    out = left @ right

    def product() -> None:
        nonlocal out
        out = multiply(left, right, out).block_until_ready()

    return product


def _main() -> None:
    job = read_job()
    rows, inner, columns = job["shape"]
    random = np.random.default_rng(0)
    a = random.standard_normal((rows, inner), np.float32)
    b = random.standard_normal((inner, columns), np.float32)
    product = (
        _xla_product(a, b) if job["library"] == "xla" else _torch_product(a, b, job["threads"])
    )
    progress = ProgressFile(job["progress"])
    for step in itertools.count(1):
        product()
        progress.write(step=step, tokens=1)


if __name__ == "__main__":
    _main()
