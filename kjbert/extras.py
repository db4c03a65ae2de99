"""Says what this installation has: its optional packages, and the folders that ship with it."""

import importlib.util
import sys
import threading
from pathlib import Path

from kjbert.errors import InputError

# Hold this while importing TensorFlow or TensorFlow Datasets in a thread: neither can be imported
# while TensorFlow is hidden from KerasNLP.
IMPORT_LOCK = threading.RLock()
PACKAGE = Path(__file__).resolve().parent


def shipped(name: str) -> Path:
    """Return the folder `flags` or `launch`, from an installed package or from a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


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
    if (PACKAGE.parent / "bundle.json").exists():  # it has neither pip nor a network
        remedy = f"This bundle lacks it: run `kjbert bundle` again, with --extras={extra}."
    raise InputError(f"{purpose} needs the package {module}, which is not installed. {remedy}")
