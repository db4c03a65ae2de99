"""Sets the process up before JAX loads, when devices and threads can still be chosen."""

import dataclasses
import logging
import math
import operator
import os
import re
import sys
from typing import NamedTuple

from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError
from kjbert.model.families import family_of
from kjbert.model.spec import Architecture
from kjbert.model.weights import parameter_count, step_parameter_count, weight_shapes
from kjbert.runtime.planning.cores import allowed_cpus, restrict_to, usable_cores
from kjbert.runtime.planning.machine import (
    ALONE,
    ProcessCounts,
    interleave,
    plan_process,
    read_machine,
)
from kjbert.runtime.planning.memory import check_memory, keep_heap, reserve_blas_buffer
from kjbert.runtime.planning.plan import ACTIVATION_BYTES, CorePlan, memory_needed
from kjbert.wording import count

log = logging.getLogger(__name__)

_DEVICE_COUNT = "--xla_force_host_platform_device_count"
# XLA ends the process when a device has waited 40 s for another, as it may after Ctrl-Z.
_COLLECTIVE_TIMEOUTS = [
    f"--xla_cpu_collective_call_{name}_seconds={7 * 24 * 3600}"
    for name in ("terminate_timeout", "warn_stuck_timeout")
]
_started: list[CorePlan] = []  # the plan of this process, once it has one
_automatic: list[CorePlan] = []  # the same plan, if kjbert chose its number of devices


class TrainingMemory(NamedTuple):
    """The choices that decide how much memory training a model takes."""

    frozen_blocks: int
    has_replicas: bool  # whether each device holds its own copy of the weights
    pack: bool


