"""Failures that are reported as one message, without a traceback."""


class InputError(Exception):
    """Wrong flags or input (exit status 2).

    The message names the flag, or the file and line, and gives the remedy.
    """


class RunError(Exception):
    """A failure with a known cause that is not the input's, such as a full disk (exit status 1)."""


class DivergedError(RunError):
    """Training gave numbers that are not finite, and would again with the same flags."""
