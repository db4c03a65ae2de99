"""Chooses the numbers of cores, devices and threads."""

from dataclasses import dataclass

from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError

EXAMPLES_PER_DEVICE = 4  # with fewer, a device spends its time reading weights
_MOST_DEVICES = 16  # each adds a whole gradient to sum


@dataclass(frozen=True)
class CorePlan:
    cores: int
    devices: int
    threads: int  # in XLA's pool, which all devices share

    @property
    def threads_a_device(self) -> int:
        return -(-self.threads // self.devices)

    def __str__(self) -> str:
        devices = _count(self.devices, "XLA host device")
        return f"{_count(self.cores, 'core')}, {devices}, {_count(self.threads, 'thread')}"


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def memory_needed(parameters: int, devices: int) -> int:
    """The bytes of a process that trains.

    Two moments, a snapshot and a checkpoint are shared. Each device adds its weights, a gradient
    and one tile's activations.
    """
    return 24 * parameters + (1 << 30) + devices * (8 * parameters + (512 << 20))


def plan_cores(
    settings: CoreSettings,
    available: int,
    memory: int,
    parameters: int,
    batch_size: int | None,
    whole_cores: int | None = None,
) -> CorePlan:
    """Fill in what the flags leave open. `batch_size` is None for a job that does not train.

    `available` counts hyperthreads, and `whole_cores` the cores that they lie on.
    """
    if settings.num_cores > available:
        raise InputError(
            f"--num_cores={settings.num_cores}, but this process may use only {available}. "
            "Lower it, or leave it out to use them all."
        )
    cores = settings.num_cores or available
    devices = settings.num_devices
    if not devices:
        # The threads that the user allows are a bound too: XLA's pool has one for each device.
        most = min(cores, max(2, settings.intra_op_parallelism_threads or cores))
        if batch_size is not None:
            shared = memory_needed(parameters, 0)
            fitting = int((0.8 * memory - shared) // (memory_needed(parameters, 1) - shared))
            most = min(most, _MOST_DEVICES, max(2, min(batch_size // EXAMPLES_PER_DEVICE, fitting)))
        devices = most
    asked = settings.intra_op_parallelism_threads
    # Two parts of one matmul gain nothing from sharing a core, so the pool leaves hyperthreads out.
    pool = asked or settings.num_cores or min(cores, whole_cores or cores)
    return CorePlan(cores, devices, max(devices, pool))
