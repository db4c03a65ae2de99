import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from kjbert.benchmark import turns
from kjbert.benchmark.turns import (
    Contestant,
    ContestantProcess,
    Measurement,
    Pace,
    ProgressLine,
    pace_of,
    take_turns,
    turn_lengths,
)
from kjbert.errors import InputError, RunError

STEPS = """
import json, sys, time
with open(sys.argv[1], "a", buffering=1) as file:
    for step in range(1, int(sys.argv[2]) + 1):
        time.sleep(0.01)
        file.write(json.dumps({"step": step, "tokens": 10 * step}) + "\\n")
"""
# Names itself and a worker in its progress file, and stays.
STAYS = """
import json, os, subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
with open(sys.argv[1], "a") as file:
    file.write(json.dumps({"pids": [os.getpid(), worker.pid]}) + "\\n")
time.sleep(600)
"""


def stand_in(folder, name, code, *arguments, endless=False):
    progress = folder / f"{name}.jsonl"
    command = [sys.executable, "-S", "-c", code, str(progress), *map(str, arguments)]
    return Contestant(name, command, folder / f"{name}.log", progress, endless=endless)


def status(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status()
    return psutil.STATUS_ZOMBIE


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def named_pids(program):
    return json.loads(program.progress.read_text())["pids"]


def all_gone(pids):
    return eventually(lambda: all(status(pid) == psutil.STATUS_ZOMBIE for pid in pids))


def test_every_step_is_seen_and_the_clocks_exclude_each_other(tmp_path):
    programs = [stand_in(tmp_path, "a", STEPS, 20), stand_in(tmp_path, "b", STEPS, 30)]
    probe = stand_in(tmp_path, "probe", STEPS, 10**9, endless=True)
    start = time.monotonic()
    records = take_turns([*programs, probe], turn=0.03)
    wall = time.monotonic() - start
    assert [step.line["tokens"] for step in records["a"].lines_with("tokens")] == list(
        range(10, 210, 10)
    )
    assert len(records["b"].lines_with("tokens")) == 30
    assert sum(record.seconds for record in records.values()) <= wall
    for record in records.values():
        clocks = [step.clock for step in record.lines_with("tokens")]
        assert clocks == sorted(clocks) and 0 < clocks[-1] <= record.seconds
        assert record.cpu_seconds > 0


def test_the_whole_group_is_stopped_between_turns(tmp_path):
    program = stand_in(tmp_path, "a", STAYS)
    with ContestantProcess(program) as contestant:
        while not contestant.measurement.events:
            contestant.take_turn(0.02)
        pids = named_pids(program)
        assert eventually(lambda: all(status(pid) == psutil.STATUS_STOPPED for pid in pids))
    assert all_gone(pids)


def test_a_line_written_in_two_parts_counts_once(tmp_path):
    code = """
import sys, time
with open(sys.argv[1], "ab", buffering=0) as file:
    file.write(b'{"step": 1, "tok'); time.sleep(0.1); file.write(b'ens": 7}\\n')
"""
    record = take_turns([stand_in(tmp_path, "a", code)], turn=0.02)["a"]
    assert [event.line for event in record.events] == [{"step": 1, "tokens": 7}]


def test_peak_memory_adds_up_the_tree(tmp_path):
    code = """
import os, sys, time
read, write = os.pipe()
child = os.fork()
block = b"x" * 100_000_000
if child:
    os.read(read, 1)
    open(sys.argv[1], "w").write("{}\\n")
else:
    os.write(write, b"1")
time.sleep(600)
"""
    with ContestantProcess(stand_in(tmp_path, "a", code)) as contestant:
        while not contestant.measurement.events:
            contestant.take_turn(0.02)
        assert 200e6 < contestant.measurement.peak_bytes < 280e6


@pytest.mark.parametrize(("code", "error"), [(1, RunError), (2, InputError)])
def test_a_failure_is_reported_and_ends_the_others(tmp_path, code, error):
    stays = stand_in(tmp_path, "stays", STAYS, endless=True)
    fails = stand_in(tmp_path, "fails", f"print('no such file'); raise SystemExit({code})")
    with pytest.raises(error, match=rf"fails ended with status {code}(.|\n)*no such file"):
        take_turns([stays, fails], turn=0.02)
    assert all_gone(named_pids(stays))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_contestant_outlives_the_benchmark(tmp_path, number):
    code = """
import signal, sys
from pathlib import Path
from kjbert.benchmark.turns import Contestant, take_turns
signal.signal(signal.SIGINT, signal.default_int_handler)
folder = Path(sys.argv[1])
take_turns([
    Contestant(n, [sys.executable, "-c", sys.argv[2], str(folder / f"{n}.jsonl")], folder / n)
    for n in "ab"
], 0.02)
"""
    programs = [stand_in(tmp_path, name, STAYS) for name in "ab"]
    bench = subprocess.Popen([sys.executable, "-c", code, tmp_path, STAYS], stderr=subprocess.PIPE)
    try:
        files = [program.progress for program in programs]
        assert eventually(lambda: all(file.exists() and file.stat().st_size for file in files))
        os.kill(bench.pid, number)
        bench.communicate(timeout=300)
    finally:
        bench.kill()
    assert all_gone([pid for program in programs for pid in named_pids(program)])


def test_slower_programs_get_longer_turns():
    assert turn_lengths([Pace(0, 100), Pace(0, 400)], 1.0) == pytest.approx([2.0, 0.5])
    assert turn_lengths([Pace(0, 100), Pace(100, 100)], 1.0) == pytest.approx([1.5, 0.5])
    assert turn_lengths([Pace(0, 1), Pace(1e6, 1)], 1.0) == [turns.LONGEST, turns.SHORTEST]
    assert turn_lengths([None, Pace(0, 100)], 2.0) == [2.0, 2.0 * turns.SHORTEST]


def test_pace_counts_the_unfinished_step():
    steps = [
        ProgressLine(clock, 0.0, {"step": i, "tokens": 100}) for i, clock in enumerate([9.0, 11.0])
    ]
    assert pace_of(Measurement(steps[:1], seconds=10.0)) is None
    assert pace_of(Measurement(steps, seconds=12.0)) == Pace(250.0, 50.0)


def test_a_suspended_benchmark_warns(tmp_path, monkeypatch):
    pauses, warnings = iter([100.0]), []
    clock = SimpleNamespace(lost=0.0)

    def sleep(seconds):
        clock.lost += next(pauses, 0.0)
        time.sleep(seconds)

    fake = SimpleNamespace(sleep=sleep, monotonic=lambda: time.monotonic() + clock.lost)
    monkeypatch.setattr(turns, "time", fake)
    monkeypatch.setattr(turns.logger, "warning", warnings.append)
    record = take_turns([stand_in(tmp_path, "a", STEPS, 1)], turn=1.0)["a"]
    assert record.overrun_seconds >= 99
    assert "suspended" in warnings[0] and "turn of a" in warnings[0]


def test_a_history_that_is_replaced_at_the_end_is_read_as_it_was_written(tmp_path):
    code = """
import os, sys, time
path, lines = sys.argv[1], ['{"step": 1, "tokens": 5}\\n', '{"step": 1, "eval": {"f1": 1}}\\n']
with open(path, "a", buffering=1) as file:
    file.write(lines[0])
    while not os.path.exists(path + ".seen"):
        time.sleep(0.01)
    file.write(lines[1])
with open(path + ".new", "w") as file:
    file.writelines(reversed(lines))
os.replace(path + ".new", path)
"""
    with ContestantProcess(stand_in(tmp_path, "a", code)) as contestant:
        while not contestant.finished:
            contestant.take_turn(0.02)
            if contestant.measurement.events:
                (tmp_path / "a.jsonl.seen").touch()
    assert (
        len(contestant.measurement.lines_with("tokens")),
        len(contestant.measurement.lines_with("eval")),
    ) == (1, 1)
