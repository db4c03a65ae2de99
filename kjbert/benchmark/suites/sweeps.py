"""The suites that time `kjbert sweep`: a grid against a peer, and a search against a grid."""

import csv
import json
import logging
import math
import shlex
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from kjbert.benchmark import figures, peer_jobs, turns
from kjbert.benchmark.harness import Harness
from kjbert.benchmark.suites.training import keras_import
from kjbert.errors import InputError

logger = logging.getLogger(__name__)

_PEER, _TRIALS = "hf_grouped", 8
_SWEEP_SHARE = 0.4  # of a turn: the sweep needs less time than the peer, and should end with it
_GRID = {  # multiples of the job's own values
    "learning_rate": (1 / 3, 1, 3),
    "train_batch_size": (1 / 2, 1, 2),
    "num_train_epochs": (2 / 3, 1, 4 / 3),
}
_SEARCH_SHARE, _SEEDS = 1 / 3, 3


def sweep(harness: Harness) -> dict[str, Any]:
    """Time a sweep of learning rates against the same runs of the Trainer, one after another."""
    middle, count = harness.training_job().training.learning_rate, harness.trials or _TRIALS
    # The rates reach from about half the job's own to about twice it.
    rates = [middle * 2 ** ((i - (count - 1) / 2) * 2 / count) for i in range(count)]
    flag = f"--sweep=learning_rate={','.join(map(str, rates))}"
    ours = harness.job("kjbert", "--nooverwrite", flag, command="sweep")
    contestants = [replace(ours, share=_SWEEP_SHARE)]
    logger.info("Preparing. The jobs go to a scratch folder, not to --job-dir.")
    turns.run_alone(keras_import(harness))
    job = peer_jobs.describe_job(harness) | peer_jobs.arithmetic(_PEER)
    runs = [
        harness.peer(f"{_PEER}_{number}", job | {"learning_rate": rate}, "run_trainer.py")
        for number, rate in enumerate(rates if harness.peers else ())
    ]
    if runs:
        turns.rehearse_imports(runs[0])
        command = ["/bin/sh", "-c", " && ".join(shlex.join(run.command) for run in runs)]
        contestants.append(replace(runs[0], name=_PEER, command=command, progress=None))
    measured, baseline = harness.take_turns(contestants), contestants[-1].name

    rows = _table(harness, "kjbert", "results.csv")
    metric, programs = rows[0]["metric"], {}
    trials = {
        "kjbert": [(int(row["steps"]), float(row["score"])) for row in rows],
        _PEER: [_steps_and_score(run, metric) for run in runs],
    }
    for name, measurement in measured.items():
        scores = [score for _, score in trials[name] if score is not None]
        programs[name] = {
            **(peer_jobs.arithmetic(name) if name == _PEER else harness.arithmetic(name)),
            **figures.resources(measurement),
            "command_ratio": figures.ratio(measured[baseline].seconds, measurement.seconds),
            "trials": len(trials[name]),
            "steps": sum(steps for steps, _ in trials[name]),
            "metric": metric,
            "score": fmean(scores) if scores else None,
        }
    return {"baseline": baseline, "programs": programs, "learning_rates": rates}


def _steps_and_score(peer: turns.Contestant, metric: str) -> tuple[int, Any]:
    assert peer.progress is not None
    lines = [json.loads(line) for line in peer.progress.read_text().splitlines()]
    scores = [line["eval"] for line in lines if "eval" in line]
    return sum("tokens" in line for line in lines), scores[-1].get(metric)


def search(harness: Harness) -> dict[str, Any]:
    """Give an adaptive search a third of a grid's CPU time, and compare their best settings."""
    training, axes = harness.training_job().training, {}
    if training.max_steps:
        raise InputError("--suite=search varies the epochs. Leave out --max_steps.")
    for flag, factors in _GRID.items():
        values = [factor * getattr(training, flag) for factor in factors]
        axes[flag] = [str(math.ceil(v)) if "size" in flag else f"{v:.3g}" for v in values]
    lists = [f"--sweep={flag}={','.join(texts)}" for flag, texts in axes.items()]
    grid = _run_sweep(harness, "grid", *lists)

    # Trials that are running at the time limit go on, so room is left for the longest one.
    longest = max(float(row["seconds"]) for row in _table(harness, "grid", "results.csv"))
    seconds = max(1.0, _SEARCH_SHARE * grid["cpu_seconds"] / harness.cores - longest)
    low, _, high = axes["learning_rate"]
    space = [*lists, f"--sweep=learning_rate={low}..{high}", f"--max_minutes={seconds / 60}"]
    adaptive = _run_sweep(harness, "adaptive", *space, "--design=adaptive")

    # The score that made a setting the best flatters it, so each is trained with other seeds.
    seeds = ",".join(str(training.seed + 1 + i) for i in range(_SEEDS))
    programs = {"grid": grid, "adaptive": adaptive}
    for name, row in programs.items():
        _run_sweep(harness, f"{name}_seeds", *row["best"].split(), f"--sweep=seed={seeds}")
        scores = [float(each["score"]) for each in _table(harness, f"{name}_seeds", "results.csv")]
        row |= {"scores": scores, "mean_score": fmean(scores), "score_spread": stdev(scores)}
        row["cpu_share"] = row["cpu_seconds"] / grid["cpu_seconds"]
    return {"baseline": "grid", "programs": programs, "axes": axes}


def _run_sweep(harness: Harness, name: str, *flags: str) -> dict[str, Any]:
    logger.info("Running the sweep %s.", name)
    flags += ("--nooverwrite", "--cores_per_trial=1", "--keep_models=none")
    measurement = turns.run_alone(harness.job(name, *flags, command="sweep"))
    trials = _table(harness, name, "results.csv")
    (best,) = (row for row in _table(harness, name, "summary.csv") if row["best"] == "true")
    return {
        **figures.resources(measurement),
        "trials": len(trials),
        "pruned": sum(row["status"] == "pruned" for row in trials),
        "metric": best["metric"],
        "score": float(best["score_mean"]),
        "best": " ".join(f"--{flag}={best[flag]}" for flag in _GRID if flag in best),
    }


def _table(harness: Harness, name: str, file: str) -> list[dict[str, str]]:
    return list(csv.DictReader((harness.job_dir(name) / file).read_text().splitlines()))
