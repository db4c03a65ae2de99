import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kjbert.errors import InputError, RunError
from kjbert.storage.folder import Folder
from kjbert.storage.lock import JobLock
from tests.storage.trees import files_under

# With this silence, a test that relied on waiting for it would never end.
NEVER = {"heartbeat": 0.05, "silence": 1e9}
QUICK = {"heartbeat": 0.05, "silence": 0.3}

HOLD = """
from kjbert.storage.lock import JobLock
with JobLock(folder, heartbeat=0.05, silence=0.3) as lock:
    print("held")
    input()
    try:
        lock.check()
    except RunError as error:
        print(error)
"""
ELSEWHERE = "import socket; socket.gethostname = lambda: 'node-7'"


def holder(spawn, folder, prelude=""):
    child = spawn(folder, prelude + HOLD)
    assert child.stdout.readline() == "held\n"
    return child


def suspend(child):
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)


def test_a_holder_blocks_even_suspended_but_not_once_killed(folder, spawn):
    child = holder(spawn, folder)
    with pytest.raises(InputError, match=f"in use by process {child.pid} "), JobLock(folder):
        pass
    suspend(child)
    with pytest.raises(InputError, match="in use"), JobLock(folder, **QUICK):
        pass
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # It stays a zombie.
    with JobLock(folder, **NEVER) as lock:
        lock.check()
        assert [name[0] for name in folder.list()] == ["."]
    assert files_under(folder.path) == {}


def test_a_reused_pid_does_not_block(on_disk):
    with JobLock(on_disk):
        claim = json.loads(on_disk.read_text(on_disk.list()[0]))
    on_disk.write_text(".lock-0", json.dumps({**claim, "started": claim["started"] - 1}))
    with JobLock(on_disk, **NEVER):
        assert not on_disk.exists(".lock-0")


def test_a_holder_on_another_host_blocks_until_it_dies(folder, spawn):
    child = holder(spawn, folder, ELSEWHERE)
    with pytest.raises(InputError, match="on node-7"), JobLock(folder, **NEVER):
        pass
    child.kill()
    child.wait()
    with JobLock(folder, **QUICK) as lock:
        lock.check()
    assert files_under(folder.path) == {}


def test_a_silent_holder_learns_that_it_was_taken_over(folder, spawn):
    child = holder(spawn, folder, ELSEWHERE)
    suspend(child)
    with JobLock(folder, **QUICK) as lock:
        child.send_signal(signal.SIGCONT)
        assert f"taken over by process {os.getpid()} " in child.communicate("\n")[0]
        lock.check()
        assert len(folder.list()) == 1


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 2, "pid": "x"}'])
def test_an_unreadable_claim_from_the_future_does_not_block(on_disk, content):
    on_disk.write_text(".lock-0", content)
    os.utime(on_disk.url(".lock-0"), (2**32, 2**32))
    with JobLock(on_disk, **QUICK):
        assert not on_disk.exists(".lock-0")


def test_the_copy_of_a_live_job_is_free(on_disk, tmp_path):
    with JobLock(on_disk, heartbeat=1e6) as lock:
        copy = Folder(shutil.copytree(on_disk.path, tmp_path / "copy"))
        with JobLock(copy, **QUICK):
            assert copy.list() != on_disk.list()
        lock.check()


def test_a_deleted_claim_is_noticed(on_disk):
    with JobLock(on_disk, heartbeat=1e6) as lock:
        shutil.rmtree(on_disk.path)
        with pytest.raises(RunError, match="lost the job directory"):
            lock.check()


@pytest.mark.parametrize("same_host", [True, False])
def test_exactly_one_of_simultaneous_starters_wins(folder, monkeypatch, same_host):
    if not same_host:
        monkeypatch.setattr("kjbert.storage.lock.is_alive", lambda _: None)
    together = threading.Barrier(3, timeout=300)

    def start(_):
        together.wait()
        try:
            with JobLock(folder, **NEVER) as lock:
                together.wait()
                lock.check()
                return True
        except InputError:
            together.wait()
            return False

    with ThreadPoolExecutor(3) as pool:
        winners = [sum(pool.map(start, range(3))) for _ in range(5)]
    assert winners == [1] * 5
