"""Chooses the core settings that are worth timing, and orders them by how much they tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from kjbert.config.settings import CoreSettings
from kjbert.jobs.train.planning import Planner
from kjbert.runtime.planning.cost_model import powers_of_two_up_to
from kjbert.runtime.planning.machine import Machine, plan_process
from kjbert.runtime.planning.plan import CorePlan, plan_cores

# Why a setting is timed. One setting can serve several of these.
DEFAULT = "train's default"
GIVEN = "your flags"
JAX_DEFAULT = "JAX's default"
EQUAL = "all three equal"
CORES = "cores varied"
DEVICES = "devices varied"
THREADS = "threads varied"
AUTOMATIC = "train's choice for the cores"

ONE_CORE = CorePlan(1, 1, 1)  # what speed-ups are measured from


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
    """Return each setting once: `train`'s default, then the most informative ones first.

    `replicated` counts the weights that each device copies. `given` holds the user's own flags.
    """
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
    most_devices = max(devices, min(batch_size, 2 * all_cores if all_cores <= 8 else all_cores))
    device_counts = {devices, *powers_of_two_up_to(most_devices)}
    thread_counts = {devices, threads, 2 * all_cores, *(n for n in counts if n > devices)}

    # JAX sizes its pool by the affinity mask, whatever the quota.
    jax_default = candidate(JAX_DEFAULT, all_cores, 1, len(machine.cpus))
    first = [default, candidate(EQUAL, 1, 1), jax_default]
    given_devices, given_threads = given.num_devices, given.intra_op_parallelism_threads
    if given_devices or given_threads:
        first.append(candidate(GIVEN, all_cores, given_devices, given_threads))
    series = [
        [candidate(DEVICES, all_cores, n) for n in _nearest_first(device_counts, devices)],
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
