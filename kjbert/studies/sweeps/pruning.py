"""Follows the validations of a search's trials, and says which have fallen behind.

This is asynchronous successive halving. Optuna's pruner needs a shared study, whereas a sweep's
processes share only the trials' history files.
"""

import json
import re
import statistics
import time
from collections.abc import Mapping, Sequence

from kjbert.config.defaults import as_given
from kjbert.config.settings import JobSettings
from kjbert.jobs.files.directory import HISTORY
from kjbert.studies.sweeps.ranking import as_loss
from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Trial
from kjbert.training.schedule import Schedule

# Trials are compared at equal shares of their own steps. At equal steps a long one would lose for
# being still in its warm-up, or far from the end of its decay.
QUARTERS = 4
_PRUNING_QUARTERS = (1, 2)  # later, too little is left to save
_MIN_COMPARED = 3
_VALIDATION = re.compile(rb'^\{"step": \d+, "eval": .*\n', re.MULTILINE)

Curve = dict[int, Record]  # by quarter: the step that reached it, and the best scores until then


def validating_each_quarter(job: JobSettings, settled: Trial) -> JobSettings:
    """Make `job` validate four times, unless the user set the frequency or a patience."""
    if job.validation.early_stopping_patience:
        return job
    schedule = Schedule(settled.job.training, settled.inputs.examples)
    per_epoch = QUARTERS * schedule.steps_per_epoch / schedule.total
    return as_given(job, {"num_eval_per_epoch": f"{per_epoch:.6g}"})


class Pruner:
    """Decides which trials of one task and model to stop early."""

    def __init__(self, store: Store, metric: str) -> None:
        self._store, self.metric = store, metric
        self._curves: dict[str, Curve] = {}
        self._first_read: dict[str, float] = {}
        self._next_look: dict[str, float] = {}

    def to_prune(self, trials: Sequence[Trial]) -> dict[str, Record]:
        """Return the trials in the worse half at their latest quarter, with a record for each."""
        curves = {t.name: self._curve(t) for t in trials if t.name not in self._store.failed}
        selected: dict[str, Record] = {}
        for quarter in _PRUNING_QUARTERS:
            ranks = {name: self._rank(c[quarter]) for name, c in curves.items() if quarter in c}
            if len(ranks) < _MIN_COMPARED:
                continue
            median = statistics.median_low(ranks.values())
            for name, rank in ranks.items():
                if rank > median and max(curves[name]) == quarter:
                    selected[name] = {"metric": self.metric, "curve": curves[name]}
                    selected[name] |= {"quarter": quarter, **curves[name][quarter]}
        return selected

    def early_scores(self, trial: Trial) -> dict[int, float]:
        """Return a pruned trial's last score by quarter, signed so that lower is better."""
        record = self._store.pruned.get(trial.name)
        return {record["quarter"]: self._rank(record)[0]} if record else {}

    def _rank(self, point: Mapping[str, Record]) -> tuple[float, float]:
        """Early on, many trials have just the majority class's score. The loss tells them apart."""
        return as_loss(self.metric, point["scores"][self.metric]), point["scores"]["loss"]

    def _curve(self, trial: Trial) -> Curve:
        name, store, now = trial.name, self._store, time.monotonic()
        if record := store.pruned.get(name):  # its history may go on a little further
            return {int(quarter): point for quarter, point in record["curve"].items()}
        if now >= self._next_look.get(name, now):
            # A history grows long, so it is read at intervals of 2% of the trial's age.
            age = now - self._first_read.setdefault(name, now)
            pause = max(age / 50, 2.0 if store.folder.is_remote else 0.1)
            self._next_look[name] = float("inf") if name in store.finished else now + pause
            self._curves[name] = self._read(trial)
        return self._curves[name]

    def _read(self, trial: Trial) -> Curve:
        try:
            matches = _VALIDATION.findall(self._store.job(trial).read_bytes(HISTORY))
            lines = [json.loads(line) for line in matches]
        except (OSError, ValueError):  # not begun, or being replaced on another host
            return {}
        total = Schedule(trial.job.training, trial.inputs.examples).total
        curve: Curve = {}
        points = []
        for line in lines:
            points.append({"step": line["step"], "scores": line["eval"]})
            # Rounding may put a quarter's validation one step before it.
            if quarter := min(QUARTERS, QUARTERS * (line["step"] + 1) // total):
                curve.setdefault(quarter, min(points, key=self._rank) | {"step": line["step"]})
        return curve
