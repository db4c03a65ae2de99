"""Estimates a step's time on a described machine, from three measured rates. Nothing is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kjbert.config.settings import CoreSettings
from kjbert.data.packing import balance
from kjbert.runtime.machine import Company, Cpu, Machine, plan_machine, plan_process
from kjbert.runtime.plan import CorePlan

# What a small machine cannot measure.
SATURATING_CORES = 4  # use all the memory bandwidth that one process has
NETWORK_BYTES = 1.25e9  # a second: 10 Gb/s
_MEMORY = 256 << 30
# Name, hosts, NUMA nodes of a host, cores of a node.
MACHINES = (
    ("8 cores", 1, 1, 8),
    ("16 cores", 1, 1, 16),
    ("64 cores, 8 NUMA nodes", 1, 8, 8),
    ("4 hosts of 16 cores", 4, 1, 16),
)


@dataclass(frozen=True)
class Rates:
    """A second. The first two are of one core, alone or beside a second that does the same."""

    matmul_flops: float
    memory_bytes: float  # read and written
    all_reduce_bytes: float  # of a vector that two processes sum


@dataclass(frozen=True)
class Work:
    flops_per_token: float
    parameters: int
    batch_bytes: int  # of the weights, without the word rows that a batch lacks
    updated_bytes: int  # without those that the training set lacks


def step_seconds(
    work: Work,
    rates: Rates,
    batches: Sequence[np.ndarray],
    plan: CorePlan,
    processes: int = 1,
    hosts: int = 1,
) -> dict[str, float]:
    """The parts of a mean step, which do not overlap. `batches` holds the examples' lengths."""
    busiest = np.mean(
        [
            max(share.sum() for share in balance(lengths, lengths, processes * plan.devices))
            for lengths in batches
        ]
    )
    # Each device reads its weights both ways, and writes a whole gradient. The update reads all
    # gradients twice, for the norm and for the step, and a weight with its two moments once. It
    # writes the moments, and each device's weights.
    passes = 4 * plan.devices + 5
    if processes > 1:  # a process adds up its devices' gradients before the ring does
        passes += 3 * plan.devices
    traffic = 2 * plan.devices * work.batch_bytes + passes * work.updated_bytes
    link = min(rates.all_reduce_bytes, NETWORK_BYTES) if hosts > 1 else rates.all_reduce_bytes
    device_flops = rates.matmul_flops * plan.threads / plan.devices
    return {
        "matmul": float(busiest * work.flops_per_token / device_flops),
        "memory": traffic / (rates.memory_bytes * min(plan.cores, SATURATING_CORES)),
        # In a ring each process sends 2 (P - 1) / P of the vector, which is all of it for two.
        "all_reduce": 2 * (processes - 1) / processes * work.batch_bytes / link,
    }


def estimates(work: Work, rates: Rates, batches: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    """For each of `MACHINES`, under its default plan."""
    rows, size, automatic = [], len(batches[0]), CoreSettings()
    for name, hosts, nodes, cores in MACHINES:
        machine = Machine(tuple(Cpu(0, n // cores, n, n) for n in range(nodes * cores)), _MEMORY)
        plans = [one.cores for one in plan_machine(machine, automatic, work.parameters, size)]
        if hosts > 1:
            plan = plan_process(machine, automatic, work.parameters, size, Company(hosts))
            plans = [plan] * hosts
        parts = step_seconds(work, rates, batches, plans[0], len(plans), hosts)
        seconds = sum(parts.values())
        rows.append(
            {
                "machine": name,
                "batch": size,
                "processes": len(plans),
                "devices": plans[0].devices,
                "parts": parts,
                "seconds": seconds,
                "tokens_per_second": float(np.mean([one.sum() for one in batches])) / seconds,
            }
        )
    return rows
