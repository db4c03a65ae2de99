"""The errors that a command reports as one message, without a traceback."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class FlagName:
    """A part of an error's message that names a flag of `train`, such as "initial_checkpoint"."""

    name: str

    def __str__(self) -> str:
        return f"--{self.name}"


class InputError(Exception):
    """Wrong flags or input (exit status 2).

    The message names the flag, or the file and line, and gives the remedy. It is the arguments
    joined. Pass a flag that other commands call by another name as a `FlagName`: see `renaming`.
    """

    def __str__(self) -> str:
        return "".join(map(str, self.args))


class RunError(Exception):
    """A failure with a known cause that is not the input's, such as a full disk (exit status 1)."""


class DivergedError(RunError):
    """Training gave numbers that are not finite, and would again with the same flags."""


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Show each `FlagName` of an `InputError` from this block as the user's command calls it.

    `kjbert evaluate`, for example, passes `{"initial_checkpoint": "--model"}`.
    """
    try:
        yield
    except InputError as error:
        error.args = tuple(
            names.get(part.name, part) if isinstance(part, FlagName) else part
            for part in error.args
        )
        raise
