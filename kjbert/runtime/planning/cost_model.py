"""Predicts the time of a training step on the native kernels, and chooses the plan by it.

docs/scaling.md gives the formula and its assumptions.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kjbert.config.settings import CoreSettings
from kjbert.model.families import family_of
from kjbert.model.heads import head_of
from kjbert.model.spec import Architecture
from kjbert.runtime.planning.plan import ACTIVATION_BYTES, CorePlan

# These four are assumptions: they cannot be measured on two cores.
SATURATING_CORES = 4  # cores that use up the memory bandwidth of a NUMA node
REMOTE_SHARE = 0.5  # the share of that bandwidth that remains with memory on several nodes
WAKE_SECONDS = 5e-6  # the time until a spinning thread starts to work
NETWORK_BYTES = 1.25e9  # bytes a second, which is 10 Gb/s

_LOOPS, _BARRIERS = 50, 2  # parallel loops and barriers in a layer's forward and backward pass
_UPDATE_BYTES = 32  # the optimizer's memory traffic for one weight, apart from its packed copies
# A weight's mean size in its two packed copies. In other precisions it is 4.
_PACKED_BYTES = {"int8": 1, "int8_backward": 1.5, "int16": 2}
_MAX_TOKENS = 8192  # in a micro-batch; more would not fit the caches
_MIN_SPEEDUP = 1.02  # that justifies a plan with more cores or devices


def micro_batch_tokens(arch: Architecture) -> int:
    """Return the number of tokens in a micro-batch.

    It depends on the model alone, since gradient sampling compares the examples of a micro-batch.
    """
    floats = arch.num_hidden_layers * family_of(arch).layer_cost(arch).saved_floats
    token_bytes = 4 * (floats + head_of(arch).saved_floats(arch))
    return min(_MAX_TOKENS, max(1, int(ACTIVATION_BYTES // token_bytes)))


def rows_are_smaller(kept_rows: float, shape: tuple[int, ...], on_host: int) -> bool:
    """Return whether ranks send less as a dense layer's kept rows than as its gradient.

    Rows go to only one of a host's `on_host` ranks. A sum moves the gradient twice, but rows cost
    about twice as much a byte, since they are also copied, and multiplied on every host.
    """
    return kept_rows * sum(shape) / on_host < math.prod(shape)


class Rates(NamedTuple):
    """Holds how much of each kind of work one core does in a second."""

    matmul: float  # arithmetic operations of the dense layers, with the packing of their operands
    attention: float  # arithmetic operations of attention
    elements: float  # elements of a layer's two norms, forward and backward
    memory: float  # bytes, read or written
    serial: float = 1000.0  # steps, if only Python and XLA's own operations took time
    network: float = 1.5e9  # bytes of a vector that two processes sum


def typical_rates(precision: str) -> Rates:
    """Return fixed, round rates, so that a plan never depends on a timing."""
    matmul = {"int8": 250e9, "int8_backward": 170e9, "int16": 150e9}.get(precision, 90e9)
    return Rates(matmul, 40e9, 0.5e9, 20e9)


class KeptShares(NamedTuple):
    """Holds the fractions of a batch that gradient sampling keeps for the backward pass."""

    examples: float = 1.0
    input_rows: float = 1.0  # for the gradient of a dense layer's input
    weight_rows: float = 1.0  # for the gradient of a dense layer's weights


TYPICAL_KEPT_SHARES = KeptShares(0.6, 0.4, 0.25)


@dataclass(frozen=True)
class StepWork:
    """Describes the model and the batches from which the cost of a training step follows."""

    architecture: Architecture
    batches: np.ndarray  # [sampled batches, batch size]: the length of each example
    layers: int  # the number of trained layers
    word_rows: int  # the number of trained word embeddings
    batch_words: int  # the number of distinct token ids in a batch
    precision: str = "int8"
    kept: KeptShares = TYPICAL_KEPT_SHARES

    @property
    def tokens(self) -> float:
        """The mean number of tokens in a batch."""
        return float(self.batches.sum(1).mean())

    @property
    def dense_weights(self) -> int:
        """The number of trained weights in dense layers."""
        return self.layers * family_of(self.architecture).layer_cost(self.architecture).weights

    def amounts(self) -> Rates:
        """Return the amount of each kind of work in a step, in the units of its rate."""
        arch, kept, hidden = self.architecture, self.kept, self.architecture.hidden_size
        # A head on [CLS] needs the last layer for that token alone, apart from its keys and values.
        cls_only = head_of(arch).reads_only_cls and self.layers > 0
        layers = self.layers - cls_only
        cost = family_of(arch).layer_cost(arch)
        weights = layers * cost.weights + (cost.key_value_weights if cls_only else 0)
        weights += self.layers * cost.repeated_weights
        # In int8, the weights' gradient takes int16, at half the speed.
        passes = 1 + kept.input_rows + kept.weight_rows * (2 if self.precision == "int8" else 1)
        pairs = float(family_of(arch).attention_pairs(arch, self.batches).sum(1).mean())
        trained = self.dense_weights + self.word_rows * hidden
        return Rates(
            matmul=2 * weights * self.tokens * passes,
            attention=layers * hidden * pairs * (4 + 10 * kept.input_rows),
            elements=layers * 2 * hidden * self.tokens * (1 + kept.examples),
            memory=_UPDATE_BYTES * trained + 2 * self.packed_bytes,
            serial=1,
            network=4 * (self.dense_weights + self.batch_words * hidden),
        )

    @property
    def packed_bytes(self) -> float:
        """The size of one packed copy of the trained dense weights."""
        return self.dense_weights * _PACKED_BYTES.get(self.precision, 4)


class Topology(NamedTuple):
    """Counts the NUMA nodes, processes and hosts that a job runs on."""

    nodes: int = 1  # NUMA nodes of one process
    processes: int = 1
    hosts: int = 1


def step_seconds(
    work: StepWork, rates: Rates, plan: CorePlan, topology: Topology
) -> dict[str, float]:
    """Return the predicted seconds of each part of a mean step. The parts do not overlap."""
    one_core = Rates(*(amount / rate for amount, rate in zip(work.amounts(), rates, strict=True)))
    cores = min(plan.cores, plan.threads)
    micro_batches = -(-int(work.tokens) // micro_batch_tokens(work.architecture))
    nodes, processes, hosts = topology
    bandwidths = nodes * REMOTE_SHARE if nodes > 1 else 1
    streams, on_host = min(cores, SATURATING_CORES * bandwidths), processes // hosts

    # Each device reads both packed copies of every weight, beside its arithmetic. The gradient is
    # written once, and read and written again for each further micro-batch.
    bytes_moved = micro_batches * plan.devices * 2 * work.packed_bytes
    bytes_moved += (2 * micro_batches - 1) * 4 * work.dense_weights
    matmuls = max(one_core.matmul / cores / processes, bytes_moved / rates.memory / streams)
    arithmetic = matmuls + (one_core.attention + one_core.elements) / cores / processes
    waits = _LOOPS * np.log2(plan.threads_per_device) / 2 + _BARRIERS * np.log2(plan.devices)

    share = 2 * (processes - 1) / processes  # how much of the gradient each process sends
    # A layer has about 18 hidden sizes of x and dy for each kept row, which travel only once.
    rows = work.layers * 18 * work.architecture.hidden_size * work.tokens * work.kept.weight_rows
    spared = work.dense_weights - rows / on_host / 2 if rows / on_host < work.dense_weights else 0
    sent = share * (work.amounts().network - 4 * spared)
    summing = sent / rates.network
    if hosts > 1:  # Only the wait for the network hides behind the last backward pass.
        waiting = sent / NETWORK_BYTES - summing
        summing += max(0, waiting - arithmetic / 2 / micro_batches)
    return {
        "arithmetic": float(arithmetic),
        "update": float(one_core.memory / streams / on_host),
        "serial": float(one_core.serial + WAKE_SECONDS * waits * work.layers * micro_batches),
        "summing": float(summing),
    }


def fastest_plan(
    work: StepWork, rates: Rates, largest: CorePlan, settings: CoreSettings, topology: Topology
) -> CorePlan:
    """Return the smallest plan within `largest` that is predicted to be about the fastest.

    It keeps the numbers that `settings` fixes, and at least two devices if `largest` has two.
    """
    if settings.num_devices:
        return largest
    is_fixed = settings.num_cores or settings.intra_op_parallelism_threads
    plans = []
    for threads in [largest.threads] if is_fixed else powers_of_two_up_to(largest.threads):
        cores = largest.cores if threads == largest.threads else min(threads, largest.cores)
        counts = {*powers_of_two_up_to(largest.devices), min(threads, largest.devices)}
        for devices in sorted(counts):
            if min(2, largest.devices) <= devices <= threads:
                plans.append(CorePlan(cores, devices, threads))
    seconds = [sum(step_seconds(work, rates, plan, topology).values()) for plan in plans]
    return next(p for p, s in zip(plans, seconds, strict=True) if s <= _MIN_SPEEDUP * min(seconds))


def powers_of_two_up_to(top: int) -> list[int]:
    """Return the powers of two below `top`, followed by `top` itself."""
    return sorted({top, *(1 << power for power in range(top.bit_length()))})
