"""Runs a function or an object in another process, since JAX fixes its devices when it loads."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import kjbert
from kjbert import cli
from kjbert.runtime.children import Child


class OutOfTime(Exception):
    """An answer did not come before the deadline."""


class Worker(Child):
    """Calls `target`, given as "module:name" so that only the worker need import it.

    A function's result is its one answer. A class answers None once it is built, and can then be
    asked for its methods' results.
    """

    def __init__(
        self,
        target: str,
        *arguments: object,
        environment: Mapping[str, str] = os.environ,
        cpus: Sequence[int] = (),
    ) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, theirs = multiprocessing.Pipe()
        # This very kjbert, wherever it was imported from.
        path = [str(Path(kjbert.__file__).parent.parent), environment.get("PYTHONPATH")]
        with theirs:
            super().__init__(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                self._file,
                environment={**environment, "PYTHONPATH": os.pathsep.join(filter(None, path))},
                cpus=cpus,
                pass_fds=[theirs.fileno()],
            )
        self.request(target, arguments)

    def ask(self, method: str, *arguments: object, deadline: float | None = None) -> Any:
        """Call a method of the worker's object, and return its result."""
        self.request(method, arguments)
        return self.answer(deadline)

    def answer(self, deadline: float | None = None) -> Any:
        """Wait for the next result. Raise `OutOfTime` at `deadline`, a `time.monotonic` value."""
        try:
            if deadline is not None and not self.pipe.poll(max(0.0, deadline - time.monotonic())):
                raise OutOfTime
            return self.pipe.recv()
        except (EOFError, OSError):
            raise self.failure() from None

    def kill(self) -> None:
        super().kill()
        self.pipe.close()
        self._file.close()

    def request(self, name: str, arguments: Sequence[object]) -> None:
        """Call a method of the worker's object without waiting. `answer` gives its result."""
        with suppress(OSError):  # it has died, and `answer` says why
            self.pipe.send((name, arguments))


def _serve(argv: list[str]) -> None:
    pipe = Connection(int(argv[0]))
    name, arguments = pipe.recv()
    target = pkgutil.resolve_name(name)
    result = target(*arguments)
    pipe.send(None if isinstance(target, type) else result)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(result, name)(*arguments))


if __name__ == "__main__":
    cli.run(_serve)
