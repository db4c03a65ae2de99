"""Checks that the optional package which a feature needs is installed."""

import importlib.util
import sys
import threading
from pathlib import Path

from kjbert.errors import InputError

# Hold this while importing TensorFlow or TensorFlow Datasets in a thread: neither can be imported
# while TensorFlow is hidden from KerasNLP.
IMPORT_LOCK = threading.RLock()


def require(module: str, extra: str, purpose: str) -> None:
    """Raise an InputError unless `module`, from the pip extra `extra`, could be imported."""
    with IMPORT_LOCK:  # TensorFlow is hidden while Keras is imported
        missing = sys.modules.get(module) is None and importlib.util.find_spec(module) is None
    if not missing:
        return
    remedy = (
        f'In kjbert\'s source folder, run: {sys.executable} -m pip install ".[{extra}]" '
        f"(with launch/run.sh, set KJBERT_EXTRAS={extra} instead)."
    )
    if (Path(__file__).parents[1] / "bundle.json").exists():  # it has neither pip nor a network
        remedy = f"This bundle lacks it: run `kjbert bundle` again, with --extras={extra}."
    raise InputError(f"{purpose} needs the package {module}, which is not installed. {remedy}")
