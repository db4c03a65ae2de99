"""Keeps a second process out of a live job directory.

Each process writes a claim file, lists the other claims, and takes the lock only if their owners
are dead. Of two that start together at least one sees the other, so both cannot win. That needs
neither file locks, which shared file systems often lack, nor conditional writes.
"""

import contextlib
import json
import logging
import os
import threading
import time
from typing import Any

from kjbert import formats
from kjbert.errors import FlagName, InputError, RunError
from kjbert.storage import liveness
from kjbert.storage.folder import LOCK_PREFIX, Folder

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0

Claim = dict[str, Any]


class JobLock:
    """Locks `folder` for the length of a `with` block.

    The holder rewrites its claim every `heartbeat` seconds. A holder on another machine counts as
    dead once its claim has stayed the same for `silence` seconds, measured on this machine's clock.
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
            "place": self._folder_id(),
            "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
            "held": False,
            "replaces": [],
            "beat": 0,
        }
        self._lost: str | None = None  # why the lock was lost
        self._confirmed_at = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_alive, name="kjbert-lock", daemon=True)
        self._thread.start()
        try:
            self._write()
            dead = self._wait_for_others()
            self._write(held=True, replaces=dead)
            # If this process was suspended while waiting, another may have taken it for dead.
            claims = self._other_claims()
            if any(claims[name].get("held") for name in claims.keys() - dead):
                self._wait_for_others()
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
        """Raise RunError if the lock has been lost. It is cheap enough to call at every step."""
        # Listing a bucket is slow, so the heartbeat's last check counts if it is recent.
        recent = abs(time.time() - self._confirmed_at) < self._silence / 2
        if not (self._folder.is_remote and recent):
            self._confirm()
        if self._lost:
            raise RunError(
                f"This process has lost the job directory {self._folder.path}: {self._lost}. "
                "It stops here. Once no other process works there, run the same command again."
            )

    def _wait_for_others(self) -> list[str]:
        """Wait until all other claims are dead and return their names, or raise InputError."""
        first_seen: dict[str, tuple[Claim, float]] = {}
        logged = False
        while True:
            dead = []
            now = time.monotonic()  # Before reading, so that a slow read is not taken for silence.
            others = self._other_claims()
            for name, claim in others.items():
                first, since = first_seen.setdefault(name, (claim, time.monotonic()))
                overdue = now - since >= self._silence
                alive = self._is_alive(claim)
                if alive is None and claim and claim != first:  # An empty one may be gone.
                    alive = True
                if alive is False or (alive is None and overdue):
                    dead.append(name)
                # If two start together, the one with the lower name waits for the other to leave.
                elif alive and (claim.get("held", True) or name < self._name or overdue):
                    raise InputError(
                        f"The job directory {self._folder.path} is in use by {_owner(claim)}. "
                        "Wait for it to end, stop it, or choose another ",
                        FlagName("job-dir"),
                        ".",
                    )
                elif alive is None and not logged:
                    logged = True
                    message = "Waiting up to %g seconds to see whether %s is still alive."
                    logger.info(message, self._silence, _owner(claim))
            if len(dead) == len(others):
                return dead
            time.sleep(self._heartbeat / 8)

    def _is_alive(self, claim: Claim) -> bool | None:
        if claim.get("format_version") != formats.LOCK.version:
            return None
        alive = liveness.is_alive(claim)
        # A claim that was copied along with a running job's directory has no heartbeat here.
        return None if alive and claim.get("place") != self._folder_id() else alive

    def _folder_id(self) -> str | int:
        return self._folder.path if self._folder.is_remote else os.stat(self._folder.path).st_ino

    def _other_claims(self, names: list[str] | None = None) -> dict[str, Claim]:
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
            # A sync could queue behind a large checkpoint, and delay the heartbeat.
            self._folder.write_bytes(self._name, json.dumps(self._claim).encode(), durable=False)

    def _confirm(self) -> None:
        now = time.time()  # Unlike the monotonic clock, this one runs while the machine sleeps.
        # A listing may miss a file that is being renamed over, so ask for it by name as well.
        names = self._folder.list()
        for claim in self._other_claims(names).values():
            if self._name in claim.get("replaces", ()):
                self._lost = f"it was taken over by {_owner(claim)} while this one was silent"
        if not (self._lost or self._name in names or self._folder.exists(self._name)):
            self._lost = "its lock was taken over or deleted"
        self._confirmed_at = now

    def _keep_alive(self) -> None:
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


def _owner(claim: Claim) -> str:
    if not {"pid", "user", "host", "since"} <= claim.keys():
        return "another process"
    return f"process {claim['pid']} of {claim['user']} on {claim['host']} (since {claim['since']})"
