"""The one place where Keras and KerasNLP are first imported."""

import functools
import importlib
import mmap
import os
import sys
from types import ModuleType

from kjbert.errors import InputError
from kjbert.extras import IMPORT_LOCK
from kjbert.runtime.planning.memory import process_limits, reserve_blas_buffer

_BLAS_BYTES = 96 << 20  # less than Keras takes in all
# Keras and KerasNLP load these wherever they find them, though BERT needs none.
_unwanted = ["tensorflow"]


def skip_optional_imports() -> None:
    """Also keep pandas and scikit-learn from Keras, which then lacks its adapters for them.

    That is only for a command, in whose process no code of the user's runs.
    """
    _unwanted.extend(["pandas", "sklearn"])


def import_keras() -> ModuleType:
    """Import Keras on JAX."""
    with IMPORT_LOCK:
        if "keras" not in sys.modules:
            os.environ["KERAS_BACKEND"] = "jax"
            _load_blas()
        keras = _import_sparingly("keras")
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
        return _import_sparingly("keras_nlp")


def _load_blas() -> None:
    """Keras loads SciPy's OpenBLAS, which hangs where it gets no buffer. This fails instead."""
    if process_limits():
        mmap.mmap(-1, _BLAS_BYTES, mmap.MAP_PRIVATE).close()
        blas = importlib.import_module("scipy.linalg.blas")
        reserve_blas_buffer(functools.partial(blas.dgemm, 1.0))


def _import_sparingly(name: str) -> ModuleType:
    hidden = [] if name in sys.modules else [n for n in _unwanted if n not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    finally:
        for module in hidden:
            del sys.modules[module]
