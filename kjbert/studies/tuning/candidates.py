"""Chooses the core settings that are worth timing, and fits them to the time and the memory."""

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
class CoreCandidate:
    """A number of cores, devices and threads to time. `roles` says why it is timed."""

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
) -> list[CoreCandidate]:
    """Return each setting once: `train`'s default, then the most informative ones first."""
    all_cores = plan_process(machine, given, replicated, batch_size).cores

    def candidate(role: str, cores: int, devices: int, threads: int = 0) -> CoreCandidate:
        flags = CoreSettings(0 if cores == all_cores else cores, devices, threads)
        plan = plan_cores(
            flags, all_cores, machine.memory, replicated, batch_size, machine.whole_cores
        )
        if planner and not devices and (narrow := planner.narrowed(plan, flags)) != plan:
            return candidate(role, narrow.cores, narrow.devices)
        predicted = planner.seconds(plan) if planner else None
        return CoreCandidate(replace(flags, num_devices=plan.devices), plan, (role,), predicted)

    default = candidate(DEFAULT, all_cores, 0)
    devices, threads = default.plan.devices, default.plan.threads
    counts = powers_of_two_up_to(all_cores)
    # A small machine has so few settings that there is time to try more devices than cores.
    device_counts = powers_of_two_up_to(
        max(devices, min(batch_size, 2 * all_cores if all_cores <= 8 else all_cores))
    )
    thread_counts = {devices, threads, 2 * all_cores, *(n for n in counts if n > devices)}

    # JAX sizes its pool by the affinity mask, whatever the quota.
    first = [
        default,
        candidate(EQUAL, 1, 1),
        candidate(JAX_DEFAULT, all_cores, 1, len(machine.cpus)),
    ]
    if given.num_devices or given.intra_op_parallelism_threads:
        first.append(
            candidate(GIVEN, all_cores, given.num_devices, given.intra_op_parallelism_threads)
        )
    series = [
        [
            candidate(DEVICES, all_cores, n)
            for n in _nearest_first({devices, *device_counts}, devices)
        ],
        [candidate(THREADS, all_cores, devices, n) for n in _nearest_first(thread_counts, threads)],
        [candidate(EQUAL, n, n) for n in _coarse_first(counts)],
        [candidate(CORES, n, devices, threads) for n in _coarse_first(counts)],
        [candidate(AUTOMATIC, n, 0) for n in _coarse_first(counts)],
    ]
    # Each series gives one new setting in turn, so that a short budget leaves none of them empty.
    known = {option.plan for option in first}
    fresh = [[option for option in members if option.plan not in known] for members in series]
    in_turn = [option for row in zip_longest(*fresh) for option in row if option]
    merged: dict[CorePlan, CoreCandidate] = {}
    for option in (*first, *in_turn, *(option for members in series for option in members)):
        kept = merged.setdefault(option.plan, option)
        merged[option.plan] = replace(kept, roles=tuple(dict.fromkeys(kept.roles + option.roles)))
    return list(merged.values())


def _nearest_first(counts: set[int], centre: int) -> list[int]:
    return sorted(counts, key=lambda n: (abs(math.log2(n / centre)), -n))


def _coarse_first(counts: Sequence[int]) -> list[int]:
    """Order `counts` as the largest, the smallest, then always the one in the widest gap."""
    order = list(dict.fromkeys([len(counts) - 1, 0]))
    while rest := [i for i in range(len(counts)) if i not in order]:
        order.append(max(rest, key=lambda i: (min(abs(i - j) for j in order), i)))
    return [counts[i] for i in order]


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
        # A device's weights and gradient lack most word rows, so one fewer frees less than it adds.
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
    candidates: Sequence[CoreCandidate],
    costs: Costs,
    seconds: float,
    memory: int,
    rounds: int = PLANNED_ROUNDS,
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
        trial = [list(group) for group in groups]
        for group in trial:
            if need + sum(costs.memory(member.plan) for member in group) <= room:
                group.append(option)
                break
        else:
            trial.append([option])
        if sum(costs.seconds(group, rounds) for group in trial) <= seconds:
            groups = trial
        else:
            left_out[option] = NO_TIME
    return groups, left_out
