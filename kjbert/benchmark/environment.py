"""The peers' own Python environment, and the facts about software and hardware in a report."""

import fcntl
import json
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

import kjbert
from kjbert.benchmark.contestant import Program
from kjbert.benchmark.turns import run_alone
from kjbert.cache import cache_dir
from kjbert.errors import InputError, RunError
from kjbert.runtime.planning.cores import processor_features

logger = logging.getLogger(__name__)

TORCH = "torch==2.13.0"
PACKAGES = (
    *("transformers==5.27.1", "accelerate==1.16.0", "jax==0.10.2", "keras==3.15.1"),
    *("grain==0.2.19", "kagglehub==1.0.2", "kagglesdk==0.1.28", "sentencepiece", "regex"),
)
# Their declared dependencies would bring TensorFlow, which only slows KerasNLP's start.
BARE_PACKAGES = ("keras-hub==0.32.0", "keras-nlp==0.32.0")
# With what they import beyond kjbert's own packages. openvino-telemetry, which reports to Intel, is
# left out.
OPENVINO_PACKAGES = (
    *("openvino==2026.5.1", "nncf==3.4.0", "networkx", "pydot", "pyparsing", "tabulate"),
    *("scikit-learn", "joblib", "threadpoolctl", "narwhals"),
)
REPORTED = ("jax", "jaxlib", "keras", "keras-hub", "tokenizers", "torch", "transformers")

_VERSIONS = """
import importlib.metadata as metadata, json, platform, sys
found = {"python": platform.python_version()}
for name in sys.argv[1:]:
    try:
        found[name] = metadata.version(name)
    except metadata.PackageNotFoundError:
        pass
print(json.dumps(found))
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
    folder = cache_dir("peers")
    python, marker = folder / "env" / "bin" / "python", folder / "installed.json"
    wanted = json.dumps([sys.version, TORCH, PACKAGES, BARE_PACKAGES])
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and marker.exists() and marker.read_text() == wanted):
            marker.unlink(missing_ok=True)
            _install(folder / "env")
            marker.write_text(wanted)
    return str(python)


def openvino_folder() -> Path:
    """Return a folder to import OpenVINO from, installing it there on first use."""
    folder = cache_dir("openvino")
    marker, wanted = folder / "installed.json", json.dumps([sys.version, OPENVINO_PACKAGES])
    if not (marker.exists() and marker.read_text() == wanted):
        logger.info("Installing OpenVINO in %s. This happens once.", folder)
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", f"--target={folder}"
        run_alone(Program("OpenVINO's installation", (*pip, *OPENVINO_PACKAGES), folder / "log"))
        marker.write_text(wanted)
    return folder


def _install(env: Path) -> None:
    logger.info("Installing the peers in %s. This happens once, and takes minutes.", env)

    def run(*command: str) -> None:
        run_alone(Program("The peers' installation", command, env.parent / "install.log"))

    pip = (str(env / "bin" / "python"), "-m", "pip", "install")
    run(sys.executable, "-m", "venv", "--clear", str(env))
    try:
        run(*pip, f"{TORCH}+cpu")
    except RunError:
        logger.info("pip finds no CPU-only build of PyTorch, so it takes the usual one.")
    run(*pip, TORCH, *PACKAGES)
    run(*pip, "--no-deps", *BARE_PACKAGES)


def child_environment(cache: Path, peer: bool = False) -> dict[str, str]:
    """This process's environment with `cache` as the cache folder, but the user's own models."""
    environment = dict(os.environ)
    user_cache = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    environment.setdefault("HF_HOME", os.path.join(user_cache, "huggingface"))
    environment["XDG_CACHE_HOME"] = str(cache)
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    if peer:
        # Virtual devices would be no use to a peer, and kjbert's packages must not shadow its own.
        for name in ("XLA_FLAGS", "PYTHONPATH", "PYTHONSAFEPATH"):
            environment.pop(name, None)
        environment.update(
            HF_HUB_OFFLINE="1", KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", NO_GCE_CHECK="true"
        )
    return environment


def versions(python: str) -> dict[str, str]:
    result = subprocess.run([python, "-c", _VERSIONS, *REPORTED], capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"{python} could not list its packages: {result.stderr.strip()}")
    return json.loads(result.stdout)


def describe_machine(cores: int, peers: str | None) -> dict[str, Any]:
    software = {"kjbert": {"kjbert": kjbert.__version__, **versions(sys.executable)}}
    if peers:
        software["peers"] = versions(peers)
    hardware = {
        "cpu": _cpu_name(),
        "cores": cores,
        "memory_gb": psutil.virtual_memory().total / 1e9,
        "system": platform.platform(),
    }
    return {"hardware": hardware, "versions": software}


def _cpu_name() -> str:
    named = re.search(r"^model name\s*:\s*(.+)", processor_features(), re.MULTILINE)
    return named[1].strip() if named else platform.processor() or platform.machine()
