"""Chooses the numbers of cores, devices and threads."""

from dataclasses import dataclass

from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError
from kjbert.wording import count

_EXAMPLES_PER_DEVICE = 4  # with fewer, a device spends its time reading weights
ACTIVATION_BYTES = 640 << 20  # that a micro-batch keeps for its backward pass
STUDY_MEMORY_SHARE = 0.85  # that a study fills, since its processes' needs are estimates
_MOST_DEVICES = 16  # Each reads all weights.


@dataclass(frozen=True)
class CorePlan:
    cores: int
    devices: int
    threads: int  # of all devices together, and of XLA's pool

    @property
    def threads_per_device(self) -> int:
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
    """The bytes of a process that trains. `others` is for its libraries and its data.

    A trained weight has two moments, a gradient, packed forms and a snapshot; the `frozen` ones
    among the parameters have none. Without the native kernels, the devices have that many
    `replicas` of the weights and the gradient.
    """
    return others + activations + 24 * parameters - 18 * frozen + replicas * 8 * parameters


def least_memory(parameters: int, trained: int, replicas: int) -> int:
    """What `memory_needed` is sure of: the weights, and for the `trained` ones among them two
    moments, a gradient and their replicas."""
    return 4 * parameters + (12 + 8 * replicas) * trained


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
    replicated: int,
    batch_size: int | None,
    whole_cores: int | None = None,
) -> CorePlan:
    """Fill in what the flags leave open. `batch_size` is None for a job that does not train.

    `replicated` counts the weights of which each device holds a copy: none on the native kernels.
    `available` counts hyperthreads, and `whole_cores` the cores that they lie on.
    """
    cores = cores_to_use(settings.num_cores, available)
    devices = settings.num_devices
    if not devices:
        # The threads that the user allows are a bound too: XLA's pool has one for each device.
        most = min(cores, max(2, settings.intra_op_parallelism_threads or cores))
        if batch_size is not None:
            room = 0.8 * memory - memory_needed(replicated)
            fitting = int(room // (8 * replicated)) if replicated else most
            most = min(
                most, _MOST_DEVICES, max(2, min(batch_size // _EXAMPLES_PER_DEVICE, fitting))
            )
        devices = most
    asked = settings.intra_op_parallelism_threads
    # Two parts of one matmul gain nothing from sharing a core, so the pool leaves hyperthreads out.
    pool = asked or settings.num_cores or min(cores, whole_cores or cores)
    return CorePlan(cores, devices, max(devices, pool))
