import os
import subprocess
import sys

import pytest

from kjbert.cli import COMMANDS

PRELUDE = """
import atexit, logging, sys, threading, warnings
from kjbert import cli
from kjbert.errors import InputError, RunError
def main(argv):
    {}
cli.run(main)
"""


def python(*words, **options):
    options.setdefault("stdout", subprocess.PIPE)
    command = [sys.executable, *words]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=300, **options)


@pytest.mark.parametrize(
    ("body", "status", "stderr"),
    [
        ("raise InputError('bad flag')", 2, "error: bad flag\n"),
        ("raise RunError('disk full')", 1, "error: disk full\n"),
        ("raise KeyboardInterrupt", 130, "Interrupted.\n"),
        ("sys.exit(143)", 143, ""),
        (
            "log = logging.getLogger('kjbert.x'); log.info('a'); log.warning('b')",
            0,
            "a\nwarning: b\n",
        ),
        ("logging.getLogger('jax.x').warning('noise'); warnings.warn('noise')", 0, ""),
        ("from absl import logging; logging.warning('noise')", 0, ""),
    ],
)
def test_status_and_message(body, status, stderr):
    result = python("-c", PRELUDE.format(body))
    assert (result.returncode, result.stderr) == (status, stderr)


def test_a_lack_of_memory_is_one_line():
    result = python("-c", PRELUDE.format("bytes(1 << 62)"))
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert result.stderr.startswith("error: The process ran out of memory")


def test_a_bug_keeps_its_traceback():
    result = python("-c", PRELUDE.format("1 / 0"))
    assert result.returncode == 1 and "Traceback" in result.stderr


def test_exit_runs_handlers_and_waits_for_no_thread():
    body = "atexit.register(print, argv); threading.Thread(target=threading.Event().wait).start()"
    result = python("-c", PRELUDE.format(body), "word")
    assert (result.returncode, result.stdout) == (0, "['word']\n")


def test_a_closed_pipe_is_quiet():
    read, write = os.pipe()
    os.close(read)
    result = python("-m", "kjbert", "train", "--help", stdout=write)
    os.close(write)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    result = python("-X", "importtime", "-m", "kjbert", command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and f"usage: kjbert {command}" in result.stdout
    assert "absl" in imported and not imported & {"jax", "keras", "numpy", "tensorflow"}


@pytest.mark.parametrize(
    ("words", "hint"),
    [(["kjbert", "trian"], "`kjbert train`"), (["kjbert.train", "--sed=1"], "--seed")],
)
def test_a_mistake_is_one_line(words, hint):
    result = python("-m", *words)
    assert result.returncode == 2 and hint in result.stderr and result.stderr.count("\n") == 1
