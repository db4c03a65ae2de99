"""Which settings are worth timing, and which of them fit the time and the memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from kjbert.config.settings import CoreSettings
from kjbert.jobs.train.planning import Planner
from kjbert.runtime.planning.cost_model import powers_of_two_up_to
from kjbert.runtime.planning.machine import Machine, plan_process
from kjbert.runtime.planning.plan import CorePlan, plan_cores
from kjbert.studies.step_timer import PROFILED_STEPS

# Why a setting is timed. One setting can serve several of these.
DEFAULT = "train's default"
GIVEN = "your flags"
JAX_DEFAULT = "JAX's default"
EQUAL = "all three equal"
CORES = "cores varied"
DEVICES = "devices varied"
THREADS = "threads varied"
AUTOMATIC = "train's choice for the cores"

NO_TIME = "not within the time budget"
NO_MEMORY = "not enough memory beside the default"

ONE_CORE = CorePlan(1, 1, 1)  # what speed-ups are measured from

PLANNED_ROUNDS = 6  # with fewer, hardly any difference stands out from the noise
_TURN_SECONDS = 0.5  # on one core
_SCALING = 0.8  # a guess, for planning only: speed grows as cores to this power
_CORES_PER_START = 4


@dataclass(frozen=True)
class Candidate:
    flags: CoreSettings  # with these, `train` arrives at `plan`
    plan: CorePlan
    roles: tuple[str, ...]
    predicted: float | None = None  # a step's seconds, by the cost model at its usual rates


def choose_candidates(
    machine: Machine,
    replicated: int,
    batch_size: int,
    given: CoreSettings,
    planner: Planner | None = None,
) -> list[Candidate]:
    """All the settings, each once: `train`'s default, then the most informative first."""
    every = plan_process(machine, given, replicated, batch_size).cores

    def candidate(role: str, cores: int, devices: int, threads: int = 0) -> Candidate:
        flags = CoreSettings(0 if cores == every else cores, devices, threads)
        plan = plan_cores(flags, every, machine.memory, replicated, batch_size, machine.whole_cores)
        if planner and not devices and (narrow := planner.narrowed(plan, flags)) != plan:
            return candidate(role, narrow.cores, narrow.devices)
        predicted = planner.seconds(plan) if planner else None
        return Candidate(replace(flags, num_devices=plan.devices), plan, (role,), predicted)

    default = candidate(DEFAULT, every, 0)
    devices, threads = default.plan.devices, default.plan.threads
    counts = powers_of_two_up_to(every)
    # A small machine has so few settings that there is time to try more devices than cores.
    device_counts = powers_of_two_up_to(
        max(devices, min(batch_size, 2 * every if every <= 8 else every))
    )
    thread_counts = {devices, threads, 2 * every, *(n for n in counts if n > devices)}

    # JAX sizes its pool by the affinity mask, whatever the quota.
    first = [default, candidate(EQUAL, 1, 1), candidate(JAX_DEFAULT, every, 1, len(machine.cpus))]
    if given.num_devices or given.intra_op_parallelism_threads:
        first.append(candidate(GIVEN, every, given.num_devices, given.intra_op_parallelism_threads))
    series = [
        [candidate(DEVICES, every, n) for n in _nearest_first({devices, *device_counts}, devices)],
        [candidate(THREADS, every, devices, n) for n in _nearest_first(thread_counts, threads)],
        [candidate(EQUAL, n, n) for n in _coarse_first(counts)],
        [candidate(CORES, n, devices, threads) for n in _coarse_first(counts)],
        [candidate(AUTOMATIC, n, 0) for n in _coarse_first(counts)],
    ]
    # Each series gives one new setting in turn, so that a short budget leaves none of them empty.
    known = {one.plan for one in first}
    fresh = [[one for one in members if one.plan not in known] for members in series]
    in_turn = [one for row in zip_longest(*fresh) for one in row if one]
    merged: dict[CorePlan, Candidate] = {}
    for one in (*first, *in_turn, *(one for members in series for one in members)):
        kept = merged.setdefault(one.plan, one)
        merged[one.plan] = replace(kept, roles=tuple(dict.fromkeys(kept.roles + one.roles)))
    return list(merged.values())


def _nearest_first(counts: set[int], centre: int) -> list[int]:
    return sorted(counts, key=lambda n: (abs(math.log2(n / centre)), -n))


def _coarse_first(counts: Sequence[int]) -> list[int]:
    """The largest and the smallest, then always the one in the widest gap."""
    order = list(dict.fromkeys([len(counts) - 1, 0]))
    while rest := [i for i in range(len(counts)) if i not in order]:
        order.append(max(rest, key=lambda i: (min(abs(i - j) for j in order), i)))
    return [counts[i] for i in order]


@dataclass(frozen=True)
class Costs:
    """What the default was measured to take, from which the others' needs are estimated."""

    default: CorePlan
    replicated: int  # weights of which each device holds a copy
    start_seconds: float  # imports, reading the weights, compilation
    step_seconds: float
    peak_bytes: int

    @property
    def starts_at_once(self) -> int:
        return max(1, self.default.cores // _CORES_PER_START)

    @property
    def steps_per_turn(self) -> int:
        return max(1, round(_TURN_SECONDS / self.step(ONE_CORE)))

    def step(self, plan: CorePlan) -> float:
        return self.step_seconds * (self.default.cores / min(plan.cores, plan.threads)) ** _SCALING

    def memory(self, plan: CorePlan) -> int:
        more = plan.devices - self.default.devices
        # A device's weights and gradient lack most word rows, so one fewer frees less than it adds.
        each = (8 if more > 0 else 6) * self.replicated
        return max(self.peak_bytes + more * each, self.peak_bytes // self.default.devices)

    def turns(self, group: Sequence[Candidate], rounds: int) -> float:
        """Seconds for the group's warm-up and profiled steps, and its rounds beside the default."""
        own = sum(self.step(one.plan) for one in group)
        turns = rounds * self.steps_per_turn * (own + self.step_seconds)
        return (1 + PROFILED_STEPS) * own + turns

    def seconds(self, group: Sequence[Candidate], rounds: int) -> float:
        starts = math.ceil(len(group) / self.starts_at_once)
        return starts * self.start_seconds + self.turns(group, rounds)


def fit_to_budget(
    candidates: Sequence[Candidate],
    costs: Costs,
    seconds: float,
    memory: int,
    rounds: int = PLANNED_ROUNDS,
) -> tuple[list[list[Candidate]], dict[Candidate, str]]:
    """Groups that run one after another, each beside the default; and why the rest are left out.

    `candidates` lacks the default, which is running already. `memory` is for it and one group.
    """
    room = memory - costs.peak_bytes
    groups: list[list[Candidate]] = []
    left_out = {}
    for one in candidates:
        need = costs.memory(one.plan)
        if need > room:
            left_out[one] = NO_MEMORY
            continue
        trial = [list(group) for group in groups]
        for group in trial:
            if need + sum(costs.memory(member.plan) for member in group) <= room:
                group.append(one)
                break
        else:
            trial.append([one])
        if sum(costs.seconds(group, rounds) for group in trial) <= seconds:
            groups = trial
        else:
            left_out[one] = NO_TIME
    return groups, left_out
