"""The suite that times a sweep against the same runs of a peer, one after another."""

import csv
import json
import logging
import shlex
import statistics
from dataclasses import replace
from typing import Any

from kjbert.benchmark import figures, peer_jobs, train_suite
from kjbert.benchmark.contestant import Program
from kjbert.benchmark.turns import run_alone, take_turns
from kjbert.benchmark.workspace import Workspace

logger = logging.getLogger(__name__)

TRIALS = 8
PEER = "hf_grouped"
SWEEP_SHARE = 0.4  # of a turn: the sweep needs less time, and should span the peer's stretch


def run(workspace: Workspace) -> dict[str, Any]:
    settings, count = workspace.training_job(), workspace.trials or TRIALS
    # Eight rates reach from about half the job's own to about twice it.
    steps = [2 ** ((i - (count - 1) / 2) * 2 / count) for i in range(count)]
    rates = [settings.training.learning_rate * step for step in steps]
    sweep = workspace.kjbert(
        *("kjbert", "kjbert.sweep", *workspace.job_flags, "--nooverwrite"),
        f"--sweep=learning_rate={','.join(map(str, rates))}",
        f"--job-dir={workspace.job_dir('kjbert')}",
    )
    programs, runs = [replace(sweep, share=SWEEP_SHARE)], []
    logger.info("Preparing. The jobs go to a scratch folder, not to --job-dir.")
    run_alone(train_suite.import_program(workspace))
    if workspace.peers:
        job = peer_jobs.describe_job(settings, workspace.folder("rows"), [PEER])
        job |= peer_jobs.arithmetic(PEER)
        runs = [
            workspace.peer(f"{PEER}_{i}", peer_jobs.SCRIPTS[PEER], {**job, "learning_rate": rate})
            for i, rate in enumerate(rates)
        ]
        workspace.rehearse_imports(runs[0])
        command = ["/bin/sh", "-c", " && ".join(shlex.join(each.command) for each in runs)]
        programs.append(
            Program(PEER, command, workspace.folder(PEER) / "log", None, runs[0].environment)
        )

    logger.info("Taking turns: %s.", ", ".join(program.name for program in programs))
    records = take_turns(programs, workspace.turn_seconds)
    with (workspace.job_dir("kjbert") / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    metric = rows[0]["metric"]
    trials: dict[str, list[tuple[int, float | None]]] = {}
    trials["kjbert"] = [(int(row["steps"]), float(row["score"])) for row in rows]
    if runs:
        trials[PEER] = [_outcome(each, metric) for each in runs]
    baseline = programs[-1].name
    results = {}
    for name, record in records.items():
        scores = [score for _, score in trials[name] if score is not None]
        results[name] = {
            **(peer_jobs.arithmetic(name) if name == PEER else workspace.arithmetic(name)),
            **figures.resources(record),
            "command_ratio": figures.ratio(records[baseline].seconds, record.seconds),
            "trials": len(trials[name]),
            "steps": sum(steps for steps, _ in trials[name]),
            "metric": metric,
            "score": statistics.fmean(scores) if scores else None,
        }
    return {"baseline": baseline, "programs": results, "learning_rates": rates}


def _outcome(peer: Program, metric: str) -> tuple[int, float | None]:
    """A run's number of steps and its last score."""
    assert peer.progress is not None
    lines = [json.loads(line) for line in peer.progress.read_text().splitlines()]
    scores = [line["eval"] for line in lines if "eval" in line]
    return sum("tokens" in line for line in lines), scores[-1].get(metric)
