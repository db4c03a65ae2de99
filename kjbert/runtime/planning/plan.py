"""Chooses the numbers of cores, devices and threads."""

from dataclasses import dataclass

from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError
from kjbert.wording import count

_EXAMPLES_PER_DEVICE = 4  # with fewer, a device spends its time reading weights
ACTIVATION_BYTES = 640 << 20  # what a micro-batch may keep for its backward pass
STUDY_MEMORY_SHARE = 0.85  # how much of the memory `sweep` and `tune` plan to fill
_MAX_DEVICES = 16  # Each device reads all the weights.


@dataclass(frozen=True)
class CorePlan:
    """Holds the numbers of cores, XLA devices and threads that a process uses."""

    cores: int
    devices: int
    threads: int  # of all devices together; also the size of XLA's thread pool

    @property
    def threads_per_device(self) -> int:
        """Each device's share of the threads, rounded up."""
        return -(-self.threads // self.devices)

    def __str__(self) -> str:
        devices = count(self.devices, "XLA host device")
        return f"{count(self.cores, 'core')}, {devices}, {count(self.threads, 'thread')}"


def memory_needed(
    parameters: int,
    replicas: int = 0,
    *,
    frozen: int = 0,
    activations: int = ACTIVATION_BYTES,
    others: int = 1 << 30,
) -> int:
    """Estimate the peak bytes of a training process. `others` covers its libraries and data.

    A trained weight has two moments, a gradient, packed copies and a snapshot; the `frozen`
    parameters have none. `replicas` counts the devices' own copies of the weights and the gradient.
    """
    return others + activations + 24 * parameters - 18 * frozen + replicas * 8 * parameters


def cores_to_use(num_cores: int, available: int) -> int:
    """Return --num_cores, or all available cores if it is 0. Too many raise InputError."""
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
    replicated: int,
    batch_size: int | None,
    whole_cores: int | None = None,
) -> CorePlan:
    """Choose the numbers that `settings` leaves open. `batch_size` is None unless the job trains.

    `replicated` counts the weights of which each device holds a copy: none on the native kernels.
    `available` counts hyperthreads, and `whole_cores` the cores that they lie on.
    """
    cores = cores_to_use(settings.num_cores, available)
    devices, threads = settings.num_devices, settings.intra_op_parallelism_threads
    if not devices:
        # The threads that the user allows are a bound too: XLA's pool has one for each device.
        devices = min(cores, max(2, threads or cores))
        if batch_size is not None:
            spare_memory = 0.8 * memory - memory_needed(replicated)
            fitting = int(spare_memory // (8 * replicated)) if replicated else devices
            useful = max(2, min(batch_size // _EXAMPLES_PER_DEVICE, fitting))
            devices = min(devices, _MAX_DEVICES, useful)
    # Two parts of one matmul gain nothing from sharing a core, so the pool leaves hyperthreads out.
    pool = threads or settings.num_cores or min(cores, whole_cores or cores)
    return CorePlan(cores, devices, max(devices, pool))
