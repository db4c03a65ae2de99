"""Times the candidates in groups that fit the time and the memory. A group's members take turns."""

import logging
import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

from kjbert.errors import InputError, RunError
from kjbert.runtime.planning.plan import CorePlan
from kjbert.studies.step_timer import PROFILED_STEPS, TimedJob, Turn, WarmUp
from kjbert.studies.tuning.candidates import ONE_CORE, CoreCandidate
from kjbert.studies.tuning.request import TuningRequest
from kjbert.studies.worker import Worker
from kjbert.wording import duration

log = logging.getLogger(__name__)

# Why a candidate is left out.
NO_TIME = "not within the time budget"
NO_MEMORY = "not enough memory beside the default"
NOT_ASKED = "beyond --max_settings"

PLANNED_ROUNDS = 6  # with fewer, hardly any difference stands out from the noise
_FEWEST_ROUNDS = 3  # a slow process is not waited for if that would leave time for fewer
_TURN_SECONDS = 0.5  # on one core
_SCALING = 0.8  # a guess, for planning only: speed grows as cores to this power
_CORES_PER_START = 4  # the cores that a starting process keeps busy
_ENDING_SECONDS = 2.0  # to end the processes and write the results


@dataclass(frozen=True)
class Costs:
    """The measured costs of the default setting, from which those of the others are estimated."""

    default: CorePlan
    replicated: int  # weights of which each device holds a copy
    start_seconds: float  # imports, reading the weights, compilation
    step_seconds: float
    peak_bytes: int

    @property
    def starts_at_once(self) -> int:
        """The number of processes that are expected to start side by side."""
        return max(1, self.default.cores // _CORES_PER_START)

    @property
    def steps_per_turn(self) -> int:
        """The number of steps in each setting's turn."""
        return max(1, round(_TURN_SECONDS / self.step(ONE_CORE)))

    def step(self, plan: CorePlan) -> float:
        """Estimate the seconds of a step under `plan`."""
        return self.step_seconds * (self.default.cores / min(plan.cores, plan.threads)) ** _SCALING

    def memory(self, plan: CorePlan) -> int:
        """Estimate the peak bytes of a process under `plan`."""
        more = plan.devices - self.default.devices
        # Bytes for each weight. Both are cautious: a device seldom touches all word embeddings.
        each = (8 if more > 0 else 6) * self.replicated
        return max(self.peak_bytes + more * each, self.peak_bytes // self.default.devices)

    def turns(self, group: Sequence[CoreCandidate], rounds: int) -> float:
        """Estimate the seconds for a group's warm-up, profile and `rounds` beside the default."""
        step_sum = sum(self.step(option.plan) for option in group)
        turns = rounds * self.steps_per_turn * (step_sum + self.step_seconds)
        return (1 + PROFILED_STEPS) * step_sum + turns

    def seconds(self, group: Sequence[CoreCandidate], rounds: int) -> float:
        """Estimate the seconds for a group, including the start of its processes."""
        starts = math.ceil(len(group) / self.starts_at_once)
        return starts * self.start_seconds + self.turns(group, rounds)


def fit_to_budget(
    candidates: Sequence[CoreCandidate], costs: Costs, seconds: float, memory: int, rounds: int
) -> tuple[list[list[CoreCandidate]], dict[CoreCandidate, str]]:
    """Return groups to run one after another beside the default, and why others are left out.

    `candidates` lacks the default, which is running already. `memory` is for it and one group.
    """
    room = memory - costs.peak_bytes
    groups: list[list[CoreCandidate]] = []
    left_out = {}
    for option in candidates:
        need = costs.memory(option.plan)
        if need > room:
            left_out[option] = NO_MEMORY
            continue
        extended = [list(group) for group in groups]
        for group in extended:
            if need + sum(costs.memory(member.plan) for member in group) <= room:
                group.append(option)
                break
        else:
            extended.append([option])
        if sum(costs.seconds(group, rounds) for group in extended) <= seconds:
            groups = extended
        else:
            left_out[option] = NO_TIME
    return groups, left_out


@dataclass
class Timings:
    """What was measured of each candidate, and why the others were left out."""

    default: CoreCandidate
    rounds: list[dict[CoreCandidate, Turn]] = field(default_factory=list)  # each has the default
    warm_ups: dict[CoreCandidate, WarmUp] = field(default_factory=dict)
    left_out: dict[CoreCandidate, str] = field(default_factory=dict)


class TimingRun:
    """Times the `candidates` of a job. The first is the default, and is in every group."""

    def __init__(
        self, job: TimedJob, candidates: Sequence[CoreCandidate], request: TuningRequest
    ) -> None:
        self._job, self._candidates, self._request = job, candidates, request
        self._deadline = request.started + request.time_budget - _ENDING_SECONDS
        self._rounds = min(PLANNED_ROUNDS, request.max_rounds)
        self._timings = Timings(candidates[0])
        self._timers: dict[CoreCandidate, Worker] = {}

    def run(self, memory: int) -> Timings:
        """Time as many candidates as fit the time budget and `memory` bytes."""
        timings, others = self._timings, self._candidates[1 : self._request.max_settings]
        with self._start_timer(timings.default), suppress(TimeoutError):
            self._measure_default()
            self._run_groups(others, memory)
        if not timings.rounds:
            raise InputError(
                f"--time_budget={self._request.time_budget:g} seconds ran out before anything was "
                "timed. Raise it."
            )
        timings.left_out = {
            each: timings.left_out.get(each, NO_TIME if each in others else NOT_ASKED)
            for each in self._candidates
            if not any(each in turns for turns in timings.rounds)
        }
        return timings

    def _start_timer(self, candidate: CoreCandidate) -> Worker:
        timer = Worker("kjbert.studies.step_timer:StepTimer", self._job, candidate.flags)
        self._timers[candidate] = timer
        return timer

    def _measure_default(self) -> None:
        """Warm the default setting up. The other settings' costs are estimated from its own."""
        default = self._timings.default
        with self._dropping_on_failure(default) as timer:
            timer.answer(self._deadline)
            start = time.monotonic() - timer.started
            warm = self._timings.warm_ups[default] = timer.ask("warm_up", deadline=self._deadline)
        step = warm.step_seconds
        self._costs = Costs(default.plan, self._job.replicated, start, step, warm.peak_bytes)
        log.info("It started in %s, and a step takes %.3g s.", duration(start), step)

    def _run_groups(self, waiting: Sequence[CoreCandidate], memory: int) -> None:
        warm_ups = self._timings.warm_ups
        while True:
            # The groups are planned anew each time, since each start improves the estimates.
            seconds = self._deadline - time.monotonic()
            groups, left_out = fit_to_budget(waiting, self._costs, seconds, memory, self._rounds)
            self._timings.left_out |= left_out
            if not groups:
                break
            needs = [self._costs.seconds(group, self._rounds) for group in groups]
            end = time.monotonic() + seconds * needs[0] / sum(needs)
            log.info("Starting %d more, to take turns with the default.", len(groups[0]))
            with ExitStack() as stack:
                for candidate in self._start(groups[0], stack):
                    with self._dropping_on_failure(candidate) as timer:
                        warm_ups[candidate] = timer.ask("warm_up", deadline=self._deadline)
                self._take_turns([each for each in groups[0] if each in warm_ups], end)
            waiting = [candidate for candidate in waiting if candidate not in groups[0]]
        if not self._timings.rounds:
            self._take_turns([], self._deadline)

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
                starting.append(waiting.pop(0))
                stack.enter_context(self._start_timer(starting[-1]))
            needed = costs.turns([*ready, starting[0]], min(_FEWEST_ROUNDS, self._rounds))
            patience = max(0.0, self._deadline - needed - time.monotonic())
            if not (answered := wait([timers[candidate].pipe for candidate in starting], patience)):
                break
            for candidate in [each for each in starting if timers[each].pipe in answered]:
                starting.remove(candidate)
                with self._dropping_on_failure(candidate) as timer:
                    timer.answer(self._deadline)
                    ready.append(candidate)
        for candidate in starting:
            timers[candidate].kill()
        if ready:
            seconds = (time.monotonic() - began) / math.ceil(len(ready) / costs.starts_at_once)
            self._costs = replace(costs, start_seconds=seconds)
        return ready

    def _take_turns(self, others: Sequence[CoreCandidate], end: float) -> None:
        alive, steps = [self._timings.default, *others], self._costs.steps_per_turn
        shuffler, began = random.Random(0), time.monotonic()
        log.info("Timing %d in turns, for at most %s.", len(alive), duration(max(0, end - began)))
        for number in range(self._request.max_rounds):
            turns, first = {}, number * steps
            # A new order each time, so that none always follows the same neighbour.
            for candidate in shuffler.sample(alive, len(alive)):
                with self._dropping_on_failure(candidate) as timer:
                    turns[candidate] = timer.ask("turn", first, steps, deadline=self._deadline)
            alive = [candidate for candidate in alive if candidate in turns]
            self._timings.rounds.append(turns)
            now = time.monotonic()
            limit = end if number + 1 >= _FEWEST_ROUNDS else self._deadline
            if now + (now - began) / (number + 1) > limit:
                break

    @contextmanager
    def _dropping_on_failure(self, candidate: CoreCandidate) -> Iterator[Worker]:
        """Give the candidate's timer. If it fails, go on without it, unless it is the default."""
        try:
            yield self._timers[candidate]
        except (InputError, RunError) as error:
            if candidate == self._timings.default:
                raise type(error)(f"train's default setting failed. {error}") from None
            self._timers[candidate].kill()
            log.warning("The setting of %s failed. %s", candidate.plan, error)
            self._timings.left_out[candidate] = f"failed. {error}"
            for turns in self._timings.rounds:
                turns.pop(candidate, None)
