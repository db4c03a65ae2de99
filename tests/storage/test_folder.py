import errno
import gc
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from kjbert import scratch
from kjbert.errors import InputError, RunError
from kjbert.storage import bucket, disk, logs, paths
from kjbert.storage.folder import Folder
from kjbert.storage.lock import JobLock
from tests.storage.trees import files_under

OLD = {"weights": b"old", "assets/old.txt": b"old"}
NEW = {"weights": b"new", "assets/new.txt": b"new", "empty": b""}


def publish(folder, files, name="export/model"):
    with folder.publishing(name) as local:
        assert list(local.iterdir()) == []
        for file, data in files.items():
            (local / file).parent.mkdir(exist_ok=True)
            (local / file).write_bytes(data)


def published(files):
    return {f"export/model/{name}": data for name, data in files.items()}


def test_files(folder):
    assert folder.list() == []
    folder.check_writable()
    assert files_under(folder.path) == {}
    folder.write_text("a/b/c.txt", "first")
    folder.write_text("a/b/c.txt", "é\r\n")
    folder.write_bytes("ab", b"")
    assert (folder.read_text("a/b/c.txt"), folder.read_bytes("ab")) == ("é\r\n", b"")
    assert (folder.list(), folder.list("a"), folder.list("x")) == (["a", "ab"], ["b"], [])
    assert folder.exists("a/b") and not folder.exists("a/c")
    folder.remove("a")
    folder.remove("absent")
    assert files_under(folder.path) == {"ab": b""}
    with pytest.raises(FileNotFoundError):
        folder.read_bytes("a/b/c.txt")
    for name in ("", ".", "../x", "/x"):
        with pytest.raises(ValueError):
            folder.remove(name)


@pytest.mark.parametrize("data", [b"ends in\r", b"\r\n--\r\n", b"\n\n", bytes(range(256))])
def test_bytes_come_back_as_written(folder, data):
    folder.write_bytes("a+b %41&c", data)
    assert files_under(folder.path) == {"a+b %41&c": data}


def test_a_file_cannot_be_a_job_directory(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "job"):
        with pytest.raises(InputError, match="Cannot write to the folder"):
            Folder(str(path)).check_writable()
    assert (tmp_path / "file").read_text() == "mine"


def test_threads_never_see_half_a_file(folder):
    def write_and_read(number):
        folder.write_bytes("shared", bytes([number]) * 50_000)
        return folder.read_bytes("shared")

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(write_and_read, range(16)))
    assert {(len(data), len(set(data))) for data in seen} == {(50_000, 1)}


def test_a_large_write_is_whole_or_absent(folder, monkeypatch):
    monkeypatch.setattr(bucket, "BLOCK_BYTES", 2**18)
    chunks = [bytes([number]) * 200_000 for number in range(5)]
    folder.write_chunks("large", chunks)

    def failing():
        yield from reversed(chunks)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        folder.write_chunks("large", failing())
    gc.collect()
    assert files_under(folder.path) == {"large": b"".join(chunks)}


def test_log(folder):
    folder.write_text("log", "earlier")
    log = folder.open_log("log", b"1")
    log.append(b"2")
    assert folder.read_bytes("log") == (b"1" if folder.is_remote else b"12")
    log.flush()
    assert folder.read_bytes("log") == b"12"
    log.append(b"3")
    log.close()
    log.close()
    assert folder.read_bytes("log") == b"123"


def test_a_log_in_a_bucket_uploads_by_itself_and_outlasts_a_failure(in_bucket, monkeypatch, caplog):
    monkeypatch.setattr(logs, "UPLOAD_SECONDS", 0.01)
    log = in_bucket.open_log("log")
    write, failures, uploaded = bucket.write, [RunError("network")], threading.Event()

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        write(*arguments)
        uploaded.set()

    monkeypatch.setattr(bucket, "write", flaky)
    log.append(b"line")
    assert uploaded.wait(300)
    assert in_bucket.read_bytes("log") == b"line"
    assert "tried again" in caplog.text
    log.close()


def test_publishing_replaces_the_whole_folder(folder):
    publish(folder, OLD)
    publish(folder, NEW)
    with pytest.raises(KeyError), folder.publishing("export/model") as local:
        (local / "weights").write_bytes(b"half")
        raise KeyError
    assert files_under(folder.path) == published(NEW)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "no room"),
        OSError(errno.EDQUOT, "no room"),
        RuntimeError("Can't close (file write failed: errno = 28, error message = '?')"),
    ],
)
def test_a_full_disk_while_publishing(folder, error):
    publish(folder, OLD)
    with pytest.raises(RunError, match=r"model.*Free some"), folder.publishing("export/model"):
        raise error
    assert files_under(folder.path) == published(OLD)


def test_writes_past_a_real_size_limit(on_disk, spawn):
    publish(on_disk, OLD)
    on_disk.write_text("file", "old")
    code = """
import resource, h5py, numpy
def weights():
    with folder.publishing("export/model") as local, h5py.File(local / "weights", "w") as file:
        file["kernel"] = numpy.ones(100_000)
log = folder.open_log("log", b"whole")
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
large = bytes(30_000)
for action in weights, lambda: folder.write_bytes("file", large), lambda: log.append(large):
    try:
        action()
    except RunError as error:
        print(error)
"""
    child = spawn(on_disk, code)
    assert child.communicate()[0].count("the disk is full") == 3
    assert child.returncode == 0
    assert files_under(on_disk.path) == {**published(OLD), "file": b"old", "log": b"whole"}


