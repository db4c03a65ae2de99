"""Keeps a second process out of a live job directory.

Each process writes a claim file, lists the other claims, and takes the lock only if their owners
are dead. Of two that start together at least one sees the other, so both cannot win. That needs
neither file locks, which shared file systems often lack, nor conditional writes.
"""

import contextlib
import getpass
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kjbert import formats
from kjbert.errors import FlagName, InputError, RunError
from kjbert.storage.folder import LOCK_PREFIX, Folder

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0

Claim = dict[str, Any]


@dataclass(eq=False)
class JobLock:
    """Locks `folder` for the length of a `with` block.

    The holder rewrites its claim every `heartbeat` seconds. A holder on another machine counts as
    dead once its claim has stayed the same for `silence` seconds, measured on this machine's clock.
    """

    folder: Folder
    heartbeat: float = HEARTBEAT_SECONDS
    silence: float = 15.0

    def __enter__(self) -> "JobLock":
        self.folder.check_writable()
        self._name = LOCK_PREFIX + os.urandom(8).hex()
        self._claim: Claim = {
            "format_version": formats.LOCK.version,
            **identity(),
            "place": self._folder_id(),
            "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
            "held": False,
            "replaces": [],
            "beat": 0,
        }
        self._lost: str | None = None  # why the lock was lost
        self._confirmed_at = 0.0
        self._done, self._mutex = threading.Event(), threading.Lock()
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
                self.folder.remove(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        with contextlib.suppress(InputError, RunError):  # A claim left behind blocks nobody.
            self.folder.remove(self._name)

    def check(self) -> None:
        """Raise RunError if the lock has been lost. It is cheap enough to call at every step."""
        # Listing a bucket is slow, so the heartbeat's last check counts if it is recent.
        recent = abs(time.time() - self._confirmed_at) < self.silence / 2
        if not (self.folder.is_remote and recent):
            self._confirm()
        if self._lost:
            raise RunError(
                f"This process has lost the job directory {self.folder.path}: {self._lost}. "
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
                overdue = now - since >= self.silence
                alive = self._is_alive(claim)
                if alive is None and claim and claim != first:  # An empty one may be gone.
                    alive = True
                if alive is False or (alive is None and overdue):
                    dead.append(name)
                # If two start together, the one with the lower name waits for the other to leave.
                elif alive and (claim.get("held", True) or name < self._name or overdue):
                    raise InputError(
                        f"The job directory {self.folder.path} is in use by {_owner(claim)}. "
                        "Wait for it to end, stop it, or choose another ",
                        FlagName("job-dir"),
                        ".",
                    )
                elif alive is None and not logged:
                    logged = True
                    message = "Waiting up to %g seconds to see whether %s is still alive."
                    logger.info(message, self.silence, _owner(claim))
            if len(dead) == len(others):
                return dead
            time.sleep(self.heartbeat / 8)

    def _is_alive(self, claim: Claim) -> bool | None:
        if claim.get("format_version") != formats.LOCK.version:
            return None
        alive = is_alive(claim)
        # A claim that was copied along with a running job's directory has no heartbeat here.
        return None if alive and claim.get("place") != self._folder_id() else alive

    def _folder_id(self) -> str | int:
        return self.folder.path if self.folder.is_remote else os.stat(self.folder.path).st_ino

    def _other_claims(self, names: list[str] | None = None) -> dict[str, Claim]:
        claims = {}
        for name in self.folder.list() if names is None else names:
            if name.startswith(LOCK_PREFIX) and name != self._name:
                try:
                    claim = json.loads(self.folder.read_bytes(name))
                except (OSError, ValueError):  # Just removed, or emptied by a power cut.
                    claim = None
                claims[name] = claim if isinstance(claim, dict) else {}
        return claims

    def _write(self, **changes: object) -> None:
        with self._mutex:
            self._claim.update(changes, beat=self._claim["beat"] + 1)
            # A sync could queue behind a large checkpoint, and delay the heartbeat.
            self.folder.write_bytes(self._name, json.dumps(self._claim).encode(), durable=False)

    def _confirm(self) -> None:
        now = time.time()  # Unlike the monotonic clock, this one runs while the machine sleeps.
        # A listing may miss a file that is being renamed over, so ask for it by name as well.
        names = self.folder.list()
        for claim in self._other_claims(names).values():
            if self._name in claim.get("replaces", ()):
                self._lost = f"it was taken over by {_owner(claim)} while this one was silent"
        if not (self._lost or self._name in names or self.folder.exists(self._name)):
            self._lost = "its lock was taken over or deleted"
        self._confirmed_at = now

    def _keep_alive(self) -> None:
        pause = self.heartbeat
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
            pause = max(self.heartbeat - (time.monotonic() - began), self.heartbeat / 2)


def _owner(claim: Claim) -> str:
    if not {"pid", "user", "host", "since"} <= claim.keys():
        return "another process"
    return f"process {claim['pid']} of {claim['user']} on {claim['host']} (since {claim['since']})"


def identity() -> dict[str, Any]:
    """Return the user, host, pid and start time of this process, as values for JSON."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    status = _status(os.getpid())
    return {
        "user": user,
        "host": socket.gethostname(),
        "pid_space": _pid_namespace(),
        "pid": os.getpid(),
        "started": status and status[1],
    }


def is_alive(process: Mapping[str, Any]) -> bool | None:
    """Return whether the process with this `identity` is alive, or None if that is unknown."""
    pid, place = process.get("pid"), (process.get("host"), process.get("pid_space"))
    is_local = place == (socket.gethostname(), _pid_namespace())
    if not is_local or not isinstance(pid, int) or not 0 < pid < 2**31:
        return None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    status = _status(pid)
    if status is None:
        return None
    state, started = status
    # A zombie is dead though not yet collected; another start time means a reused pid.
    return state not in "ZX" and started == process.get("started")


def _pid_namespace() -> str | None:
    """Identify the scope of a pid: this boot of this machine, and this container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _status(pid: int) -> tuple[str, int] | None:
    """Return the state letter and the start time in ticks since boot.

    psutil's start time moves when the clock is set, and a live process would pass for a reused pid.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return fields[0].decode(), int(fields[19])
    except (OSError, IndexError):
        return None
