"""Checks what was asked for, runs one suite in a scratch folder, and stores its figures."""

import contextlib
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kjbert import formats, scratch
from kjbert.benchmark import (
    kernels_suite,
    onnxruntime_suite,
    predict_suite,
    read_suite,
    scaling_suite,
    search_suite,
    serve_suite,
    sweep_suite,
    train_suite,
)
from kjbert.benchmark.environment import describe_machine
from kjbert.benchmark.workspace import Workspace
from kjbert.errors import InputError, RunError
from kjbert.runtime.planning.cores import restrict_to
from kjbert.storage import paths

logger = logging.getLogger(__name__)

TRAINERS = ("kjbert", "keras_nlp", "hf_default", "hf_grouped")
# Each suite's function and programs, and which of the flags in `_choose` it has a use for.
SUITES = {
    "train": (train_suite.run, TRAINERS, ("variant", "cache")),
    "long_texts": (train_suite.run_long_texts, TRAINERS, ("variant", "cache")),
    "validation": (train_suite.run_much_validation, TRAINERS, ("variant", "cache")),
    "read": (read_suite.run, ("kjbert",), ("rows",)),
    "predict": (predict_suite.run, ("kjbert", "hf_pipeline"), ("rows",)),
    "serve": (serve_suite.run, ("kjbert",), ("rows",)),
    "onnxruntime": (onnxruntime_suite.run, ("kjbert", "openvino"), ("rows",)),
    "sweep": (sweep_suite.run, ("kjbert", sweep_suite.PEER), ("trials",)),
    "search": (search_suite.run, ("kjbert",), ()),
    "kernels": (kernels_suite.run, ("kjbert",), ()),
    "scaling": (scaling_suite.run, ("kjbert",), ()),
}


def run_benchmark(
    job_flags: Sequence[str], suite: str, output: str | None, **flags: Any
) -> dict[str, Any]:
    """Return the figures, which are also written to `output`. Arguments are named as flags."""
    flags["programs"], flags["variant"] = _choose(suite, flags)
    started = time.localtime()
    path = _check_output(
        output or f"runs/benchmarks/{suite}-{time.strftime('%Y%m%d-%H%M%S', started)}.json"
    )
    with _signals_as_exit(), scratch.temporary_folder(None, "bench") as folder:
        workspace = Workspace(folder, job_flags, **flags)
        restrict_to(workspace.cores)  # so that all contestants inherit the same ones
        figures = SUITES[suite][0](workspace)
    result = {
        "format_version": formats.BENCHMARK.version,
        "suite": suite,
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z", started),
        "flags": list(job_flags),
        "cache": workspace.cache,
        "turn_seconds": workspace.turn_seconds,
        **figures,
        **describe_machine(workspace.cores, workspace.python_of_peers),
    }
    text = json.dumps(result, indent=2) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise RunError(f"{path} cannot be written ({error}). The figures:\n{text}") from None
    logger.info("Wrote %s.", path)
    return result


def _choose(suite: str, flags: dict[str, Any]) -> tuple[Sequence[str], Sequence[str]]:
    """The programs and the variants."""
    _, known, used = SUITES[suite]
    programs, variants = flags["programs"], flags["variant"]
    for flag in ("variant", "cache", "rows", "trials"):
        if flags[flag] not in (None, (), "cold") and flag not in used:
            raise InputError(f"--{flag} has no effect with --suite={suite}. Leave it out.")
    if programs is None:
        if suite == "validation" and not variants:
            return (), ("--nooverlap_eval", "--overlap_eval")
        return ("kjbert",) if variants else known, variants
    if unknown := [name for name in programs if name not in known]:
        raise InputError(
            f"--programs={unknown[0]} has no part in --suite={suite}. "
            f"Choose among {', '.join(known)}."
        )
    if "variant" not in used and "kjbert" not in programs:
        raise InputError(f"--suite={suite} always runs kjbert. Add it to --programs.")
    if not programs and not variants:
        raise InputError("There is nothing to time. Give --programs or --variant.")
    return programs, variants


def _check_output(output: str) -> Path:
    """A run can take an hour, so a file that cannot be written is refused before it."""
    path = Path(output)
    existing = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    fits = existing.is_dir() != (existing is path)
    if paths.is_remote(output) or not fits or not os.access(existing, os.W_OK):
        raise InputError(f"--output={output} cannot be written. Name a file on a local disk.")
    return path


@contextlib.contextmanager
def _signals_as_exit() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the stack as SIGINT does, so that the scratch folder goes."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGTERM, signal.SIGHUP] if in_main else []
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
