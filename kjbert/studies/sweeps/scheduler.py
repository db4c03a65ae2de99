"""Claims trials and keeps the cores busy with them, until each has ended."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass

from kjbert.errors import InputError, RunError
from kjbert.runtime.children import Child, stop_all
from kjbert.runtime.signals import Stop
from kjbert.storage.lock import JobLock
from kjbert.studies.sweeps.attempt import CorePool, start_trial
from kjbert.studies.sweeps.costs import Budget
from kjbert.studies.sweeps.report import pruning_text
from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Comparison, Trial, in_order
from kjbert.wording import duration

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LOOK_SECONDS = 2.0  # between checks of what other processes have done
_REPORT_SECONDS = 60.0
_GRACE_SECONDS = 120.0  # for a stopped trial to save its state


class Plan:
    """A fixed list of trials that each run to their end. Its subclass `Search` adds and prunes."""

    is_open = False  # whether more trials may come

    def __init__(self, store: Store, comparisons: list[Comparison]) -> None:
        self.store, self.comparisons, self.trials = store, comparisons, in_order(comparisons)

    @property
    def size(self) -> int | None:
        """The final number of trials, or None if it is not known yet."""
        return len(self.trials)

    def metric(self, trial: Trial) -> str:
        """Return the metric by which `trial` is ranked."""
        return next(
            each.metric
            for each in self.comparisons
            if any(trial.name == member.name for member in each.trials)
        )

    def refresh(self) -> None:
        """Read what other processes of the sweep have recorded."""
        self.store.refresh(self.trials)

    def extend(self) -> bool:
        """Add a trial if the design allows another, and return whether `trials` has grown."""
        return False

    def to_prune(self, names: Iterable[str]) -> dict[str, Record]:
        """Return those of the named running trials that should stop early, with their records."""
        return {}

    def close(self) -> None:
        """Store what a later run needs in order to resume."""


@dataclass(frozen=True)
class _Running:
    trial: Trial
    process: Child
    claim: JobLock
    holder: ExitStack  # closing it ends the process, and releases the claim and the cores


class Scheduler:
    """Runs the trials of a plan, as many at a time as the budget allows."""

    def __init__(self, plan: Plan, budget: Budget) -> None:
        self._plan, self._store, self._budget = plan, plan.store, budget
        self._pool = CorePool(self._store.folder.path)
        self._running: dict[str, _Running] = {}
        self._to_retry = dict(self._store.failed)

    def run(self, stop: Stop, publish: Callable[[], None]) -> None:
        """Run until all trials have ended, and call `publish` whenever there are new results."""
        try:
            self._loop(stop, publish)
        finally:
            self._stop_all()
            self._plan.close()

    def _loop(self, stop: Stop, publish: Callable[[], None]) -> None:
        looked, reported, known = -_LOOK_SECONDS, time.monotonic(), -1
        while True:
            # Ctrl-C reaches the trials too, and must not make them count as failed.
            ended = [r for r in self._running.values() if r.process.poll() is not None]
            stop.check()
            for running in ended:
                self._settle(running)
            to_prune = self._plan.to_prune(self._running)
            for name, record in to_prune.items():
                self._prune(self._running.pop(name), record)
            if ended or to_prune or time.monotonic() - looked > _LOOK_SECONDS:
                is_full = self._budget.cores_of(self._running) >= self._budget.cores
                if self._plan.is_open or not is_full:
                    self._plan.refresh()
                    while self._fill(stop) and self._plan.extend():
                        pass
                looked, missing = time.monotonic(), self._missing()
                if not (missing or self._running or self._plan.is_open):
                    return
                if known != (done := len(self._plan.trials) - len(missing)):
                    known, reported = done, looked
                    publish()
                if looked - reported > _REPORT_SECONDS:
                    reported = looked
                    busy = len(self._running)
                    state = f"{busy} running" if busy else "waiting for other processes"
                    log.info("%s %s%s", self._count(), state, self._time_left())
            time.sleep(_POLL_SECONDS)

    def _missing(self) -> list[Trial]:
        return [trial for trial in self._plan.trials if self._is_missing(trial)]

    def _is_missing(self, trial: Trial) -> bool:
        failure = self._store.failed.get(trial.name)
        fresh = failure is not None and failure != self._to_retry.get(trial.name)
        return not self._store.is_settled(trial) and not fresh

    def _fill(self, stop: Stop) -> bool:
        """Start trials in their order while they fit. Return whether there is room for another."""
        self._budget.cover(self._plan.trials)
        for trial in self._missing():
            if trial.name in self._running:
                continue
            stop.check()
            if self._running and not self._budget.fits([trial.name, *self._running]):
                return False
            with ExitStack() as holder:
                if (cpus := self._pool.take(self._budget.costs[trial.name].cores, holder)) is None:
                    return False
                if (claim := self._store.claim(trial.name)) is None:
                    continue
                holder.push(claim)
                self._store.refresh([trial])  # its last holder may have just ended it
                if not self._is_missing(trial) or self._collect(trial):
                    continue
                self._store.forget_failure(trial)
                process = start_trial(trial, self._store.job(trial), cpus, holder)
                self._running[trial.name] = _Running(trial, process, claim, holder.pop_all())
        names = list(self._running)
        return self._budget.fits(names + names[-1:])

    def _collect(self, trial: Trial) -> bool:
        try:
            return self._store.collect(trial)
        except InputError as error:  # A damaged file fails this trial, and not the sweep.
            self._store.record_failure(trial, str(error))
            return True

    def _settle(self, running: _Running) -> None:
        trial, store = running.trial, self._store
        del self._running[trial.name]
        with running.holder:
            if not _is_ours(running):
                return
            if not self._collect(trial):
                store.record_failure(trial, _failure(running.process))
        if record := store.finished.get(trial.name):
            metric = self._plan.metric(trial)
            outcome = f"{metric} {record['scores'][metric]:.4f} in {duration(record['seconds'])}"
            log.info("%s %s: %s%s", self._count(), trial, outcome, self._time_left())
        else:
            error, place = store.failed[trial.name]["error"], store.job(trial).url("log.txt")
            log.warning("%s %s failed: %s See %s", self._count(), trial, error, place)

    def _prune(self, running: _Running, record: Record) -> None:
        with running.holder:
            running.process.kill()
            if not _is_ours(running):
                return
            seconds = round(time.monotonic() - running.process.started, 3)
            self._store.record_pruning(running.trial, record | {"seconds": seconds})
        log.info("%s %s: %s.", self._count(), running.trial, pruning_text(record))

    def _count(self) -> str:
        done, size = len(self._plan.trials) - len(self._missing()), self._plan.size
        return f"[{done}/{size}]" if size else f"[{done}]"

    def _time_left(self) -> str:
        if self._plan.is_open:
            return "."
        spent = {trial.name: 0.0 for trial in self._missing()}
        spent |= {name: time.monotonic() - r.process.started for name, r in self._running.items()}
        left = self._budget.seconds_left(self._store.finished, spent)
        return f"; about {duration(left)} left." if spent else "."

    def _stop_all(self) -> None:
        with ExitStack() as stack:  # kills what is left, also at a second Ctrl-C
            for running in self._running.values():
                stack.enter_context(running.holder)
            if self._running:
                log.info("Stopping: the running trials save their state.")
            stop_all([running.process for running in self._running.values()], _GRACE_SECONDS)


def _is_ours(running: _Running) -> bool:
    try:
        running.claim.check()
    except RunError:
        log.warning("Another process has taken over %s.", running.trial)
        return False
    return True


def _failure(process: Child) -> str:
    """Return why an ended process left no result."""
    if process.wait() == 0:
        return "Its data changed while the sweep ran."
    return str(process.failure()).partition("\n")[0][:500]
