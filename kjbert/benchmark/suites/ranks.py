"""The suite that times two MPI ranks of one core each: their training step, and prediction."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from kjbert.benchmark import datasets, figures
from kjbert.benchmark.harness import Harness
from kjbert.benchmark.suites.steps import start_timer
from kjbert.distributed.launch import local_launcher
from kjbert.errors import InputError, RunError
from kjbert.kernels.choice import choose_instruction_set
from kjbert.runtime.planning.plan import CorePlan
from kjbert.studies.step_timer import Turn, read_job

logger = logging.getLogger(__name__)

_ROUNDS, _TURNS, _ROWS = 18, 5, 20_000  # _TURNS times --turn_seconds ends the rounds early
_AS_HOSTS = {"MPIR_CVAR_NOLOCAL": "1"}  # The ranks then share no memory, and use loopback TCP.
# Whether the kept rows are sent, where None leaves the choice to kjbert, and the environment.
_WAYS: dict[str, tuple[bool | None, dict[str, str]]] = {
    "two_ranks": (None, {}),
    "rows": (True, {}),
    "gradient": (False, {}),
    "tcp_rows": (True, _AS_HOSTS),
    "tcp_gradient": (False, _AS_HOSTS),
}


def ranks(harness: Harness) -> dict[str, Any]:
    """Time the step of two ranks against one process on two cores, then prediction."""
    settings, launcher = harness.training_job(), local_launcher(2)
    if harness.cores < 2 or not choose_instruction_set(
        settings.training.kernels, settings.training.pack
    ):
        raise InputError("--suite=ranks needs two cores, and the native kernels.")
    rows = datasets.glue_rows(settings.data, "test", harness.rows or _ROWS)
    job = read_job(settings)
    harness.trained_model("", "--max_steps=1", "--nodo_eval")
    logger.info("Timing steps of one process and of two ranks, in turns.")
    single, programs = start_timer(harness, job, CorePlan(2, 2, 2)), {}
    for name, (sends_rows, environment) in _WAYS.items():
        pairs, end = list[list[Turn]](), _TURNS * harness.turn_seconds
        with start_timer(harness, job, CorePlan(1, 1, 1), 2, sends_rows, **environment) as timer:
            sent = -timer.ask("sent_bytes")
            while not pairs or (len(pairs) < _ROUNDS and sum(b.seconds for _, b in pairs) < end):
                pairs.append([each.ask("turn", len(pairs), 1) for each in (single, timer)])
            sent += timer.ask("sent_bytes")
        programs[name] = {
            "step_seconds": np.mean([two.seconds for _, two in pairs]),
            "speed_ratio": np.median([one.seconds / two.seconds for one, two in pairs]),
            "sent_mb": sent / len(pairs) / 1e6,
            "steps": len(pairs),
        }
    single.kill()
    result = {"model": job.model, "baseline": "one process on two cores", "programs": programs}
    return result | _prediction(harness, launcher, rows)


def _prediction(harness: Harness, launcher: list[str], rows: list[datasets.Row]) -> dict[str, Any]:
    """Time `kjbert predict` on a file of these rows, and on one row for its start-up."""
    data, folder, contestants = harness.settings().data, harness.folder("rows"), []
    count = len(rows)
    for size in (1, count):
        path = datasets.write_glue(folder / f"{size}.tsv", data, "test", rows[:size])
        for name, words in ((f"one_{size}", []), (f"two_{size}", launcher)):
            flags = f"--model={harness.job_dir('model')}", f"--input={path}", "--num_cores=1"
            run = harness.module(name, "kjbert.predict", *flags, f"--output={folder / name}.jsonl")
            # Two ranks get shorter turns, so that both programs end at about the same time.
            contestants.append(
                replace(run, command=[*words, *run.command], share=0.55 if words else 1)
            )
    seconds = {name: seen.seconds for name, seen in harness.take_turns(contestants).items()}
    if len({(folder / f"{name}_{count}.jsonl").read_bytes() for name in ("one", "two")}) > 1:
        raise RunError("Two ranks wrote other predictions than one.")
    one, two = (
        max(seconds[f"{name}_{count}"] - seconds[f"{name}_1"], 0) for name in ("one", "two")
    )
    return {
        "one_rank_rows_per_second": figures.ratio(count, one),
        "predict_ratio": figures.ratio(one, two),
        "predict_command_ratio": seconds[f"one_{count}"] / seconds[f"two_{count}"],
    }
