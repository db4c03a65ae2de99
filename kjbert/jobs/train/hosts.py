"""What the processes of a job agree on before they train. Process 0 alone has the directory."""

import importlib.metadata

from kjbert import __version__
from kjbert.config.render import flag_values
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import InputError
from kjbert.jobs.files.record import JobRecord
from kjbert.storage.checkpoints import Checkpoint


def check_same_job(group: ProcessGroup, settings: JobSettings, record: JobRecord) -> None:
    """Refuse processes whose flags, versions or data differ. Their paths and cores may differ."""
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
    for process, (other, content) in enumerate(others, 1):
        differences = [
            f"{name} is {other.get(name) or 'not set'}, not {first.get(name) or 'not set'}"
            for name in {**first, **other}
            if other.get(name) != first.get(name)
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
    """Send process 0's checkpoint to all, so that the hosts need no shared file system."""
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
