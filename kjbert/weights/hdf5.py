"""Reads and writes the arrays of a Keras `.weights.h5` file."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kjbert.errors import InputError
from kjbert.weights.stored import Tensor


def open_h5(path: Path) -> dict[str, Tensor]:
    """List the datasets of a file under their own names."""
    import h5py

    def damaged(error: Exception) -> InputError:
        return InputError(f"{path} is not a whole HDF5 file ({error}). Copy the preset again.")

    def read(key: str) -> np.ndarray:
        import ml_dtypes

        try:
            with h5py.File(path, "r", locking=False) as file:
                value, dtype = file[key][()], file[key].attrs.get("dtype")
        except OSError as error:
            raise damaged(error) from None
        # HDF5 has no such type, so Keras stores opaque bytes.
        return value.view(ml_dtypes.bfloat16) if dtype == "bfloat16" else value

    tensors = {}

    def visit(key: str, item: Any) -> None:
        # Visiting follows no links; these two are the other ways to point at a foreign file.
        if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
            tensors[key] = Tensor(key, tuple(item.shape), partial(read, key))

    try:
        with h5py.File(path, "r", locking=False) as file:
            file.visititems(visit)
    except (OSError, RuntimeError, KeyError) as error:
        raise damaged(error) from None
    return tensors


def save_h5(arrays: dict[str, np.ndarray], path: Path) -> None:
    import h5py

    with _DeferringFile(path, "w+") as raw, h5py.File(raw, "w") as file:
        for key, value in arrays.items():
            file[key] = value
    if raw.error:
        raise OSError(raw.error.errno, raw.error.strerror, str(path))


class _DeferringFile(io.FileIO):
    """Keeps a failed write, as on a full disk, from HDF5, which would crash the process."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0
