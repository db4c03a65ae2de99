"""Keeps a second process out of a live job directory.

Each starter writes a claim of its own, then lists the others, and wins only if none is alive. Of
two simultaneous starters at least one sees the other, so both cannot win. That needs neither file
locks, which shared file systems often lack, nor conditional writes.
"""

import contextlib
import json
import logging
import os
import threading
import time
from typing import Any

from kjbert import formats
from kjbert.errors import InputError, RunError
from kjbert.storage import liveness
from kjbert.storage.folder import LOCK_PREFIX, Folder

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0

Claim = dict[str, Any]


class JobLock:
    """Holds `folder` for the length of a `with` block.

    A holder rewrites its claim every `heartbeat` seconds. One that cannot be seen in this machine's
    process table is dead once its claim has stayed the same for `silence` seconds of our own clock.
    """

    def __init__(
        self,
        folder: Folder,
        *,
        heartbeat: float = HEARTBEAT_SECONDS,
        silence: float = SILENCE_SECONDS,
    ) -> None:
        self._folder = folder
        self._heartbeat = heartbeat
        self._silence = silence
        self._mutex = threading.Lock()

    def __enter__(self) -> "JobLock":
        self._folder.check_writable()
        self._name = LOCK_PREFIX + os.urandom(8).hex()
        self._claim: Claim = {
            "format_version": formats.LOCK.version,
            **liveness.identity(),
            "place": self._place(),
            "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
            "held": False,
            "replaces": [],
            "beat": 0,
        }
        self._lost: str | None = None
        self._confirmed = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="kjbert-lock", daemon=True)
        self._thread.start()
        try:
            self._write()
            dead = self._outlast_others()
            self._write(held=True, replaces=dead)
            # Had we been suspended while waiting, another starter could have taken us for dead.
            if any(c.get("held") for name, c in self._others().items() if name not in dead):
                self._outlast_others()
            for name in dead:
                self._folder.remove(name)
                self._folder.remove_leftovers(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        with contextlib.suppress(InputError, RunError):  # A claim left behind blocks nobody.
            self._folder.remove(self._name)

    def check(self) -> None:
        """Raise RunError if the lock is no longer ours. Cheap enough to call at every step."""
        # In a bucket the heartbeat's last look stands in, unless we were suspended since.
        recent = abs(time.time() - self._confirmed) < self._silence / 2
        if not (self._folder.is_remote and recent):
            self._confirm()
        if self._lost:
            raise RunError(
                f"This process has lost the job directory {self._folder.path}: {self._lost}. "
                "It stops here. Once no other process works there, run the same command again."
            )

    def _outlast_others(self) -> list[str]:
        """Return the names of the dead claims once no other is left; refuse if one is alive."""
        first_seen: dict[str, tuple[Claim, float]] = {}
        told = False
        while True:
            dead = []
            now = time.monotonic()  # Before reading, so that a slow read is not taken for silence.
            others = self._others()
            for name, claim in others.items():
                first, since = first_seen.setdefault(name, (claim, time.monotonic()))
                overdue = now - since >= self._silence
                alive = self._is_alive(claim)
                if alive is None and claim and claim != first:  # Empty: it may just have gone.
                    alive = True
                if alive is False or (alive is None and overdue):
                    dead.append(name)
                # Of two starters the one with the lower name stays, and waits for the other to go.
                elif alive and (claim.get("held", True) or name < self._name or overdue):
                    raise InputError(
                        f"The job directory {self._folder.path} is in use by {_who(claim)}. "
                        "Wait for it to end, stop it, or choose another --job-dir."
                    )
                elif alive is None and not told:
                    told = True
                    message = "Waiting up to %g seconds to see whether %s is still alive."
                    logger.info(message, self._silence, _who(claim))
            if len(dead) == len(others):
                return dead
            time.sleep(self._heartbeat / 8)

    def _is_alive(self, claim: Claim) -> bool | None:
        if claim.get("format_version") != formats.LOCK.version:
            return None
        alive = liveness.is_alive(claim)
        # A claim that was copied along with a running job's directory has no heartbeat here.
        return None if alive and claim.get("place") != self._place() else alive

    def _place(self) -> str | int:
        return self._folder.path if self._folder.is_remote else os.stat(self._folder.path).st_ino

    def _others(self, names: list[str] | None = None) -> dict[str, Claim]:
        claims = {}
        for name in self._folder.list() if names is None else names:
            if name.startswith(LOCK_PREFIX) and name != self._name:
                try:
                    claim = json.loads(self._folder.read_bytes(name))
                except (OSError, ValueError):  # Just removed, or emptied by a power cut.
                    claim = None
                claims[name] = claim if isinstance(claim, dict) else {}
        return claims

    def _write(self, **changes: object) -> None:
        with self._mutex:
            self._claim.update(changes, beat=self._claim["beat"] + 1)
            # A sync could queue behind a checkpoint's gigabyte, and silence the heartbeat.
            self._folder.write_bytes(self._name, json.dumps(self._claim).encode(), durable=False)

    def _confirm(self) -> None:
        now = time.time()  # Unlike the monotonic clock, this one runs while the machine sleeps.
        # A listing may miss a file that is being renamed over, so ask for it by name as well.
        names = self._folder.list()
        for claim in self._others(names).values():
            if self._name in claim.get("replaces", ()):
                self._lost = f"it was taken over by {_who(claim)} while this one was silent"
        if not (self._lost or self._name in names or self._folder.exists(self._name)):
            self._lost = "its lock was taken over or deleted"
        self._confirmed = now

    def _keep_beating(self) -> None:
        pause = self._heartbeat
        while not self._done.wait(pause):
            began = time.monotonic()
            try:
                if self._claim["held"]:
                    self._confirm()
                if self._lost:
                    return
                self._write()
            except (InputError, RunError, OSError) as error:
                logger.debug("A heartbeat failed: %s", error)
            pause = max(self._heartbeat - (time.monotonic() - began), self._heartbeat / 2)


def _who(claim: Claim) -> str:
    if not {"pid", "user", "host", "since"} <= claim.keys():
        return "another process"
    return f"process {claim['pid']} of {claim['user']} on {claim['host']} (since {claim['since']})"
