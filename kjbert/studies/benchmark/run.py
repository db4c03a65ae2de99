"""Checks what was asked for, runs one suite in a scratch folder, and stores its figures."""

import contextlib
import json
import logging
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kjbert import formats
from kjbert.errors import InputError, RunError
from kjbert.storage import paths
from kjbert.studies.benchmark import (
    kernels_suite,
    predict_suite,
    read_suite,
    scaling_suite,
    sweep_suite,
    train_suite,
)
from kjbert.studies.benchmark.arena import Arena

logger = logging.getLogger(__name__)

TRAINERS = ("kjbert", "keras_nlp", "hf_default", "hf_grouped")
# Each suite's function and programs, and which of the flags in `_choose` it has a use for.
SUITES = {
    "train": (train_suite.run, TRAINERS, ("variant", "cache")),
    "long_texts": (train_suite.run_long_texts, TRAINERS, ("variant", "cache")),
    "validation": (train_suite.run_much_validation, TRAINERS, ("variant", "cache")),
    "read": (read_suite.run, ("kjbert",), ("rows",)),
    "predict": (predict_suite.run, ("kjbert", "hf_pipeline"), ("rows",)),
    "sweep": (sweep_suite.run, ("kjbert", sweep_suite.PEER), ("trials",)),
    "kernels": (kernels_suite.run, ("kjbert",), ()),
    "scaling": (scaling_suite.run, ("kjbert",), ()),
}


def run_benchmark(
    job_flags: Sequence[str],
    *,
    suite: str = "train",
    programs: Sequence[str] | None = None,
    variant: Sequence[str] = (),
    cache: str = "cold",
    rows: int | None = None,
    trials: int | None = None,
    turn_seconds: float = 1.0,
    peers_python: str | None = None,
    output: str | None = None,
) -> dict[str, Any]:
    """Return the figures, which are also written to `output`. Arguments are named as flags."""
    programs, variant = _choose(suite, programs, variant, cache, rows, trials)
    started = time.localtime()
    path = _check_output(
        output or f"runs/benchmarks/{suite}-{time.strftime('%Y%m%d-%H%M%S', started)}.json"
    )
    with _signals_as_exit(), tempfile.TemporaryDirectory(prefix="kjbert-bench-") as scratch:
        arena = Arena(
            Path(scratch),
            job_flags,
            programs,
            variant,
            cache,
            rows,
            turn_seconds,
            peers_python,
            trials,
        )
        arena.confine()
        figures = SUITES[suite][0](arena)
    result = {
        "format_version": formats.BENCHMARK.version,
        "suite": suite,
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z", started),
        "flags": list(job_flags),
        "cache": cache,
        "turn_seconds": turn_seconds,
        **figures,
        **arena.describe(),
    }
    text = json.dumps(result, indent=2) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise RunError(f"{path} cannot be written ({error}). The figures:\n{text}") from None
    logger.info("Wrote %s.", path)
    return result


def _choose(
    suite: str,
    programs: Sequence[str] | None,
    variants: Sequence[str],
    cache: str,
    rows: Any,
    trials: Any,
) -> tuple[Sequence[str], Sequence[str]]:
    _, known, used = SUITES[suite]
    flags = {"variant": variants, "cache": cache != "cold", "rows": rows, "trials": trials}
    for flag, given in flags.items():
        if given and flag not in used:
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
