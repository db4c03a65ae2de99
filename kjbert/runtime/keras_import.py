"""Imports Keras and KerasNLP on JAX, without the slow optional packages that they would load."""

import functools
import importlib
import mmap
import os
import sys
from types import ModuleType

from kjbert.errors import InputError
from kjbert.extras import IMPORT_LOCK
from kjbert.runtime.planning.memory import process_limits, reserve_blas_buffer

_BLAS_BYTES = 96 << 20  # less than importing Keras takes, so the test refuses no job that fits
# Keras and KerasNLP load these wherever they find them, though BERT needs none.
_optional = ["tensorflow"]


def skip_optional_imports() -> None:
    """Also hide pandas and scikit-learn from Keras. Call it only where no user code will run."""
    _optional.extend(["pandas", "sklearn"])


def import_keras() -> ModuleType:
    """Import and return Keras on the JAX backend."""
    with IMPORT_LOCK:
        if "keras" not in sys.modules:
            os.environ["KERAS_BACKEND"] = "jax"
            _load_blas()
        keras = _import_without_optional("keras")
    if keras.backend.backend() != "jax":
        raise InputError(
            f"Keras is already running on {keras.backend.backend()}, and kjbert needs JAX. "
            "Set KERAS_BACKEND=jax before Keras is imported."
        )
    return keras


def import_keras_nlp() -> ModuleType:
    """Import and return KerasNLP on the JAX backend."""
    import_keras()
    with IMPORT_LOCK:
        return _import_without_optional("keras_nlp")


def _load_blas() -> None:
    """Load SciPy's OpenBLAS now, to get an error where Keras's import would hang for memory."""
    if process_limits():
        mmap.mmap(-1, _BLAS_BYTES, mmap.MAP_PRIVATE).close()
        blas = importlib.import_module("scipy.linalg.blas")
        reserve_blas_buffer(functools.partial(blas.dgemm, 1.0))


def _import_without_optional(name: str) -> ModuleType:
    hidden = [] if name in sys.modules else [n for n in _optional if n not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    finally:
        for module in hidden:
            del sys.modules[module]
