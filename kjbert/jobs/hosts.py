"""What the processes of a job agree on before they train. Process 0 alone has the directory."""

import importlib.metadata
import logging

from kjbert import __version__
from kjbert.config.render import flag_values
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.examples import JobData
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import InputError
from kjbert.families import parameter_count
from kjbert.jobs.record import JobRecord
from kjbert.runtime.machine import plan_machine, read_machine
from kjbert.spec import Architecture
from kjbert.storage.checkpoints import Checkpoint

log = logging.getLogger(__name__)

# A core's tokens in a step whose matmuls take as long as the all-reduce: see docs/machines.md.
_PAYING_TOKENS = 135


def check_same_job(group: ProcessGroup, settings: JobSettings, record: JobRecord) -> None:
    """Files count by their content, so they may lie elsewhere on each host. Cores may differ."""
    if group.size == 1:
        return
    values = {
        f"--{name}": text
        for name, text in flag_values(settings).items()
        if TRAIN_FLAGS[name].kind not in ("path", "paths", "source")
        and TRAIN_FLAGS[name].topic != "cores"
    }
    values |= {name: importlib.metadata.version(name) for name in ("jax", "keras")}
    values["kjbert"] = __version__
    (first, first_content), *others = group.exchange([values, record.content])
    for process, (theirs, content) in enumerate(others, 1):
        differences = [
            f"{name} is {theirs.get(name) or 'not set'}, not {first.get(name) or 'not set'}"
            for name in {**first, **theirs}
            if theirs.get(name) != first.get(name)
        ]
        # Other flags often lead to other content, and are the thing to mend.
        differences = differences or [
            f"{name} is not the same" for name in content if content[name] != first_content[name]
        ]
        if differences:
            raise InputError(
                f"Process {process} has another job than process 0: {'; '.join(differences)}. "
                "Give every process the same flags and files."
            )


def share_checkpoint(group: ProcessGroup, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Process 0's checkpoint, so that the hosts need no file system in common."""
    outline = group.from_leader(
        checkpoint and [checkpoint.step, checkpoint.meta, list(checkpoint.attachments)]
    )
    if outline is None:
        return None
    step, meta, names = outline
    arrays = group.arrays_from_leader(checkpoint.arrays if checkpoint else {})
    attachments = {
        name: group.arrays_from_leader(checkpoint.attachments[name] if checkpoint else {})
        for name in names
    }
    return Checkpoint(step, meta, arrays, attachments)


def suggest_processes(settings: JobSettings, architecture: Architecture, data: JobData) -> None:
    """`train` is one process, even where the machine's plan has more."""
    batch_size, machine = settings.training.train_batch_size, read_machine()
    tokens = batch_size * len(data.lessons.token_ids) / len(data.lessons)
    chosen = settings.cores.num_cores or settings.hosts.num_processes > 1
    if chosen or tokens < _PAYING_TOKENS * machine.whole_cores:
        return
    plans = plan_machine(machine, settings.cores, parameter_count(architecture), batch_size)
    if len(plans) > 1:
        log.info(
            "This machine has several NUMA nodes, so launch/numa.sh may be faster. It takes the "
            "same flags, and runs %d processes that each keep to their own memory.",
            len(plans),
        )
