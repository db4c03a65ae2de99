"""Clients for the server, which cost little, since they share its cores.

Each has one connection, and sends its next request when the last is answered. The requests are
ready-made bytes, and the answers are kept as bytes until the clock has stopped.
"""

import json
import re
import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from kjbert.errors import RunError

_LENGTH = re.compile(rb"content-length: (\d+)")
_PATIENCE_SECONDS = 600


@dataclass
class Load:
    """What the clients saw, over all their turns."""

    requests: Sequence[bytes]
    sent: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    failed: int = 0
    latencies: list[float] = field(default_factory=list)
    # For each distinct pair of a request's index and an answer's body, how often it came.
    answers: dict[tuple[int, bytes], int] = field(default_factory=dict)

    def run(self, port: int, clients: int) -> None:
        """Send each request once, and wait for every answer."""
        total = self.sent + len(self.requests)
        with ExitStack() as stack:
            selector = stack.enter_context(selectors.DefaultSelector())
            connections = [
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                for _ in range(min(clients, len(self.requests)))
            ]
            start, cpu = time.perf_counter(), time.process_time()
            for connection in connections:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(connection, selectors.EVENT_READ, self._send(connection))
            busy = len(connections)
            while busy:
                ready = selector.select(_PATIENCE_SECONDS)
                if not ready:
                    raise RunError(f"The server gave no answer for {_PATIENCE_SECONDS} s.")
                for key, _ in ready:
                    connection, state = key.fileobj, key.data  # type: ignore[assignment]
                    if not self._receive(connection, state):
                        continue
                    if self.sent < total:
                        state[:] = self._send(connection)
                    else:
                        selector.unregister(connection)
                        busy -= 1
            self.seconds += time.perf_counter() - start
            self.cpu_seconds += time.process_time() - cpu

    def _send(self, connection: socket.socket) -> list[Any]:
        """Return the request's index, its time, and what has come of its answer."""
        index, self.sent = self.sent % len(self.requests), self.sent + 1
        state = [index, time.perf_counter(), b""]
        connection.sendall(self.requests[index])
        return state

    def _receive(self, connection: socket.socket, state: list[Any]) -> bool:
        """Whether the answer is whole."""
        if not (data := connection.recv(1 << 16)):
            raise RunError("The server closed a connection without an answer.")
        state[2] += data
        head, _, body = state[2].partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not (body and length and len(body) == int(length[1])):
            return False
        self.latencies.append(time.perf_counter() - state[1])
        if head.startswith(b"HTTP/1.1 200"):
            self.answers[state[0], body] = self.answers.get((state[0], body), 0) + 1
        else:
            self.failed += 1
        return True


def request(instances: Sequence[Any]) -> bytes:
    body = json.dumps({"instances": instances}).encode()
    head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
