"""Installs the peers, gives contestants their environment variables, and describes the machine."""

import fcntl
import json
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import kjbert
from kjbert.benchmark.turns import Contestant, run_alone
from kjbert.errors import InputError, RunError
from kjbert.runtime.planning.cores import processor_features
from kjbert.scratch import cache_dir

logger = logging.getLogger(__name__)

TORCH = "torch==2.13.0"
PACKAGES = (
    "datasets==5.2.0",  # for the trainer of sentence-transformers
    *("transformers==5.27.1", "accelerate==1.16.0", "jax==0.10.2", "keras==3.15.1"),
    *("grain==0.2.19", "kagglehub==1.0.2", "kagglesdk==0.1.28", "sentencepiece", "regex"),
    "sentence-transformers==6.3.0",
)
# Their declared dependencies would bring TensorFlow, which only slows KerasNLP's start.
BARE_PACKAGES = ("keras-hub==0.32.0", "keras-nlp==0.32.0")
# These are installed without dependencies, to leave out openvino-telemetry, which reports to Intel.
OPENVINO_PACKAGES = (
    *("openvino==2026.5.1", "nncf==3.4.0", "networkx", "pydot", "pyparsing", "tabulate"),
    *("scikit-learn", "joblib", "threadpoolctl", "narwhals"),
)
_REPORTED = (
    *("jax", "jaxlib", "keras", "keras-hub"),
    *("tokenizers", "torch", "transformers", "sentence-transformers"),
)

_VERSIONS = """
import importlib.metadata as metadata, json, platform, sys
found = {name: d.version for name in sys.argv[1:] for d in [*metadata.distributions(name=name)][:1]}
print(json.dumps({"python": platform.python_version(), **found}))
"""


def peers_python(given: str | None) -> str:
    """Return the Python that runs the peers, installing their environment on first use."""
    if given:
        found = shutil.which(os.path.expanduser(given))
        if found is None:
            raise InputError(
                f"--peers_python={given} is not a program. Give the bin/python of an environment "
                "that has the peers, or leave the flag out to have one installed."
            )
        return os.path.abspath(found)
    python = cache_dir("peers") / "env" / "bin" / "python"
    _install_once("peers", [TORCH, PACKAGES, BARE_PACKAGES], _install_peers, python)
    return str(python)


def openvino_folder() -> Path:
    """Return a folder to import OpenVINO from, installing it there on first use."""

    def install(folder: Path) -> None:
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade"
        _run(folder, *pip, f"--target={folder}", *OPENVINO_PACKAGES)

    _install_once("openvino", [OPENVINO_PACKAGES], install, cache_dir("openvino") / "openvino")
    return cache_dir("openvino")


def _install_once(name: str, pins: list[Any], install: Callable[[Path], None], file: Path) -> None:
    """Call `install` on the cache folder `name`, unless it has `file` from these very `pins`."""
    folder = cache_dir(name)
    marker, wanted = folder / "installed.json", json.dumps([sys.version, *pins])
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (file.exists() and marker.exists() and marker.read_text() == wanted):
            logger.info("Installing %s in %s. This happens once, and takes minutes.", name, folder)
            marker.unlink(missing_ok=True)
            install(folder)
            marker.write_text(wanted)


def _install_peers(folder: Path) -> None:
    pip = (str(folder / "env" / "bin" / "python"), "-m", "pip", "install")
    _run(folder, sys.executable, "-m", "venv", "--clear", str(folder / "env"))
    try:
        _run(folder, *pip, f"{TORCH}+cpu")
    except RunError:
        logger.info("pip finds no CPU-only build of PyTorch, so it takes the usual one.")
    _run(folder, *pip, TORCH, *PACKAGES)
    _run(folder, *pip, "--no-deps", *BARE_PACKAGES)


def _run(folder: Path, *command: str) -> None:
    run_alone(Contestant(f"The installation in {folder}", command, folder / "install.log"))


def variables(folder: Path, peer: bool = False) -> dict[str, str]:
    """Return a contestant's environment: a cache of its own in `folder`, but the user's models."""
    environment = dict(os.environ)
    user_cache = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    environment.setdefault("HF_HOME", os.path.join(user_cache, "huggingface"))
    environment["XDG_CACHE_HOME"] = str(folder / "cache")
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    environment.pop("KJBERT_SERVE_TOKEN", None)  # The benchmark's clients send no token.
    if peer:
        # Virtual devices would be no use to a peer, and kjbert's packages must not shadow its own.
        for name in ("XLA_FLAGS", "PYTHONPATH", "PYTHONSAFEPATH"):
            environment.pop(name, None)
        environment.update(
            HF_HUB_OFFLINE="1", KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", NO_GCE_CHECK="true"
        )
    return environment


def describe_machine(cores: int, peers: str | None) -> dict[str, Any]:
    """Return the hardware, and the package versions of kjbert and of the interpreter `peers`."""
    versions = {"kjbert": {"kjbert": kjbert.__version__, **_versions(sys.executable)}}
    if peers:
        versions["peers"] = _versions(peers)
    model = re.search(r"^model name\s*:\s*(.+)", processor_features(), re.MULTILINE)
    hardware = {
        "cpu": model[1].strip() if model else platform.processor() or platform.machine(),
        "cores": cores,
        "memory_gb": psutil.virtual_memory().total / 1e9,
        "system": platform.platform(),
    }
    return {"hardware": hardware, "versions": versions}


def _versions(python: str) -> dict[str, str]:
    result = subprocess.run([python, "-c", _VERSIONS, *_REPORTED], capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"{python} could not list its packages: {result.stderr.strip()}")
    return json.loads(result.stdout)
