"""Runs a function or an object in another process, since JAX fixes its devices when it loads."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import kjbert
from kjbert import cli
from kjbert.distributed.launch import local_launcher
from kjbert.runtime.children import Child


class Worker(Child):
    """Calls `target`, given as "module:name" so that only the worker need import it.

    A function's result is its one answer. A class answers None once it is built, and can then be
    asked for its methods' results. With several `ranks`, all get each call, and rank 0 answers.
    """

    def __init__(
        self,
        target: str,
        *arguments: object,
        environment: Mapping[str, str] = os.environ,
        cpus: Sequence[int] = (),
        ranks: int = 1,
    ) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(ranks)), strict=True)
        self.pipe, numbers = self._pipes[0], [pipe.fileno() for pipe in theirs]
        launcher = local_launcher(ranks) if ranks > 1 else []
        # The worker must import the same copy of kjbert as this process.
        path = [str(Path(kjbert.__file__).parent.parent), environment.get("PYTHONPATH")]
        with ExitStack() as stack:
            for pipe in theirs:
                stack.enter_context(pipe)
            super().__init__(
                [*launcher, sys.executable, "-m", __name__, *map(str, numbers)],
                self._output,
                environment={**environment, "PYTHONPATH": os.pathsep.join(filter(None, path))},
                cpus=cpus,
                pass_fds=numbers,
            )
        self.request(target, arguments)

    def ask(self, method: str, *arguments: object, deadline: float | None = None) -> Any:
        """Call a method of the worker's object, and return its result."""
        self.request(method, arguments)
        return self.answer(deadline)

    def answer(self, deadline: float | None = None) -> Any:
        """Wait for the next result. Raise TimeoutError at `deadline`, a `time.monotonic` value."""
        if deadline is not None and not wait([self.pipe], max(0.0, deadline - time.monotonic())):
            raise TimeoutError
        try:
            first, *_ = (pipe.recv() for pipe in self._pipes)
            return first
        except (EOFError, OSError):
            raise self.failure() from None

    def kill(self) -> None:
        super().kill()
        for pipe in self._pipes:
            pipe.close()
        self._output.close()

    def request(self, name: str, arguments: Sequence[object]) -> None:
        """Call a method of the worker's object without waiting. `answer` gives its result."""
        with suppress(OSError):  # it has died, and `answer` says why
            for pipe in self._pipes:
                pipe.send((name, arguments))


def _serve(argv: list[str]) -> None:
    """Run in the worker: call the target, then answer calls of its methods until killed."""
    pipe = Connection(int(argv[int(os.environ["PMI_RANK"]) if argv[1:] else 0]))
    name, arguments = pipe.recv()
    target = pkgutil.resolve_name(name)
    result = target(*arguments)
    pipe.send(None if isinstance(target, type) else result)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(result, name)(*arguments))


if __name__ == "__main__":
    cli.run(_serve)