def start_runtime(
    settings: CoreSettings,
    architecture: Architecture,
    batch_size: int | None,
    process_counts: ProcessCounts = ALONE,
    training: TrainingMemory | None = None,
) -> CorePlan:
    """Choose, apply and return the numbers of cores, devices and threads for this process.

    If JAX is already running, only check the settings against it. `batch_size` is None for a job
    that does not train. The memory is checked for `training` if given, and else for predicting.
    """
    if _started or _jax_is_running():
        return _log_placement(_check_running(settings), settings, batch_size)
    flags = os.environ.get("XLA_FLAGS", "")
    if not settings.num_devices and (counts := re.findall(rf"{_DEVICE_COUNT}=(\d+)", flags)):
        settings = dataclasses.replace(settings, num_devices=int(counts[-1]))
    replicated = parameter_count(architecture) if training and training.has_replicas else 0
    plan = plan_process(read_machine(), settings, replicated, batch_size, process_counts)
    _check_memory(plan, architecture, training)
    reserve_blas_buffer(operator.matmul)
    _warn_of_idle_devices(plan, batch_size and -(-batch_size // process_counts.in_job))
    if settings.num_cores and not restrict_to(plan.cores):
        log.warning("This system cannot pin a process to cores: --num_cores only sizes the pools.")
    if 0 < settings.intra_op_parallelism_threads < plan.threads:
        message = "XLA's pool has at least a thread for each device, so it gets %d, not %d."
        log.warning(message, plan.threads, settings.intra_op_parallelism_threads)
    ours = (_DEVICE_COUNT, *_COLLECTIVE_TIMEOUTS)
    user_flags = [word for word in flags.split() if not word.startswith(ours)]
    os.environ.update(
        KERAS_BACKEND="jax",
        JAX_PLATFORMS="cpu",
        # XLA drops all that follows a word that is not one of its flags, so ours goes first.
        XLA_FLAGS=" ".join([f"{_DEVICE_COUNT}={plan.devices}", *_COLLECTIVE_TIMEOUTS, *user_flags]),
        PJRT_NPROC=str(plan.threads),
    )
    os.environ.setdefault("RAYON_NUM_THREADS", str(plan.cores))
    if len(nodes := {cpu.node for cpu in read_machine().cpus}) > 1 and interleave(nodes):
        log.info("The memory is spread over %d NUMA nodes.", len(nodes))
    keep_heap()
    # Between steps the main thread would otherwise wait 5 ms for the packing thread's GIL.
    sys.setswitchinterval(0.0002)
    _started[:], _automatic[:] = [plan], [] if settings.num_devices else [plan]
    return _log_placement(plan, settings, batch_size)


def _log_placement(plan: CorePlan, settings: CoreSettings, batch_size: int | None) -> CorePlan:
    """Honour --log_device_placement outside training, which logs it itself. Return the plan."""
    if settings.log_device_placement and batch_size is None:
        log.info(
            "Placement: %s on the CPUs %s, with one copy of the weights for all. The native "
            "kernels use no XLA device; a model that runs on XLA has %s.",
            count(plan.threads, "thread"),
            ", ".join(map(str, sorted(allowed_cpus()))),
            count(plan.devices, "host device"),
        )
    return plan


def is_automatic(plan: CorePlan) -> bool:
    """Return whether kjbert chose the plan's devices, and not a flag or an earlier use of JAX."""
    return plan in _automatic


def running_plan() -> CorePlan:
    """Return the plan that was applied, or that of a JAX which other code has started."""
    if not _started:
        import jax

        devices, cores = jax.local_device_count("cpu"), usable_cores()
        _started.append(CorePlan(cores, devices, max(cores, devices)))
    return _started[0]


def _check_memory(
    plan: CorePlan, architecture: Architecture, training: TrainingMemory | None
) -> None:
    parameters, threads = parameter_count(architecture), plan.threads + plan.devices
    if training is None:  # all devices read one copy of the weights
        check_memory(threads, False, 4 * parameters, 8 * parameters)
        return
    # Of the embeddings, only the words that occur may be trained.
    frozen = max(1, training.frozen_blocks)
    frozen_names = family_of(architecture).frozen_weights(architecture, frozen)
    shapes = weight_shapes(architecture)
    trained = sum(math.prod(shapes[name]) for name in shapes.keys() - frozen_names)
    in_step = step_parameter_count(architecture) if training.pack else parameters
    replicas = plan.devices if training.has_replicas else 0
    peak = 4 * (parameters - in_step) + memory_needed(
        in_step,
        replicas,
        frozen=in_step - trained if training.frozen_blocks else 0,
        activations=min(ACTIVATION_BYTES, 32 * parameters),
        others=0,
    )
    # At the least, it holds all weights, and two moments and a gradient for the trained ones.
    check_memory(threads, True, 4 * parameters + (12 + 8 * replicas) * trained, peak)


def _warn_of_idle_devices(plan: CorePlan, examples: int | None) -> None:
    if plan.devices > 4 * plan.cores:
        resource = count(plan.cores, "core")
    elif examples and plan.devices > 2 * examples:
        resource = f"a batch of {count(examples, 'example')}"
    else:
        return
    log.warning(
        "%d devices are far too many for %s: each takes memory and time. Give --num_devices=%d.",
        *(plan.devices, resource, min(plan.cores, examples or plan.cores)),
    )


def _jax_is_running() -> bool:
    """JAX has no public question for this, but it refuses a new number of devices once it runs."""
    if "jax" not in sys.modules:
        return False
    import jax

    before = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(before) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", before)
    return False


def _check_running(settings: CoreSettings) -> CorePlan:
    plan = running_plan()
    devices = settings.num_devices or plan.devices
    for flag, wanted, actual in (
        ("num_devices", max(devices, plan.devices), plan.devices),  # fewer will do
        ("num_cores", settings.num_cores, plan.cores),
        ("intra_op_parallelism_threads", settings.intra_op_parallelism_threads, plan.threads),
    ):
        if wanted not in (0, actual):
            raise InputError(
                f"{flag}={wanted}, but JAX is already running in this process with {actual}, and "
                f"that cannot be changed. Leave {flag} out, or call kjbert in a new process before "
                "anything else uses JAX."
            )
    return dataclasses.replace(plan, devices=devices)
