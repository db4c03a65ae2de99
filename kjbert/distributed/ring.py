"""Sums arrays over the processes, which pass them round a ring of TCP connections.

`jax.distributed` is no use for this through JAX's public calls. Its gloo listens at whatever the
host's name resolves to, which on Debian is a loopback address. It would also carry the sums between
one process's devices, and its service answers the death of a process by aborting all others.
"""

import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_CONNECT_SECONDS = 20.0
_PIECE = 1 << 18  # elements that are received and then added while they are in the cache


class Ring:
    """An OSError says that a connection could not be made, or is broken."""

    def __init__(self, process: int, address: str, exchange: Callable[[Any], list[Any]]) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as server:
            word = os.urandom(8).hex()  # tells the neighbour from a stray connection
            places = exchange([address, server.getsockname()[1], word])
            self._process, self._size = process, len(places)
            host, port, their_word = places[(process + 1) % self._size]
            self._next = socket.create_connection((host, port), _CONNECT_SECONDS)
            self._next.sendall(their_word.encode())
            server.settimeout(_CONNECT_SECONDS)
            while True:
                self._previous = server.accept()[0]
                self._previous.settimeout(_CONNECT_SECONDS)
                if self._previous.recv(len(word), socket.MSG_WAITALL) == word.encode():
                    break
                self._previous.close()
        for connection in (self._next, self._previous):
            connection.settimeout(None)  # a suspended process is waited for
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sender = ThreadPoolExecutor(1, "kjbert-ring")

    def sum(self, vector: np.ndarray) -> None:
        """In place. Each part is summed once and then copied, so all get the same bits."""
        size, parts = self._size, np.array_split(vector, self._size)
        received = np.empty(min(_PIECE, len(vector)), vector.dtype)
        for turn in range(2 * size - 2):
            going, coming = (parts[(self._process - turn - n) % size] for n in (0, 1))
            sending = self._sender.submit(self._next.sendall, going.view(np.uint8).data)
            for start in range(0, len(coming), _PIECE):
                piece = coming[start : start + _PIECE]
                if turn < size - 1:
                    piece += self._receive(received[: len(piece)])
                else:
                    self._receive(piece)
            sending.result()

    def close(self) -> None:
        self._next.close()
        self._previous.close()
        self._sender.shutdown(wait=False)

    def _receive(self, array: np.ndarray) -> np.ndarray:
        left = array.view(np.uint8).data
        while left:
            if not (count := self._previous.recv_into(left)):
                raise ConnectionError("a connection was closed")
            left = left[count:]
        return array
