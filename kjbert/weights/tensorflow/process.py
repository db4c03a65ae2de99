"""Runs TensorFlow in a process of its own, to keep its memory, threads and log out of training."""

import importlib
import os
import subprocess
import sys
from typing import Any

from kjbert.errors import InputError, RunError

# A child leaves with this status, and its message on standard output, when the input is at fault.
BAD_INPUT = 65


def run_with_tensorflow(module: str, *arguments: str) -> None:
    """Run a module of this package as a program, and wait for it."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "CUDA_VISIBLE_DEVICES": "",
        "NO_GCE_CHECK": "true",  # the child sees local files only
    }
    environment.pop("XLA_FLAGS", None)  # TensorFlow's XLA aborts on flags that only JAX's knows
    done = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode == BAD_INPUT:
        raise InputError(done.stdout.strip())
    if done.returncode:
        last = done.stderr.strip().splitlines()[-1:] or ["no message"]
        raise RunError(f"TensorFlow stopped with status {done.returncode}: {last[0]}")


def import_tensorflow() -> Any:
    """Import TensorFlow in the child. JAX and Keras are hidden, or it would load them too."""
    for name in ("jax", "keras"):
        sys.modules[name] = None  # type: ignore[assignment]
    return importlib.import_module("tensorflow")
