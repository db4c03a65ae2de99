"""What the processes of a job agree on before they train. Process 0 alone has the directory."""

import importlib.metadata

from kjbert import __version__
from kjbert.config.render import flag_values
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.distributed.group import ProcessGroup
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
    group.check_same(values)  # first, since other flags often lead to other content
    group.check_same(record.content, quote=False)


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
