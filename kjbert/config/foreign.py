"""Accepts the flags of Model Garden and google-research/bert that kjbert has no use for."""

import logging
from typing import Any, NamedTuple

from kjbert.config.reader import Occurrences
from kjbert.errors import InputError
from kjbert.flag import Flag, Kind

logger = logging.getLogger(__name__)

TOPIC = "foreign"
_TPU_ADDRESS = ("tpu", "tpu_name", "tpu_zone", "gcp_project", "master")
_CPUS = "kjbert runs on CPUs, as --num_cores and --num_devices say"
_FLOAT = "kjbert has no GPU number formats"
_HUB = "kjbert does not read TF Hub modules; give the weights with --initial_checkpoint"
_MPI = "start several processes with `mpiexec -n N`, `srun` or the scripts in launch/"
_GIN = "kjbert does not read gin; use its flags"


class ForeignFlag(NamedTuple):
    """A flag of another tool, the values that kjbert may ignore, and why it refuses others."""

    kind: Kind
    harmless: tuple[Any, ...] | None  # an empty value always is; None means that all are
    reason: str = _CPUS

    def help(self) -> str:
        """Return the harmless values in words."""
        values = ("any value",) if self.harmless is None else self.harmless or ("empty",)
        return ", ".join(map(str, values)).lower()


FOREIGN_FLAGS = {
    "use_tpu": ForeignFlag("boolean", (False,)),
    **dict.fromkeys(_TPU_ADDRESS, ForeignFlag("string", ())),
    "num_tpu_cores": ForeignFlag("integer", (0, 1, 8)),
    "distribution_strategy": ForeignFlag("string", ("mirrored", "one_device", "off")),
    "num_gpus": ForeignFlag("integer", (0, 1)),
    "all_reduce_alg": ForeignFlag("string", ()),
    "worker_hosts": ForeignFlag("string", ()),
    "task_index": ForeignFlag("integer", (-1,)),
    "tf_gpu_thread_mode": ForeignFlag("string", ()),
    "per_gpu_thread_count": ForeignFlag("integer", (0,)),
    "datasets_num_private_threads": ForeignFlag("integer", (0,)),
    "run_eagerly": ForeignFlag("boolean", (False,), "kjbert always compiles its step"),
    "enable_xla": ForeignFlag("boolean", None),
    "verbose_logging": ForeignFlag("boolean", None),
    "dtype": ForeignFlag("string", ("fp32",), _FLOAT),
    "fp16_implementation": ForeignFlag("string", ("keras",), _FLOAT),
    "loss_scale": ForeignFlag("string", ("1",), _FLOAT),
    "hub_module_url": ForeignFlag("string", (), _HUB),
    "hub_module_trainable": ForeignFlag("boolean", (True,), _HUB),
    "sub_model_export_name": ForeignFlag("string", None),
    "gin_file": ForeignFlag("string", (), _GIN),
    "gin_param": ForeignFlag("string", (), _GIN),
    "coordinator_address": ForeignFlag("string", (), _MPI),
    "num_processes": ForeignFlag("integer", (1,), _MPI),
    "process_id": ForeignFlag("integer", (0,), _MPI),
}
FLAGS = [Flag(name, each.kind, each.help(), topic=TOPIC) for name, each in FOREIGN_FLAGS.items()]


def check_foreign(occurrences: Occurrences) -> None:
    """Refuse a value that asks for what kjbert does not do; name the rest in one warning."""
    given = {name: items[-1] for name, items in occurrences.items() if name in FOREIGN_FLAGS}
    for name, item in given.items():
        entry = FOREIGN_FLAGS[name]
        value = item.value.lower() if isinstance(item.value, str) else item.value
        if entry.reason == _MPI and item.where:  # A flag file of an earlier release must open.
            continue
        if entry.harmless is not None and value not in (None, "none", *entry.harmless):
            raise InputError(f"{item} is not supported: {entry.reason}. Remove the flag.")
    options = {f"--{name}": FOREIGN_FLAGS[name].reason == _MPI for name in given}
    if names := ", ".join(option for option, is_old in options.items() if not is_old):
        logger.warning("These flags have no effect in kjbert, which runs on CPUs: %s.", names)
    if names := ", ".join(option for option, is_old in options.items() if is_old):
        logger.warning("These flags no longer have any effect: %s. Instead, %s.", names, _MPI)
