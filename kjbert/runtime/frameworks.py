"""The one place where Keras and KerasNLP are first imported."""

import importlib
import mmap
import os
import sys
from types import ModuleType

from kjbert.errors import InputError
from kjbert.extras import IMPORT_LOCK
from kjbert.runtime.shortage import process_limits

_BLAS_BYTES = 96 << 20  # less than Keras takes in all


def import_keras() -> ModuleType:
    """Import Keras on JAX."""
    with IMPORT_LOCK:
        if "keras" not in sys.modules:
            os.environ["KERAS_BACKEND"] = "jax"
            _load_blas()
        keras = _import_without_tensorflow("keras")
    if keras.backend.backend() != "jax":
        raise InputError(
            f"Keras is already running on {keras.backend.backend()}, and kjbert needs JAX. "
            "Set KERAS_BACKEND=jax before Keras is imported."
        )
    return keras


def import_keras_nlp() -> ModuleType:
    """Import KerasNLP on JAX."""
    import_keras()
    with IMPORT_LOCK:
        return _import_without_tensorflow("keras_nlp")


def _load_blas() -> None:
    """Keras loads SciPy's OpenBLAS, which hangs where it gets no buffer. This fails instead."""
    if process_limits():
        mmap.mmap(-1, _BLAS_BYTES, mmap.MAP_PRIVATE).close()
        importlib.import_module("scipy.linalg.blas")


def _import_without_tensorflow(name: str) -> ModuleType:
    """Keras and KerasNLP load TensorFlow, which BERT does not need, wherever they find it."""
    hide = "tensorflow" not in sys.modules and name not in sys.modules
    if hide:
        sys.modules["tensorflow"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(name)
    finally:
        if hide:
            del sys.modules["tensorflow"]
