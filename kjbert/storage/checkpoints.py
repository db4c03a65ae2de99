"""Saves, verifies and prunes the checkpoints of a job.

A checkpoint is the one file checkpoints/step-N.safetensors, so that one rename, or one upload,
commits it. Large arrays that stay the same over many checkpoints are stored once, as
checkpoints/attachments/NAME.safetensors, and a checkpoint names them with their checksums.
"""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from kjbert.errors import InputError
from kjbert.storage import array_file
from kjbert.storage.array_file import ArrayFile, DamagedError
from kjbert.storage.folder import Folder

logger = logging.getLogger(__name__)

_ROOT = "checkpoints"
_ATTACHMENTS = f"{_ROOT}/attachments"
_SUFFIX = ".safetensors"
_STEP_FILE = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The state of a run after `step`. `meta` is anything that JSON can hold."""

    step: int
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]
    attachments: dict[str, dict[str, np.ndarray]]


class CheckpointStore:
    """Saves, finds and prunes the checkpoints of a locked job directory, one call at a time."""

    def __init__(self, folder: Folder, keep: int) -> None:
        self._folder, self._keep, self.is_remote = folder, keep, folder.is_remote
        # These record what this process wrote or verified, so that no large file is read twice.
        self._verified: dict[int, dict[str, str] | None] = {}  # a step's checksums; None if damaged
        self._checksums: dict[str, str] = {}  # of the intact attachments, by name

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint file, oldest first."""
        matches = map(_STEP_FILE.fullmatch, self._folder.list(_ROOT))
        return sorted(int(match[1]) for match in matches if match)

    def latest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if none was saved. No file is changed."""
        self._checksums.clear()
        faults: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                checkpoint = self._read(step, keep_arrays=True)
            except DamagedError as error:
                faults[step], self._verified[step] = str(error), None
                continue
            for damaged_step, fault in faults.items():
                message = "The checkpoint of step %d is damaged: %s. Going back to step %d."
                logger.warning(message, damaged_step, fault, step)
            return checkpoint
        if faults:
            reasons = "; ".join(dict.fromkeys(faults.values()))
            raise InputError(
                f"Every checkpoint in {self._folder.url(_ROOT)} is damaged: {reasons}. "
                "Restore them from a backup, or pass --overwrite to train from the start."
            )
        return None

    def save(self, checkpoint: Checkpoint, on_taken: Callable[[], None] = lambda: None) -> None:
        """Store a checkpoint durably, and only then remove all but the last `keep`.

        `on_taken` is called as soon as the caller may change the arrays again.
        """
        step, attachments = checkpoint.step, checkpoint.attachments
        checksums = {name: self._attach(name, arrays) for name, arrays in attachments.items()}
        manifest = {"step": step, "attachments": checksums, "meta": checkpoint.meta}
        array_file.write(self._folder, _step_file(step), checkpoint.arrays, manifest, on_taken)
        self._verified[step] = checksums
        self._prune(step)

    def _attach(self, name: str, arrays: Mapping[str, np.ndarray]) -> str:
        """Store the attachment unless an intact copy exists, and return its checksum."""
        if self._folder.exists(file := _attachment_file(name)):
            if name in self._checksums:
                return self._checksums[name]
            # A file that no checkpoint names is from a killed save. Its steps have been trained
            # again since, perhaps on other devices, so it may differ from `arrays`.
            if any(name in (self._verify(step) or ()) for step in reversed(self.steps())):
                with suppress(DamagedError):
                    return self._read_attachment(name, keep_arrays=False).checksum
        self._checksums[name] = array_file.write(self._folder, file, arrays, {})
        return self._checksums[name]

    def _prune(self, saved: int) -> None:
        stored, kept = self.steps(), {saved}
        for step in reversed(stored):
            if len(kept) < self._keep and self._verify(step) is not None:
                kept.add(step)
        for step in set(stored) - kept:
            self._folder.remove(_step_file(step))
            self._verified.pop(step, None)
        referenced = {name for step in kept for name in self._verify(step) or ()}
        for file in self._folder.list(_ATTACHMENTS):
            name = file.removesuffix(_SUFFIX)
            if file.endswith(_SUFFIX) and name not in referenced:
                self._folder.remove(f"{_ATTACHMENTS}/{file}")
                self._checksums.pop(name, None)

    def _verify(self, step: int) -> dict[str, str] | None:
        """Return the checksums of a checkpoint's attachments, or None if it is damaged."""
        if step not in self._verified:
            try:
                self._read(step, keep_arrays=False)
            except DamagedError as error:
                logger.warning("The checkpoint of step %d is damaged: %s.", step, error)
                self._verified[step] = None
        return self._verified[step]

    def _read(self, step: int, *, keep_arrays: bool) -> Checkpoint:
        file, attachments = _step_file(step), {}
        contents = array_file.read(self._folder, file, keep_arrays=keep_arrays)
        if contents.manifest.get("step") != step:
            raise DamagedError(f"{self._folder.url(file)} holds another step")
        for name, checksum in contents.manifest["attachments"].items():
            if keep_arrays or name not in self._checksums:
                attachments[name] = self._read_attachment(name, keep_arrays=keep_arrays).arrays
            if self._checksums[name] != checksum:
                del self._checksums[name]
                raise DamagedError(f"{self._folder.url(_attachment_file(name))} was replaced")
        self._verified[step] = contents.manifest["attachments"]
        return Checkpoint(step, contents.manifest["meta"], contents.arrays, attachments)

    def _read_attachment(self, name: str, *, keep_arrays: bool) -> ArrayFile:
        contents = array_file.read(self._folder, _attachment_file(name), keep_arrays=keep_arrays)
        self._checksums[name] = contents.checksum
        return contents


def _step_file(step: int) -> str:
    return f"{_ROOT}/step-{step:08d}{_SUFFIX}"


def _attachment_file(name: str) -> str:
    return f"{_ATTACHMENTS}/{name}{_SUFFIX}"
