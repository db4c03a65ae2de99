"""Binds each device's threads, weights and moments to its NUMA nodes."""

import ctypes
import logging
from pathlib import Path

import jax

from kjbert.runtime.machine import read_machine
from kjbert.runtime.nodes import homes, move
from kjbert.runtime.plan import CorePlan
from kjbert.training.step import State

log = logging.getLogger(__name__)

_MOST_CPUS = 1024  # as in c/crew.c


def bind_devices(library: Path, plan: CorePlan, state: State) -> None:
    """The native update works in place, so the state's memory stays where this puts it."""
    machine, bind = read_machine(), ctypes.CDLL(str(library)).kjbert_bind
    bind.argtypes = ctypes.c_long, ctypes.c_char_p, ctypes.c_bool
    found = homes(machine, plan) if max(cpu.number for cpu in machine.cpus) < _MOST_CPUS else []
    for device in range(jax.local_device_count("cpu")):
        bound = device < len(found)
        mask = sum(1 << cpu.number for cpu in (found[device] if bound else machine.cpus))
        bind(device, (mask % (1 << _MOST_CPUS)).to_bytes(_MOST_CPUS // 8, "little"), bound)
    if not found:
        return
    for array in jax.tree.leaves(state):
        for shard, cpus in zip(array.addressable_shards, found, strict=True):
            move(shard.data.unsafe_buffer_pointer(), shard.data.nbytes, {cpu.node for cpu in cpus})
    log.info("The %d devices are bound to %d NUMA nodes.", len(found), len(machine.nodes))
