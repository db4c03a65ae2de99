"""How the processes of a job find each other: every one connects to process 0."""

import ipaddress
import json
import logging
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from kjbert.config.settings import HostSettings
from kjbert.errors import InputError, RunError

log = logging.getLogger(__name__)

PROTOCOL_VERSION = 1
JOIN_SECONDS = 300.0
_GREETING_SECONDS = 5.0
_SILENCE_SECONDS = 15  # after which a host that does not answer is dead
_LONGEST_LINE = 64 << 20


class Line:
    """A connection that carries JSON, a message a line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._incoming = connection.makefile("rb")
        self._sending = threading.RLock()  # a signal's handler sends too
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The other kernel answers these probes, so a busy or suspended process is not taken for
        # dead, while a host that lost its power or its network is.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (
            ("TCP_KEEPIDLE", _SILENCE_SECONDS - 10),
            ("TCP_KEEPALIVE", _SILENCE_SECONDS - 10),  # macOS's name for it
            ("TCP_KEEPINTVL", 2),
            ("TCP_KEEPCNT", 5),
            ("TCP_USER_TIMEOUT", 1000 * _SILENCE_SECONDS),
        ):
            if hasattr(socket, name):
                with suppress(OSError):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @property
    def own_address(self) -> str:
        return self.socket.getsockname()[0]

    def send(self, *message: Any) -> None:
        """A broken line is no error here: `receive` reports it."""
        with self._sending, suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """None once the line is broken."""
        with suppress(OSError, ValueError):
            message = json.loads(self._incoming.readline(_LONGEST_LINE))
            if isinstance(message, list) and message:
                return message
        return None

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._incoming.close()
        self.socket.close()


def meet(hosts: HostSettings) -> tuple[dict[int, Line], str]:
    """This process's lines by process id, and an address at which all others can reach it."""
    deadline = time.monotonic() + JOIN_SECONDS
    return _join(hosts, deadline) if hosts.process_id else _gather(hosts, deadline)


def free_port(address: str) -> int:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as probe:
        return probe.getsockname()[1]


def _gather(hosts: HostSettings, deadline: float) -> tuple[dict[int, Line], str]:
    lines: dict[int, Line] = {}
    with _listen(hosts) as server:
        log.info("Waiting for the other processes at %s.", hosts.coordinator_address)
        while missing := [str(i) for i in range(1, hosts.num_processes) if i not in lines]:
            server.settimeout(max(0.001, deadline - time.monotonic()))
            try:
                line = Line(server.accept()[0])
            except TimeoutError:
                text = (
                    f"Process {', '.join(missing)} did not join at {hosts.coordinator_address} "
                    f"within {JOIN_SECONDS:.0f} s. Start every process with that address."
                )
                for other in lines.values():
                    other.send("end", 1, text)
                raise RunError(text) from None
            line.socket.settimeout(_GREETING_SECONDS)
            greeting = line.receive()
            line.socket.settimeout(None)
            if not greeting or greeting[0] != "kjbert" or len(greeting) != 4:
                line.close()  # not one of ours
            elif refusal := _refusal(hosts, lines, *greeting[1:]):
                for other in (*lines.values(), line):
                    other.send("end", 2, refusal)
                raise InputError(refusal)
            else:
                lines[greeting[3]] = line
    address = min((line.own_address for line in lines.values()), key=_is_loopback)
    for line in lines.values():
        line.send("welcome", address)
    return lines, address


def _refusal(hosts: HostSettings, lines: dict[int, Line], version: int, count: int, i: int) -> str:
    if version != PROTOCOL_VERSION:
        return f"Process {i} runs another version of kjbert than process 0. Install the same."
    if count != hosts.num_processes:
        return (
            f"--num_processes is {count} on process {i}, and {hosts.num_processes} on process 0. "
            "Give all the same."
        )
    return f"Two processes have --process_id={i}. Give each its own." if i in lines else ""


def _listen(hosts: HostSettings) -> socket.socket:
    host, port = hosts.coordinator
    try:
        family, _, _, _, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        # Debian gives a host's own name a loopback address, where no other host would find it.
        everywhere = _is_loopback(str(place[0])) and host not in (place[0], "localhost")
        return socket.create_server(("", port) if everywhere else place, family=family)
    except OSError as error:
        raise InputError(
            f"--coordinator_address={hosts.coordinator_address}: process 0 cannot listen there "
            f"({error}). Give an address of its host, with a free port."
        ) from None


def _join(hosts: HostSettings, deadline: float) -> tuple[dict[int, Line], str]:
    log.info("Process %d is joining %s.", hosts.process_id, hosts.coordinator_address)
    while True:
        try:
            connection = socket.create_connection(hosts.coordinator, _GREETING_SECONDS)
            break
        except OSError as error:
            if isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN:
                raise InputError(
                    f"--coordinator_address={hosts.coordinator_address}: this host does not know "
                    "that name. Give the IP address of process 0's host."
                ) from None
            if time.monotonic() > deadline:
                raise RunError(
                    f"Process 0 did not answer at {hosts.coordinator_address} within "
                    f"{JOIN_SECONDS:.0f} s ({error}). Check that it runs, and the firewall."
                ) from None
            time.sleep(0.2)
    connection.settimeout(JOIN_SECONDS + _GREETING_SECONDS)
    line = Line(connection)
    line.send("kjbert", PROTOCOL_VERSION, hosts.num_processes, hosts.process_id)
    answer = line.receive() or [""]
    connection.settimeout(None)
    if answer[0] == "end":
        raise (InputError if answer[1] == 2 else RunError)(answer[2])
    if answer[0] != "welcome":
        raise RunError(
            f"The job did not start: process 0 has ended, or what listens at "
            f"{hosts.coordinator_address} is not kjbert."
        )
    # Over loopback, this is process 0's own host.
    return {0: line}, answer[1] if _is_loopback(line.own_address) else line.own_address


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
