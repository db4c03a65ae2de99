"""Runs the candidates in groups. Within a group they take turns on the same batches."""

import logging
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any

from kjbert.errors import InputError, RunError
from kjbert.studies.step_timer import TimedJob, Turn, WarmUp
from kjbert.studies.tuning.candidates import (
    NO_TIME,
    PLANNED_ROUNDS,
    CoreCandidate,
    Costs,
    fit_to_budget,
)
from kjbert.studies.worker import OutOfTime, Worker
from kjbert.wording import duration

log = logging.getLogger(__name__)

NOT_ASKED = "beyond --max_settings"
_FEWEST_ROUNDS = 3  # no further process is waited for at the cost of these
_ENDING_SECONDS = 2.0  # to end the processes and write the results


@dataclass(frozen=True)
class Limits:
    """When `tune` started, and the values of its flags that bound how much it times."""

    started: float  # by time.monotonic
    time_budget: float
    max_rounds: int
    max_settings: int | None


@dataclass
class Timings:
    """What was measured of each candidate, and why the others were left out."""

    default: CoreCandidate
    rounds: list[dict[CoreCandidate, Turn]] = field(default_factory=list)  # each has the default
    warm_ups: dict[CoreCandidate, WarmUp] = field(default_factory=dict)
    left_out: dict[CoreCandidate, str] = field(default_factory=dict)


def time_candidates(
    job: TimedJob, candidates: Sequence[CoreCandidate], memory: int, limits: Limits
) -> Timings:
    """Time as many candidates as fit. The first is the default, the reference in every group."""
    timings = Timings(candidates[0])
    others = candidates[1 : limits.max_settings]
    with job.start_timer(timings.default.flags) as default, suppress(OutOfTime):
        try:
            _TimingRun(job, default, limits, timings).run(others, memory)
        except RunError as error:
            raise RunError(f"train's default setting failed. {error}") from None
    if not timings.rounds:
        raise InputError(
            f"--time_budget={limits.time_budget:g} seconds ran out before anything was timed. "
            "Raise it."
        )
    timed = {candidate for turns in timings.rounds for candidate in turns}
    timings.left_out = {
        candidate: timings.left_out.get(candidate, NO_TIME if candidate in others else NOT_ASKED)
        for candidate in candidates
        if candidate not in timed
    }
    return timings


class _TimingRun:
    def __init__(self, job: TimedJob, default: Worker, limits: Limits, timings: Timings) -> None:
        """Measures the default, from which the others' needs are estimated."""
        self._job, self._limits, self._timings = job, limits, timings
        self._deadline = limits.started + limits.time_budget - _ENDING_SECONDS
        self._rounds = min(PLANNED_ROUNDS, limits.max_rounds)
        self._timers = {timings.default: default}
        default.answer(self._deadline)
        start = time.monotonic() - default.started
        warm = timings.warm_ups[timings.default] = self._ask(timings.default, "warm_up")
        plan = timings.default.plan
        self._costs = Costs(plan, job.replicated, start, warm.step_seconds, warm.peak_bytes)
        log.info("It started in %s, and a step takes %.3g s.", duration(start), warm.step_seconds)

    def run(self, waiting: Sequence[CoreCandidate], memory: int) -> None:
        while True:
            # Planned anew each time: a group's start tells more than the default's did.
            seconds = self._deadline - time.monotonic()
            groups, left_out = fit_to_budget(waiting, self._costs, seconds, memory, self._rounds)
            self._timings.left_out |= left_out
            if not groups:
                break
            needs = [self._costs.seconds(group, self._rounds) for group in groups]
            self._run_group(groups[0], time.monotonic() + seconds * needs[0] / sum(needs))
            waiting = [candidate for candidate in waiting if candidate not in groups[0]]
        if not self._timings.rounds:
            self._take_turns([], self._deadline)

    def _run_group(self, group: Sequence[CoreCandidate], end: float) -> None:
        log.info("Starting %d more, to take turns with the default.", len(group))
        with ExitStack() as stack:
            for candidate in self._start(group, stack):
                with self._dropping_on_failure(candidate):
                    self._timings.warm_ups[candidate] = self._ask(candidate, "warm_up")
            self._take_turns(
                [candidate for candidate in group if candidate in self._timings.warm_ups], end
            )

    def _start(self, group: Sequence[CoreCandidate], stack: ExitStack) -> list[CoreCandidate]:
        """Start a few at a time, in order, for as long as that leaves time for their turns."""
        costs, timers, waiting = self._costs, self._timers, list(group)
        # One more than planned for: much of a start is Python, on one core.
        at_once = min(costs.default.cores, costs.starts_at_once + 1)
        starting: list[CoreCandidate] = []
        ready: list[CoreCandidate] = []
        began = time.monotonic()
        while waiting or starting:
            while waiting and len(starting) < at_once:
                starting.append(candidate := waiting.pop(0))
                timers[candidate] = stack.enter_context(self._job.start_timer(candidate.flags))
            needed = costs.turns([*ready, starting[0]], min(_FEWEST_ROUNDS, self._rounds))
            patience = max(0.0, self._deadline - needed - time.monotonic())
            if not (answered := wait([timers[candidate].pipe for candidate in starting], patience)):
                break
            for candidate in [
                candidate for candidate in starting if timers[candidate].pipe in answered
            ]:
                starting.remove(candidate)
                with self._dropping_on_failure(candidate):
                    timers[candidate].answer(self._deadline)
                    ready.append(candidate)
        for candidate in starting:
            timers[candidate].kill()
        if ready:
            each = (time.monotonic() - began) / -(-len(ready) // costs.starts_at_once)
            self._costs = replace(costs, start_seconds=each)
        return ready

    def _take_turns(self, others: Sequence[CoreCandidate], end: float) -> None:
        alive, steps = [self._timings.default, *others], self._costs.steps_per_turn
        shuffler, began = random.Random(0), time.monotonic()
        log.info("Timing %d in turns, for at most %s.", len(alive), duration(max(0, end - began)))
        for number in range(self._limits.max_rounds):
            turns = {}
            # A new order each time, so that none always follows the same neighbour.
            for candidate in shuffler.sample(alive, len(alive)):
                with self._dropping_on_failure(candidate):
                    turns[candidate] = self._ask(candidate, "turn", number * steps, steps)
            alive = [candidate for candidate in alive if candidate in turns]
            self._timings.rounds.append(turns)
            now = time.monotonic()
            limit = end if number + 1 >= _FEWEST_ROUNDS else self._deadline
            if now + (now - began) / (number + 1) > limit:
                break

    def _ask(self, candidate: CoreCandidate, method: str, *arguments: int) -> Any:
        return self._timers[candidate].ask(method, *arguments, deadline=self._deadline)

    @contextmanager
    def _dropping_on_failure(self, candidate: CoreCandidate) -> Iterator[None]:
        """The study goes on without any candidate but the default."""
        try:
            yield
        except (InputError, RunError) as error:
            if candidate == self._timings.default:
                raise
            self._timers[candidate].kill()
            log.warning("The setting of %s failed. %s", candidate.plan, error)
            self._timings.left_out[candidate] = f"failed. {error}"
            for turns in self._timings.rounds:
                turns.pop(candidate, None)
