"""Failures that are reported as one message, without a traceback."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class InputError(Exception):
    """Wrong flags or input (exit status 2).

    The message names the flag, or the file and line, and gives the remedy.
    """


class RunError(Exception):
    """A failure with a known cause that is not the input's, such as a full disk (exit status 1)."""


class DivergedError(RunError):
    """Training gave numbers that are not finite, and would again with the same flags."""


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """For a caller whose users know the flags of `train` by other names."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for theirs, ours in names.items():
            message = message.replace(theirs, ours)
        error.args = (message,)
        raise
