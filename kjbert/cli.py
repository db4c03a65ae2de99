"""Chooses the command to run, sets up its log, and turns its outcome into an exit status.

A command is a module with a function `main(argv)`. That parses the flags first and imports the
rest of kjbert afterwards, so that `--help` and a mistyped flag are answered at once.
"""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import NoReturn

from kjbert import __version__
from kjbert.errors import InputError, RunError
from kjbert.runtime.keras_import import skip_optional_imports
from kjbert.runtime.planning.memory import explain_shortage, limit_blas_threads, process_limits

COMMANDS = {
    "train": "fine-tune, validate and export a model",
    "predict": "label the rows of a file with a trained model",
    "evaluate": "score a trained model on a labelled file",
    "embed": "turn the rows of a file into vectors",
    "search": "find the best rows of a corpus for each query",
    "export": "write a trained model for other runtimes",
    "serve": "answer prediction requests over HTTP",
    "prepare": "write data as TFRecords for Model Garden",
    "sweep": "compare values of flags, over several seeds",
    "tune": "find the fastest cores, devices and threads for a job",
    "bench": "time kjbert beside other trainers",
    "bundle": "pack a job for a server that has no network",
}

# The libraries read these when they load. A value that the user has set stays.
_QUIET_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GLOG_minloglevel": "2",
    "GRPC_VERBOSITY": "ERROR",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_QUIET_LOGGERS = ("absl", "jax", "tensorflow", "huggingface_hub", "gcsfs", "google", "urllib3")
_BROKEN_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, so that a progress bar can redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _print_stderr(prefix + self.format(record))


def _set_up_logging() -> None:
    """Send kjbert's log to standard error as plain lines, and silence the libraries."""
    logger = logging.getLogger("kjbert")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    for name in _QUIET_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    # absl's logger has no entry among the named ones: it follows the root's level.
    logging.getLogger().setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")


def run(main: Callable[[list[str]], None], argv: Sequence[str] | None = None) -> NoReturn:
    """Call `main` with the arguments after the program's name, and end the process."""
    _set_up_logging()
    limit_blas_threads()
    skip_optional_imports()
    gc.set_threshold(100_000)  # at the default, garbage collection is a quarter of start-up
    sys.setswitchinterval(0.0005)  # at 5 ms, a thread that imports holds up the steps and loading
    status = _exit_status(main, list(sys.argv[1:] if argv is None else argv))
    # The usual exit joins every thread, and a compilation in one cannot be interrupted.
    try:
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
    finally:
        os._exit(status)


def dispatch(argv: list[str]) -> None:
    """Run the command that the first word names."""
    first = argv[0] if argv else ""
    if first in COMMANDS:
        importlib.import_module(f"kjbert.{first}").main(argv[1:])
    elif first == "--version":
        sys.stdout.write(f"kjbert {__version__}\n")
    elif first in ("-h", "--help", "help"):
        lines = [f"  {name:10}{summary}\n" for name, summary in COMMANDS.items()]
        sys.stdout.write(
            "usage: kjbert COMMAND [--name=value ...]\n\n"
            + "".join(lines)
            + "\n`kjbert COMMAND --help` lists a command's flags.\n"
        )
    else:
        problem = f"{first!r} is not a command." if first else "A command is needed."
        close = ["train"] if first.startswith("-") else get_close_matches(first, COMMANDS, n=1)
        hint = f" Did you mean `kjbert {close[0]}`?" if close else ""
        raise InputError(f"{problem}{hint} The commands are {', '.join(COMMANDS)}.")


def console() -> NoReturn:
    """Run the `kjbert` program. This is the installed script's entry point."""
    run(dispatch)


def _exit_status(main: Callable[[list[str]], None], argv: list[str]) -> int:
    try:
        try:
            main(argv)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        if sys.stdout:
            sys.stdout.flush()  # here, so that output lost to a full disk is a failure
    except InputError as error:
        # A file reader may have mistaken its library's lack of memory for a damaged file.
        shortage = process_limits() and explain_shortage(error.__context__)
        _print_stderr(f"error: {shortage or error}")
        return 1 if shortage else 2
    except RunError as error:
        _print_stderr(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        _print_stderr("Interrupted.")
        return 130
    except BrokenPipeError:
        return _BROKEN_PIPE
    except SystemExit as request:
        if isinstance(request.code, int):
            return request.code
        _print_stderr(str(request.code))
        return 1
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # their arrays may hold the last of the memory
        shortage = explain_shortage(error)
        _print_stderr(f"error: {shortage}" if shortage else traceback.format_exc().rstrip())
        return 1
    return 0


def _print_stderr(line: str) -> None:
    # A closed terminal must not end a run of hours.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(line + "\n")
        sys.stderr.flush()
