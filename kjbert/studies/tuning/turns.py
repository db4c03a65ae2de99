"""Runs the candidates in groups. Within a group they take turns on the same batches."""

import logging
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

from kjbert.errors import InputError, RunError
from kjbert.studies.tuning.candidates import (
    NO_TIME,
    PLANNED_ROUNDS,
    Candidate,
    Costs,
    fit_to_budget,
)
from kjbert.studies.tuning.messages import Job, Turn, WarmUp
from kjbert.studies.tuning.process import CandidateProcess, OutOfTime
from kjbert.wording import duration

log = logging.getLogger(__name__)

NOT_ASKED = "beyond --max_settings"
_FEWEST_ROUNDS = 3  # no further process is waited for at the cost of these
_ENDING_SECONDS = 2.0  # to end the processes and write the results


@dataclass(frozen=True)
class Limits:
    started: float  # by time.monotonic
    time_budget: float
    max_rounds: int
    max_settings: int | None


@dataclass
class Timings:
    default: Candidate
    rounds: list[dict[Candidate, Turn]] = field(default_factory=list)  # each has the default
    warm_ups: dict[Candidate, WarmUp] = field(default_factory=dict)
    left_out: dict[Candidate, str] = field(default_factory=dict)


def time_candidates(
    job: Job, candidates: Sequence[Candidate], parameters: int, memory: int, limits: Limits
) -> Timings:
    """The first candidate is the default, which is in every group as the common reference."""
    timings = Timings(candidates[0])
    others = candidates[1 : limits.max_settings]
    with closing(CandidateProcess(candidates[0], job)) as default, suppress(OutOfTime):
        try:
            _Study(job, default, limits, timings).run(others, parameters, memory)
        except RunError as error:
            raise RunError(f"train's default setting failed. {error}") from None
    if not timings.rounds:
        raise InputError(
            f"--time_budget={limits.time_budget:g} seconds ran out before anything was timed. "
            "Raise it."
        )
    timed = {one for turns in timings.rounds for one in turns}
    timings.left_out = {
        one: timings.left_out.get(one, NO_TIME if one in others else NOT_ASKED)
        for one in candidates
        if one not in timed
    }
    return timings


class _Study:
    def __init__(
        self, job: Job, default: CandidateProcess, limits: Limits, timings: Timings
    ) -> None:
        self._job, self._default, self._limits, self._timings = job, default, limits, timings
        self._deadline = limits.started + limits.time_budget - _ENDING_SECONDS
        self._rounds = min(PLANNED_ROUNDS, limits.max_rounds)

    def run(self, waiting: Sequence[Candidate], parameters: int, memory: int) -> None:
        timings = self._timings
        self._measure_default(parameters)
        while True:
            # Planned anew each time: a group's start tells more than the default's did.
            seconds = self._deadline - time.monotonic()
            groups, left_out = fit_to_budget(waiting, self._costs, seconds, memory, self._rounds)
            timings.left_out |= left_out
            if not groups:
                break
            needs = [self._costs.seconds(group, self._rounds) for group in groups]
            self._run_group(groups[0], time.monotonic() + seconds * needs[0] / sum(needs))
            waiting = [one for one in waiting if one not in groups[0]]
        if not timings.rounds:
            self._take_turns([], self._deadline)

    def _measure_default(self, parameters: int) -> None:
        default, deadline, timings = self._default, self._deadline, self._timings
        plan = default.candidate.plan
        default.answer(deadline)
        start_seconds = time.monotonic() - default.started
        warm = timings.warm_ups[default.candidate] = default.ask(deadline, "warm_up")
        self._costs = Costs(plan, parameters, start_seconds, warm.step_seconds, warm.peak_bytes)
        log.info(
            "It started in %s, and a step takes %.3g s.", duration(start_seconds), warm.step_seconds
        )

    def _run_group(self, group: Sequence[Candidate], end: float) -> None:
        log.info("Starting %d more, to take turns with the default.", len(group))
        with ExitStack() as stack:
            warmed = []
            for process in self._start(group, stack):
                with self._excusing(process):
                    warm = process.ask(self._deadline, "warm_up")
                    self._timings.warm_ups[process.candidate] = warm
                    warmed.append(process)
            self._take_turns(warmed, end)

    def _start(self, group: Sequence[Candidate], stack: ExitStack) -> list[CandidateProcess]:
        """Start a few at a time, in order, for as long as that leaves time for their turns."""
        costs, waiting = self._costs, list(group)
        # One more than planned for: much of a start is Python, on one core.
        at_once = min(costs.default.cores, costs.starts_at_once + 1)
        starting: list[CandidateProcess] = []
        ready: list[CandidateProcess] = []
        began = time.monotonic()
        while waiting or starting:
            while waiting and len(starting) < at_once:
                process = CandidateProcess(waiting.pop(0), self._job)
                starting.append(stack.enter_context(closing(process)))
            members = [process.candidate for process in (*ready, starting[0])]
            latest = self._deadline - costs.turns(members, min(_FEWEST_ROUNDS, self._rounds))
            answered = wait([p.pipe for p in starting], max(0.0, latest - time.monotonic()))
            if not answered:
                break
            for process in [p for p in starting if p.pipe in answered]:
                starting.remove(process)
                with self._excusing(process):
                    process.answer(self._deadline)
                    ready.append(process)
        for process in starting:
            process.close()
        if ready:
            each = (time.monotonic() - began) / -(-len(ready) // costs.starts_at_once)
            self._costs = replace(costs, start_seconds=each)
        return ready

    def _take_turns(self, others: Sequence[CandidateProcess], end: float) -> None:
        alive, steps = [self._default, *others], self._costs.steps_per_turn
        shuffler, began = random.Random(0), time.monotonic()
        log.info("Timing %d in turns, for at most %s.", len(alive), duration(max(0, end - began)))
        for number in range(self._limits.max_rounds):
            turns = {}
            # A new order each time, so that none always follows the same neighbour.
            for process in shuffler.sample(alive, len(alive)):
                with self._excusing(process):
                    turns[process.candidate] = process.ask(
                        self._deadline, "turn", number * steps, steps
                    )
            alive = [process for process in alive if process.candidate in turns]
            self._timings.rounds.append(turns)
            now = time.monotonic()
            limit = end if number + 1 >= _FEWEST_ROUNDS else self._deadline
            if now + (now - began) / (number + 1) > limit:
                break

    @contextmanager
    def _excusing(self, process: CandidateProcess) -> Iterator[None]:
        """The study goes on without any candidate but the default."""
        try:
            yield
        except (InputError, RunError) as error:
            if process is self._default:
                raise
            process.close()
            log.warning("The setting of %s failed. %s", process.candidate.plan, error)
            self._timings.left_out[process.candidate] = f"failed. {error}"
            for turns in self._timings.rounds:
                turns.pop(process.candidate, None)
