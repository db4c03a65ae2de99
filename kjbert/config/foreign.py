"""Accepts the flags of Model Garden and google-research/bert that kjbert has no use for."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kjbert.config.reader import Given
from kjbert.errors import InputError
from kjbert.flag import Flag, Kind

logger = logging.getLogger(__name__)

TOPIC = "foreign"
_TPU_ADDRESS = ("tpu", "tpu_name", "tpu_zone", "gcp_project", "master")
_CPUS = "kjbert runs on CPUs, as --num_cores and --num_devices say"
_FLOAT = "kjbert has no GPU number formats"
_HUB = "kjbert does not read TF Hub modules; give the weights with --initial_checkpoint"
_GIN = "kjbert does not read gin; use its flags"


@dataclass(frozen=True)
class ForeignFlag:
    """A flag of another tool, the values that kjbert may ignore, and why it refuses others."""

    name: str
    kind: Kind
    harmless: tuple[Any, ...] | None  # an empty value always is; None means that all are
    reason: str = _CPUS

    @property
    def flag(self) -> Flag:
        """The flag to parse. Its help lists the harmless values."""
        values = ("any value",) if self.harmless is None else self.harmless or ("empty",)
        return Flag(self.name, self.kind, ", ".join(map(str, values)).lower(), topic=TOPIC)


FOREIGN_FLAGS = {
    entry.name: entry
    for entry in (
        ForeignFlag("use_tpu", "boolean", (False,)),
        *(ForeignFlag(name, "string", ()) for name in _TPU_ADDRESS),
        ForeignFlag("num_tpu_cores", "integer", (0, 1, 8)),
        ForeignFlag("distribution_strategy", "string", ("mirrored", "one_device", "off")),
        ForeignFlag("num_gpus", "integer", (0, 1)),
        ForeignFlag("all_reduce_alg", "string", ()),
        ForeignFlag("worker_hosts", "string", ()),
        ForeignFlag("task_index", "integer", (-1,)),
        ForeignFlag("tf_gpu_thread_mode", "string", ()),
        ForeignFlag("per_gpu_thread_count", "integer", (0,)),
        ForeignFlag("datasets_num_private_threads", "integer", (0,)),
        ForeignFlag("run_eagerly", "boolean", (False,), "kjbert always compiles its step"),
        ForeignFlag("enable_xla", "boolean", None),
        ForeignFlag("verbose_logging", "boolean", None),
        ForeignFlag("dtype", "string", ("fp32",), _FLOAT),
        ForeignFlag("fp16_implementation", "string", ("keras",), _FLOAT),
        ForeignFlag("loss_scale", "string", ("1",), _FLOAT),
        ForeignFlag("hub_module_url", "string", (), _HUB),
        ForeignFlag("hub_module_trainable", "boolean", (True,), _HUB),
        ForeignFlag("sub_model_export_name", "string", None),
        ForeignFlag("gin_file", "string", (), _GIN),
        ForeignFlag("gin_param", "string", (), _GIN),
    )
}


def check_foreign(given: Mapping[str, Given]) -> None:
    """Refuse a value that asks for what kjbert does not do; name the rest in one warning."""
    for name, item in given.items():
        entry = FOREIGN_FLAGS[name]
        value = item.value.lower() if isinstance(item.value, str) else item.value
        if entry.harmless is not None and value not in (None, "none", *entry.harmless):
            raise InputError(f"{item} is not supported: {entry.reason}. Remove the flag.")
    if given:
        names = ", ".join(f"--{name}" for name in given)
        logger.warning("These flags have no effect in kjbert, which runs on CPUs: %s.", names)
