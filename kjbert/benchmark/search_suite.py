"""The suite that gives a search a third of a grid's CPU time, and compares their best settings."""

import csv
import logging
import math
from statistics import fmean, stdev
from typing import Any

from kjbert.benchmark import figures
from kjbert.benchmark.turns import run_alone
from kjbert.benchmark.workspace import Workspace
from kjbert.errors import InputError

logger = logging.getLogger(__name__)

# Of the job's own values.
FACTORS = {
    "learning_rate": (1 / 3, 1, 3),
    "train_batch_size": (1 / 2, 1, 2),
    "num_train_epochs": (2 / 3, 1, 4 / 3),
}
SHARE, SEEDS = 1 / 3, 3

Rows = list[dict[str, str]]


def run(workspace: Workspace) -> dict[str, Any]:
    training = workspace.training_job().training
    if training.max_steps:
        raise InputError("--suite=search varies the epochs. Leave out --max_steps.")
    axes = {}
    for name, factors in FACTORS.items():
        values = [factor * getattr(training, name) for factor in factors]
        axes[name] = [str(math.ceil(v)) if "size" in name else f"{v:.3g}" for v in values]
    lists = [f"--sweep={name}={','.join(values)}" for name, values in axes.items()]
    grid, trials = _sweep(workspace, "grid", *lists)

    # The trials that run at the time limit go on, so room is left for the longest.
    seconds = SHARE * grid["cpu_seconds"] / workspace.cores
    seconds = max(1.0, seconds - max(float(row["seconds"]) for row in trials))
    rates = axes["learning_rate"]
    space = [*lists, f"--sweep=learning_rate={rates[0]}..{rates[-1]}", "--design=adaptive"]
    search, _ = _sweep(workspace, "adaptive", *space, f"--max_minutes={seconds / 60}")

    # The score that made a setting the best flatters it, so each is trained with other seeds.
    seeds = ",".join(str(training.seed + 1 + i) for i in range(SEEDS))
    programs = {"grid": grid, "adaptive": search}
    for name, each in programs.items():
        _, rows = _sweep(workspace, f"{name}_seeds", *each["best"].split(), f"--sweep=seed={seeds}")
        scores = [float(row["score"]) for row in rows]
        each |= {"scores": scores, "mean_score": fmean(scores), "score_spread": stdev(scores)}
        each["cpu_share"] = each["cpu_seconds"] / grid["cpu_seconds"]
    return {"baseline": "grid", "programs": programs, "axes": axes}


def _sweep(workspace: Workspace, name: str, *flags: str) -> tuple[dict[str, Any], Rows]:
    """Its figures and its trials."""
    logger.info("Running the sweep %s.", name)
    folder = workspace.job_dir(name)
    record = run_alone(
        workspace.kjbert(
            *(name, "kjbert.sweep", *workspace.job_flags, *flags, "--nooverwrite"),
            *("--cores_per_trial=1", "--keep_models=none", f"--job-dir={folder}"),
        )
    )
    trials, settings = (
        list(csv.DictReader((folder / file).read_text().splitlines()))
        for file in ("results.csv", "summary.csv")
    )
    (best,) = (row for row in settings if row["best"] == "true")
    return {
        **figures.resources(record),
        "trials": len(trials),
        "pruned": sum(row["status"] == "pruned" for row in trials),
        "metric": best["metric"],
        "score": float(best["score_mean"]),
        "best": " ".join(f"--{flag}={best[flag]}" for flag in FACTORS if flag in best),
    }, trials
