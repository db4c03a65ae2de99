"""Chooses the numbers of cores, devices and threads."""

from dataclasses import dataclass

from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError
from kjbert.wording import count

_EXAMPLES_PER_DEVICE = 4  # with fewer, a device spends its time reading weights
TILE_BYTES = 512 << 20  # of one tile's activations, at most
STUDY_MEMORY_SHARE = 0.85  # that a study fills, since its processes' needs are estimates
_MOST_DEVICES = 16  # each adds a whole gradient to sum


@dataclass(frozen=True)
class CorePlan:
    cores: int
    devices: int
    threads: int  # of all devices together, and of XLA's pool

    @property
    def threads_a_device(self) -> int:
        return -(-self.threads // self.devices)

    def __str__(self) -> str:
        devices = count(self.devices, "XLA host device")
        return f"{count(self.cores, 'core')}, {devices}, {count(self.threads, 'thread')}"


def memory_needed(
    parameters: int,
    devices: int,
    *,
    frozen: int = 0,
    activations: int = TILE_BYTES,
    others: int = 1 << 30,
) -> int:
    """The bytes of a process that trains. `others` is for its libraries and its data.

    Two moments, a snapshot and a checkpoint are shared. Each device adds its weights, a gradient
    and its activations. The `frozen` ones among the parameters have no moments and no gradient.
    """
    shared = 24 * parameters - 16 * frozen
    return others + shared + devices * (8 * parameters - 4 * frozen + activations)


def least_memory(parameters: int, trained: int, devices: int) -> int:
    """What `memory_needed` is sure of: the initial weights, and for the `trained` ones among them
    two moments, and a copy and a gradient on each device."""
    return 4 * parameters + (8 + 8 * devices) * trained


def memory_of_a_device(parameters: int) -> int:
    return memory_needed(parameters, 1) - memory_needed(parameters, 0)


def cores_to_use(num_cores: int, available: int) -> int:
    if num_cores > available:
        raise InputError(
            f"--num_cores={num_cores}, but this process may use only {available}. "
            "Lower it, or leave it out to use them all."
        )
    return num_cores or available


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
    cores = cores_to_use(settings.num_cores, available)
    devices = settings.num_devices
    if not devices:
        # The threads that the user allows are a bound too: XLA's pool has one for each device.
        most = min(cores, max(2, settings.intra_op_parallelism_threads or cores))
        if batch_size is not None:
            room = 0.8 * memory - memory_needed(parameters, 0)
            fitting = int(room // memory_of_a_device(parameters))
            most = min(
                most, _MOST_DEVICES, max(2, min(batch_size // _EXAMPLES_PER_DEVICE, fitting))
            )
        devices = most
    asked = settings.intra_op_parallelism_threads
    # Two parts of one matmul gain nothing from sharing a core, so the pool leaves hyperthreads out.
    pool = asked or settings.num_cores or min(cores, whole_cores or cores)
    return CorePlan(cores, devices, max(devices, pool))
