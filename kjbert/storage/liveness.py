"""Identifies a process so that another one can tell whether it is still alive."""

import getpass
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any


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
    pid = process.get("pid")
    is_local = (process.get("host"), process.get("pid_space")) == (
        socket.gethostname(),
        _pid_namespace(),
    )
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