@pytest.mark.parametrize("exchange", [True, False])
def test_sigkill_before_each_change_on_a_disk(on_disk, spawn, exchange):
    outcomes = []
    for moment in itertools.count():
        publish(on_disk, OLD)
        code = f"""
from kjbert.storage import disk
if not {exchange}:
    disk._exchange = lambda *_: False
moments = iter(range(1000))
def hook(event, _):
    if event in ("os.rename", "os.remove", "os.rmdir", "ctypes.dlsym"):
        if next(moments) == {moment}:
            die()
with folder.publishing("export/model") as local:
    (local / "assets").mkdir()
    for name, data in {NEW}.items():
        (local / name).write_bytes(data)
    sys.addaudithook(hook)
"""
        status = spawn(on_disk, code).wait()
        on_disk.recover()
        outcomes.append([published(OLD), published(NEW)].index(files_under(on_disk.path)))
        assert os.listdir(on_disk.url("export")) == ["model"]
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert outcomes == sorted(outcomes) and set(outcomes[:-1]) == {0, 1}


def test_a_failed_second_rename_puts_the_old_folder_back(on_disk, monkeypatch):
    publish(on_disk, OLD)
    rename = os.rename

    def full(source, target):
        if "kjbert-tmp" in str(source):
            raise OSError(errno.ENOSPC, "no room")
        rename(source, target)

    monkeypatch.setattr(disk, "_exchange", lambda *_: False)
    monkeypatch.setattr(os, "rename", full)
    with pytest.raises(RunError, match="disk is full"):
        publish(on_disk, NEW)
    assert files_under(on_disk.path) == published(OLD)


def test_a_stop_before_each_change_in_a_bucket(in_bucket):
    def stopping(action, moments, moment):
        def change(*arguments):
            if next(moments) >= moment:
                raise KeyboardInterrupt
            action(*arguments)

        return change

    outcomes = []
    for moment in itertools.count():
        publish(in_bucket, OLD)
        moments = itertools.count()
        names = ("write", "_copy", "_delete")
        changes = {name: stopping(getattr(bucket, name), moments, moment) for name in names}
        try:
            with mock.patch.multiple(bucket, **changes):
                publish(in_bucket, NEW)
            break
        except KeyboardInterrupt:
            seen = files_under(paths.local(in_bucket.url("export/model")))
        outcomes.append([OLD, NEW].index(seen))
        in_bucket.recover()
        assert files_under(in_bucket.path) == published(seen)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_sigkill_while_copying_in_a_bucket(in_bucket, spawn):
    publish(in_bucket, OLD)
    code = """
from kjbert.storage import bucket
bucket._copy = die
with folder.publishing("export/model") as local:
    (local / "weights").write_bytes(b"new")
    print(local)
"""
    child = spawn(in_bucket, code)
    local = child.communicate()[0].strip()
    assert child.returncode == -signal.SIGKILL and os.path.isdir(local)
    in_bucket.recover()
    assert files_under(in_bucket.path) == published({"weights": b"new"})
    assert not os.path.exists(local)


def test_recover_leaves_other_jobs_and_the_users_files(on_disk):
    on_disk.write_text(".notes.tmp", "mine")
    trial = Folder(on_disk.url("trial"))
    with JobLock(trial), trial.publishing("model") as local:
        (local / "weights").write_bytes(b"new")
        on_disk.recover()
    assert files_under(on_disk.path) == {".notes.tmp": b"mine", "trial/model/weights": b"new"}


def test_another_machines_temporary_folder_stays_until_it_is_a_day_old(on_disk):
    """Its lock may be held there without showing here."""
    other = Path(on_disk.url(".out.kjbert-tmp0123"))
    other.mkdir(parents=True)
    (other / "lock-elsewhere").touch()
    os.utime(other, (0, 0))
    on_disk.write_text("out", "text")
    assert other.exists()
    os.utime(other / "lock-elsewhere", (0, 0))
    on_disk.write_text("out", "text")
    assert os.listdir(on_disk.path) == ["out"]


def test_a_cleanup_spares_a_folder_whose_owner_is_just_locking_it(tmp_path, monkeypatch):
    """The owner gives its lock the final name right after the cleanup has looked for locks."""
    folder = Path(scratch.temporary(str(tmp_path / "out")))
    folder.mkdir()
    glob = Path.glob

    def look_and_then_rename(path, pattern):
        found = list(glob(path, pattern))
        os.rename(folder / "unlocked", folder / scratch._lock_name())
        return found

    with open(folder / "unlocked", "wb") as lock:
        assert scratch._try_lock(lock)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "glob", look_and_then_rename)
            scratch.remove_abandoned(tmp_path)
        assert (folder / scratch._lock_name()).exists()
    scratch.remove_abandoned(tmp_path)  # Now the lock is free, as if its owner had died.
    assert not folder.exists()
