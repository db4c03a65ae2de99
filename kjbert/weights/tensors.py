"""Reads and writes the files that hold a model's arrays: safetensors, and Keras's HDF5."""

import errno
import io
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kjbert.errors import InputError


@dataclass(frozen=True)
class Tensor:
    """A tensor in a file, whose values are read only when `read` is called."""

    key: str  # its name in the file
    shape: tuple[int, ...]  # as stored
    read: Callable[[], np.ndarray]
    transposed: bool = False  # whether it is a kernel stored as [outputs, inputs]

    def part(self, number: int, count: int) -> "Tensor":
        """Split the tensor's rows into `count` equal parts, and return the one with that `number`.

        A tensor that does not divide is returned whole, so that the check of its shape reports it.
        """
        if count == 1 or not self.shape or self.shape[0] % count:
            return self
        shape = self.shape[0] // count, *self.shape[1:]
        return replace(self, shape=shape, read=lambda: np.split(self.read(), count)[number])

    def as_float32(self, origin: str) -> np.ndarray:
        """Read and check the values, and undo `transposed`. `origin` names the model in errors."""
        value, subject = self.read(), f"{origin}: tensor {self.key}"
        if value.dtype.kind != "f" and value.dtype.name != "bfloat16":
            raise InputError(f"{subject} holds {value.dtype}. Use a model that is not quantized.")
        value = np.require(transpose(value) if self.transposed else value, np.float32, ["C", "W"])
        if not np.isfinite(value).all():
            raise InputError(f"{subject} holds values that are not finite. Use another checkpoint.")
        return value


def transpose(matrix: np.ndarray) -> np.ndarray:
    """Return a transposed copy. Strips that stay in the cache make it thrice as fast as NumPy's."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 128):
        result[:, start : start + 128] = matrix[start : start + 128].T
    return result


def open_safetensors(path: Path) -> dict[str, Tensor]:
    """List the tensors of a safetensors file by their keys."""
    from safetensors import SafetensorError, safe_open

    def read(key: str, dtype: str) -> np.ndarray:
        if dtype.startswith(("F8", "F6", "F4")):
            raise InputError(f"{path}: tensor {key} holds {dtype}. Use an unquantized model.")
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401 (teaches NumPy the type)
        # Opened for each tensor, so that the mapped file does not stay in memory.
        with safe_open(path, framework="numpy") as file:
            return file.get_tensor(key)

    try:
        with safe_open(path, framework="numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: Tensor(key, tuple(part.get_shape()), partial(read, key, part.get_dtype()))
                for key, part in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Copy or download it again; "
            "in a Git clone, run git lfs pull."
        ) from None


def save_safetensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    """Write a safetensors file. A failed write, as on a full disk, raises OSError."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path.touch()
    mode = path.stat().st_mode
    contiguous = {name: np.ascontiguousarray(value) for name, value in tensors.items()}
    try:
        save_file(contiguous, path, metadata={"format": "pt"})  # transformers asks for this mark
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number), str(path)) from error
    path.chmod(mode)  # safetensors makes its files private, which a server could not read


def open_h5(path: Path) -> dict[str, Tensor]:
    """List the datasets of an HDF5 file by their keys."""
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
    """Write an HDF5 file. A failed write, as on a full disk, raises OSError."""
    import h5py

    with _DeferringFile(path, "w+") as raw, h5py.File(raw, "w") as file:
        for key, value in arrays.items():
            file[key] = value
    if raw.error:
        raise OSError(raw.error.errno, raw.error.strerror, str(path))


class _DeferringFile(io.FileIO):
    """Records a failed write in `error` and hides it from HDF5, which would crash the process."""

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
