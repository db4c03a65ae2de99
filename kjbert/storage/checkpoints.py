"""Saves, verifies and prunes the checkpoints of a job.

A checkpoint is the one file checkpoints/step-N.safetensors, so that one rename, or one upload,
commits it. Large arrays that stay the same over many checkpoints are stored once, as
checkpoints/attachments/NAME.safetensors, and a checkpoint names them with their checksums.
"""

import dataclasses
import logging
import re
import threading
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from kjbert.errors import InputError, RunError
from kjbert.storage import array_file
from kjbert.storage.array_file import ArrayFile, DamagedError
from kjbert.storage.folder import Folder

logger = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]

_ROOT = "checkpoints"
_ATTACHMENTS = f"{_ROOT}/attachments"
_SUFFIX = ".safetensors"
_STEP_FILE = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Holds the verified contents of one checkpoint."""

    step: int
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]
    attachments: dict[str, dict[str, np.ndarray]]


class CheckpointStore:
    """Saves, finds and prunes the checkpoints in a job directory whose lock the caller holds."""

    def __init__(self, folder: Folder, keep: int) -> None:
        if keep < 1:
            raise InputError(f"--keep_checkpoints is {keep}, but must be at least 1.")
        self._folder = folder
        self._keep = keep
        self.is_remote = folder.is_remote
        self._mutex = threading.Lock()
        # These record what this process wrote or verified, so that no large file is read twice.
        self._valid_steps: dict[int, dict[str, str]] = {}  # step -> attachment -> checksum
        self._valid_attachments: dict[str, str] = {}  # attachment -> checksum
        self._damaged: set[int] = set()

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint file, oldest first."""
        matches = map(_STEP_FILE.fullmatch, self._folder.list(_ROOT))
        return sorted(int(match[1]) for match in matches if match)

    def latest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if none was saved. No file is changed."""
        with self._mutex:
            self._valid_attachments.clear()
            faults: list[tuple[int, str]] = []
            for step in reversed(self.steps()):
                try:
                    checkpoint = self._read(step, keep_arrays=True)
                except DamagedError as error:
                    faults.append((step, str(error)))
                    continue
                for damaged_step, fault in faults:
                    message = "The checkpoint of step %d is damaged: %s. Going back to step %d."
                    logger.warning(message, damaged_step, fault, step)
                return checkpoint
            if faults:
                reasons = "; ".join(dict.fromkeys(fault for _, fault in faults))
                raise InputError(
                    f"Every checkpoint in {self._folder.url(_ROOT)} is damaged: {reasons}. "
                    "Restore them from a backup, or pass --overwrite to train from the start."
                )
            return None

    def save(
        self,
        step: int,
        arrays: Arrays,
        meta: dict[str, Any],
        attachments: Mapping[str, Arrays | None] = MappingProxyType({}),
        on_taken: Callable[[], None] = lambda: None,
    ) -> None:
        """Store a checkpoint durably, and only then remove all but the last `keep`.

        `meta` is anything that JSON can hold. An attachment is written only if no intact one has
        its name yet; pass None for one that is known to be stored. `on_taken` is called as soon
        as the caller may change the arrays again.
        """
        if step < 0:
            raise ValueError(f"A checkpoint cannot have the step {step}")
        with self._mutex:
            checksums = {name: self._attach(name, content) for name, content in attachments.items()}
            manifest = {"step": step, "attachments": checksums, "meta": meta}
            array_file.write(self._folder, _step_file(step), arrays, manifest, on_taken)
            self._valid_steps[step] = checksums
            self._damaged.discard(step)
            self._prune(step)

    def _attach(self, name: str, arrays: Arrays | None) -> str:
        """Store the attachment unless an intact copy exists, and return its checksum."""
        file = _attachment_file(name)
        if name in self._valid_attachments and self._folder.exists(file):
            return self._valid_attachments[name]
        # A file that no checkpoint names is from a killed save. Its steps have been trained
        # again since, perhaps on other devices, so it may differ from `arrays`.
        if arrays is None or (self._folder.exists(file) and self._is_referenced(name)):
            try:
                return self._read_attachment(name, keep_arrays=False).checksum
            except DamagedError as error:
                if arrays is None:
                    raise RunError(
                        f"Cannot save a checkpoint, because {error}. Run the same command again "
                        "to go on from the newest whole one."
                    ) from error
        self._valid_attachments[name] = array_file.write(self._folder, file, arrays, {})
        return self._valid_attachments[name]

    def _is_referenced(self, attachment: str) -> bool:
        steps = reversed(self.steps())
        return any(self._is_valid(s) and attachment in self._valid_steps[s] for s in steps)

    def _prune(self, saved: int) -> None:
        stored = self.steps()
        kept = {saved}
        for step in reversed(stored):
            if step != saved and len(kept) < self._keep and self._is_valid(step):
                kept.add(step)
        for step in set(stored) - kept:
            self._folder.remove(_step_file(step))
            self._valid_steps.pop(step, None)
        referenced = {name for step in kept for name in self._valid_steps[step]}
        for file in self._folder.list(_ATTACHMENTS):
            name = file.removesuffix(_SUFFIX)
            if file.endswith(_SUFFIX) and name not in referenced:
                self._folder.remove(f"{_ATTACHMENTS}/{file}")
                self._valid_attachments.pop(name, None)

    def _is_valid(self, step: int) -> bool:
        if step not in self._valid_steps and step not in self._damaged:
            try:
                self._read(step, keep_arrays=False)
            except DamagedError as error:
                logger.warning("The checkpoint of step %d is damaged: %s.", step, error)
        return step in self._valid_steps

    def _read(self, step: int, *, keep_arrays: bool) -> Checkpoint:
        file = _step_file(step)
        attachments = {}
        try:
            contents = array_file.read(self._folder, file, keep_arrays=keep_arrays)
            if contents.manifest.get("step") != step:
                raise DamagedError(f"{self._folder.url(file)} holds another step")
            for name, checksum in contents.manifest["attachments"].items():
                if keep_arrays or name not in self._valid_attachments:
                    attachments[name] = self._read_attachment(name, keep_arrays=keep_arrays).arrays
                if self._valid_attachments[name] != checksum:
                    del self._valid_attachments[name]
                    raise DamagedError(f"{self._folder.url(_attachment_file(name))} was replaced")
        except DamagedError:
            self._damaged.add(step)
            self._valid_steps.pop(step, None)
            raise
        self._damaged.discard(step)
        self._valid_steps[step] = contents.manifest["attachments"]
        return Checkpoint(step, contents.manifest["meta"], contents.arrays, attachments)

    def _read_attachment(self, name: str, *, keep_arrays: bool) -> ArrayFile:
        contents = array_file.read(self._folder, _attachment_file(name), keep_arrays=keep_arrays)
        self._valid_attachments[name] = contents.checksum
        return contents


def _step_file(step: int) -> str:
    return f"{_ROOT}/step-{step:08d}{_SUFFIX}"


def _attachment_file(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"{name!r} cannot name an attachment")
    return f"{_ATTACHMENTS}/{name}{_SUFFIX}"
