"""Predicts the time of a training step on the native kernels, and chooses the plan by it.

docs/scaling.md gives the formula and its assumptions. Nothing in it is fitted to whole steps.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from kjbert.config.settings import CoreSettings, TrainingSettings
from kjbert.data.capacity import plan_capacity
from kjbert.data.examples import JobData
from kjbert.data.packing import balance
from kjbert.runtime.plan import CorePlan
from kjbert.spec import Architecture

# What two cores cannot show.
SATURATING_CORES = 4  # use all the memory bandwidth of a NUMA node
REMOTE_SHARE = 0.5  # of that bandwidth remains where the memory is spread over several nodes
WAKE_SECONDS = 5e-6  # until a thread that has not yet gone to sleep works
NETWORK_BYTES = 1.25e9  # a second: 10 Gb/s

_FORKS = 48  # a layer's kernels share out their work that often: 6 times for each matrix
_SAMPLED_BATCHES = 8
_LEAST_GAIN = 1.02  # for which a plan with more cores or devices is taken


class Rates(NamedTuple):
    """Of one core, a second."""

    matmul: float  # operations, beyond what a product costs whatever its rows
    weights: float  # that cost: a weight is packed twice and its gradient is written
    attention: float  # operations
    elements: float  # of a layer's GELU and norms, forward and backward
    memory: float  # bytes, read or written
    ring: float = 1.5e9  # bytes of a vector that two processes sum


def usual_rates(precision: str) -> Rates:
    """Round figures. A plan must not depend on a timing, since it decides the rounding."""
    return Rates(100e9 if precision == "float32" else 250e9, 0.5e9, 15e9, 0.4e9, 12e9)


@dataclass(frozen=True)
class Work:
    """Of a step."""

    architecture: Architecture
    batches: np.ndarray  # [some, examples]: their lengths
    layers: int  # that are trained
    word_rows: int  # that are trained
    batch_words: int  # different ones in a batch

    @classmethod
    def of(cls, architecture: Architecture, data: JobData, training: TrainingSettings) -> Self:
        arch, shown = architecture.for_task(data.task), data.lessons
        frozen, size = training.frozen_blocks(arch), min(training.train_batch_size, len(shown))
        drawn = np.random.default_rng(0).integers(len(shown), size=(_SAMPLED_BATCHES, size))
        words = [np.count_nonzero(np.bincount(e.token_ids)) for e in (shown, shown.take(drawn[0]))]
        rows, used = (0, 0) if frozen else [arch.vocab_size] * 2 if arch.head == "words" else words
        layers = arch.num_hidden_layers - max(frozen - 1, 0)
        return cls(arch, shown.lengths[drawn], layers, int(rows), int(used))

    @property
    def tokens(self) -> float:
        return float(self.batches.sum(1).mean())

    @property
    def layer_weights(self) -> int:
        hidden = self.architecture.hidden_size
        return hidden * (4 * hidden + 2 * self.architecture.intermediate_size)

    def bytes_with(self, word_rows: int) -> int:
        return 4 * (self.layers * self.layer_weights + word_rows * self.architecture.hidden_size)

    def exchanged_bytes(self, devices: int) -> int:
        """Each device reads its slice of the others' gradients twice, and writes their weights'."""
        return 3 * (devices - 1) * self.bytes_with(self.word_rows)


class Site(NamedTuple):
    """Where a plan runs."""

    nodes: int = 1  # NUMA, of one process
    processes: int = 1
    hosts: int = 1


def step_seconds(work: Work, rates: Rates, plan: CorePlan, site: Site) -> dict[str, float]:
    """The parts of a mean step, which do not overlap."""
    arch, devices, hidden = work.architecture, plan.devices, work.architecture.hidden_size
    cores, threads = min(plan.cores, plan.threads), plan.threads_a_device
    shares = (balance(lengths, lengths, site.processes * devices) for lengths in work.batches)
    busiest = [max(each, key=np.sum) for each in shares]
    tokens, examples = np.mean([(share.sum(), len(share)) for share in busiest], axis=0)
    room = plan_capacity(arch, int(tokens), int(examples), int(work.batches.max()))
    tiles = 1 if room.tiles == 1 else -(-tokens // room.tokens)

    # A pooled head needs the last layer for [CLS] alone, apart from its keys and values.
    whole, last = (
        max(work.layers - (arch.head == "pooled"), 0),
        arch.head == "pooled" and work.layers,
    )
    weights: float = whole * work.layer_weights + bool(last) * 2 * hidden**2
    weights += (arch.head == "words") * 0.15 * arch.vocab_size * hidden
    squares = np.mean([share @ share for share in busiest])
    arithmetic = (
        6 * (tokens * weights + bool(last) * examples * work.layer_weights) / rates.matmul
        + 12 * whole * hidden * squares / rates.attention
        + tokens * whole * (arch.intermediate_size + 2 * hidden) / rates.elements
    )

    spread = site.nodes * REMOTE_SHARE if site.nodes > 1 else 1
    streams = min(cores, SATURATING_CORES * spread)
    # The update reads each gradient twice, reads a weight with its moments, writes the moments, and
    # writes each device's weights. A device with several tiles clears a sum and adds each to it.
    passes = 3 * devices + 5 + (room.tiles > 1) * devices * (1 + 3 * tiles)
    moving = devices * tiles * work.layers * work.layer_weights / rates.weights
    moving += passes * work.bytes_with(work.word_rows) / rates.memory

    # Threads wake each other in a binary tree, so this is how late the mean one starts.
    late = WAKE_SECONDS * np.log2(np.arange(1, threads + 1)).astype(int).mean()
    sent, others = work.bytes_with(work.batch_words), site.processes - 1
    arithmetic *= devices / cores
    # One thread adds up its process's gradients, and a ring sends 2 (P - 1) / P of the sum.
    ring = 2 * others / site.processes * sent
    summing = (3 * devices - 1) * sent / rates.memory + ring / rates.ring
    if site.hosts > 1:  # only the wait for the network hides behind the last tile's backward pass
        summing += max(0, ring / NETWORK_BYTES - ring / rates.ring - 2 / 3 * arithmetic / tiles)
    return {
        "arithmetic": float(arithmetic),
        "weights": float(moving / streams),
        "waking": float(late * _FORKS * work.layers * tiles),
        "summing": float(summing) if others else 0.0,
    }


def fastest_plan(
    work: Work, rates: Rates, most: CorePlan, given: CoreSettings, site: Site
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
        for threads in ([most.threads] if fixed else ladder(most.threads))
        for devices in sorted({*ladder(most.devices), min(threads, most.devices)})
        if fewest <= devices <= threads
    ]
    seconds = [sum(step_seconds(work, rates, plan, site).values()) for plan in plans]
    return next(p for p, s in zip(plans, seconds, strict=True) if s <= _LEAST_GAIN * min(seconds))


def ladder(top: int) -> list[int]:
    """The powers of two up to `top`, and itself."""
    return sorted({top, *(1 << power for power in range(top.bit_length()))})
