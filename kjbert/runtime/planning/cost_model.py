"""Predicts the time of a training step on the native kernels, and chooses the plan by it.

docs/scaling.md gives the formula and its assumptions.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kjbert.config.settings import CoreSettings
from kjbert.model.families import family_of
from kjbert.model.families.family import LayerCost
from kjbert.model.heads import head_of
from kjbert.model.spec import Architecture
from kjbert.runtime.planning.plan import ACTIVATION_BYTES, CorePlan

# What two cores cannot show.
SATURATING_CORES = 4  # use all the memory bandwidth of a NUMA node
REMOTE_SHARE = 0.5  # of that bandwidth remains where the memory is spread over several nodes
WAKE_SECONDS = 5e-6  # until a thread that has not yet gone to sleep works
NETWORK_BYTES = 1.25e9  # a second: 10 Gb/s

_LOOPS, _BARRIERS = 50, 2  # parallel loops and barriers in a layer's two passes
_UPDATE_BYTES = 32  # that the update reads or writes for a weight, apart from its packed forms
_PACKED_BYTES = {"int8": 1, "int16": 2}  # of a weight, in each of its two forms; otherwise 4
_MOST_TOKENS = 8192  # of a micro-batch; more would only leave the caches
_LEAST_GAIN = 1.02  # for which a plan with more cores or devices is taken


def micro_batch_tokens(arch: Architecture) -> int:
    """Return how many tokens go through a step at a time.

    The model alone decides it, since it decides which examples are sampled against each other.
    """
    floats = arch.num_hidden_layers * family_of(arch).layer_cost(arch).saved_floats
    token_bytes = 4 * (floats + head_of(arch).saved_floats(arch))
    return min(_MOST_TOKENS, max(1, int(ACTIVATION_BYTES // token_bytes)))


class Rates(NamedTuple):
    """What one core does in a second."""

    matmul: float  # operations of the dense layers, with the packing of their operands
    attention: float  # operations
    elements: float  # of a layer's two norms, forward and backward
    memory: float  # bytes, read or written
    serial: float = 1000.0  # steps, if only Python and XLA's own operations took time
    network: float = 1.5e9  # bytes of a vector that two processes sum


def typical_rates(precision: str) -> Rates:
    """Round figures. A plan must not depend on a timing, so that a command always means the
    same."""
    return Rates({"int8": 250e9, "int16": 150e9}.get(precision, 90e9), 40e9, 0.5e9, 20e9)


class KeptShares(NamedTuple):
    """What goes through the backward pass."""

    examples: float = 1.0
    input_rows: float = 1.0  # for the gradient of a dense layer's input
    weight_rows: float = 1.0


TYPICAL_KEPT_SHARES = KeptShares(0.6, 0.4, 0.25)


@dataclass(frozen=True)
class StepWork:
    """Of a step."""

    architecture: Architecture
    batches: np.ndarray  # [some, examples]: their lengths
    layers: int  # that are trained
    word_rows: int  # that are trained
    batch_words: int  # different ones in a batch
    precision: str = "int8"
    kept: KeptShares = TYPICAL_KEPT_SHARES

    @property
    def tokens(self) -> float:
        return float(self.batches.sum(1).mean())

    @property
    def micro_batches(self) -> int:
        return -(-int(self.tokens) // micro_batch_tokens(self.architecture))

    @property
    def dense_weights(self) -> int:
        return self.layers * self._layer_cost.weights

    @property
    def _layer_cost(self) -> LayerCost:
        return family_of(self.architecture).layer_cost(self.architecture)

    def amounts(self) -> Rates:
        """The work of a step, in the units of each rate."""
        arch, kept, hidden = self.architecture, self.kept, self.architecture.hidden_size
        # A head on [CLS] needs the last layer for that token alone, apart from its keys and values.
        is_short = head_of(arch).reads_only_cls and self.layers > 0
        layers = self.layers - is_short
        weights = layers * self._layer_cost.weights + is_short * self._layer_cost.key_value_weights
        # In int8, the weights' gradient takes int16, at half the speed.
        passes = 1 + kept.input_rows + kept.weight_rows * (2 if self.precision == "int8" else 1)
        squares = float(family_of(arch).attention_pairs(arch, self.batches).sum(1).mean())
        trained = self.dense_weights + self.word_rows * hidden
        return Rates(
            matmul=2 * weights * self.tokens * passes,
            attention=layers * hidden * squares * (4 + 10 * kept.input_rows),
            elements=layers * 2 * hidden * self.tokens * (1 + kept.examples),
            memory=_UPDATE_BYTES * trained + 2 * self.packed_bytes,
            serial=1,
            network=4 * (self.dense_weights + self.batch_words * hidden),
        )

    @property
    def packed_bytes(self) -> int:
        return self.dense_weights * _PACKED_BYTES.get(self.precision, 4)


class Topology(NamedTuple):
    """Where a plan runs."""

    nodes: int = 1  # NUMA, of one process
    processes: int = 1
    hosts: int = 1


def step_seconds(work: StepWork, rates: Rates, plan: CorePlan, site: Topology) -> dict[str, float]:
    """The parts of a mean step, which do not overlap."""
    alone = Rates(*(amount / rate for amount, rate in zip(work.amounts(), rates, strict=True)))
    cores, others, rounds = min(plan.cores, plan.threads), site.processes - 1, work.micro_batches
    spread = site.nodes * REMOTE_SHARE if site.nodes > 1 else 1
    streams = min(cores, SATURATING_CORES * spread)

    # Each device reads both packed forms of every weight, beside its arithmetic. The gradient is
    # written once, and read and written again for each further micro-batch.
    moved = (
        rounds * plan.devices * 2 * work.packed_bytes + (2 * rounds - 1) * 4 * work.dense_weights
    )
    products = max(alone.matmul / cores / site.processes, moved / rates.memory / streams)
    arithmetic = products + (alone.attention + alone.elements) / cores / site.processes
    waits = _LOOPS * np.log2(plan.threads_per_device) / 2 + _BARRIERS * np.log2(plan.devices)

    share = 2 * others / site.processes  # of the gradient, that each process sends
    summing = share * alone.network
    if site.hosts > 1:  # Only the wait for the network hides behind the last backward pass.
        waiting = share * work.amounts().network / NETWORK_BYTES - summing
        summing += max(0, waiting - arithmetic / 2 / rounds)
    return {
        "arithmetic": float(arithmetic),
        "update": float(alone.memory / streams),
        "serial": float(alone.serial + WAKE_SECONDS * waits * work.layers * rounds),
        "summing": float(summing),
    }


def fastest_plan(
    work: StepWork, rates: Rates, most: CorePlan, given: CoreSettings, site: Topology
) -> CorePlan:
    """Within `most`, and with two devices or more where that has them. The flags' choices stand."""
    if given.num_devices:
        return most
    fixed = given.num_cores or given.intra_op_parallelism_threads
    fewest = min(2, most.devices)
    plans = [
        replace(most, devices=devices)
        if threads == most.threads
        else CorePlan(min(threads, most.cores), devices, threads)
        for threads in ([most.threads] if fixed else powers_of_two_up_to(most.threads))
        for devices in sorted({*powers_of_two_up_to(most.devices), min(threads, most.devices)})
        if fewest <= devices <= threads
    ]
    seconds = [sum(step_seconds(work, rates, plan, site).values()) for plan in plans]
    return next(p for p, s in zip(plans, seconds, strict=True) if s <= _LEAST_GAIN * min(seconds))


def powers_of_two_up_to(top: int) -> list[int]:
    """The powers of two up to `top`, and itself."""
    return sorted({top, *(1 << power for power in range(top.bit_length()))})
