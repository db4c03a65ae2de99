import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from kjbert import formats
from kjbert.errors import InputError
from kjbert.storage import array_file, bucket
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore
from tests.storage.trees import files_under


def arrays(seed):
    return {"layer/kernel": np.random.default_rng(seed).random((3, 5), np.float32)}


def step_file(step):
    return f"checkpoints/step-{step:08d}.safetensors"


def attachment_file(name):
    return f"checkpoints/attachments/{name}.safetensors"


def saved(folder, *steps, keep=2):
    store = CheckpointStore(folder, keep)
    for step in steps:
        store.save(
            Checkpoint(step, {"at": step}, arrays(step), {f"weights-{step}": arrays(-step % 97)})
        )
    return store


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def flip(folder, name, position=-30):
    data = bytearray(folder.read_bytes(name))
    data[position] ^= 2
    folder.write_bytes(name, bytes(data))


def test_round_trip(folder, monkeypatch):
    monkeypatch.setattr(array_file, "_PIECE_BYTES", 100_000)
    monkeypatch.setattr(bucket, "BLOCK_BYTES", 2**18)
    large = np.random.default_rng(0).random((500, 400), np.float32)
    large.flags.writeable = False
    given = {
        "mask": np.array([True, False, True]),
        "large/whole": large,
        "large/strided": large.T[::7],
        "none": np.zeros((0, 4), np.float32),
        "count": np.array(7, np.int64),
        "half": np.arange(3).astype(np.float16),
    }
    meta = {"best": float("-inf"), "loss": 0.1 + 0.2, "labels": ["é"], "seed": 2**80}
    assert CheckpointStore(folder, 2).latest() is None
    CheckpointStore(folder, 2).save(Checkpoint(3, meta, given, {}))
    checkpoint = CheckpointStore(folder, 2).latest()
    assert (checkpoint.step, checkpoint.meta, checkpoint.attachments) == (3, meta, {})
    assert_same(checkpoint.arrays, given)
    store = CheckpointStore(folder, 2)
    store.save(Checkpoint(4, {}, {}, {}))
    assert store.steps() == [3, 4]


def test_the_safetensors_library_reads_a_checkpoint(on_disk):
    given = {"flags": np.ones(3, np.uint8), **arrays(1)}
    CheckpointStore(on_disk, 1).save(Checkpoint(1, {}, given, {}))
    loaded = safetensors.numpy.load_file(on_disk.url(step_file(1)))
    assert_same({name: loaded[name] for name in given}, given)


def test_saving_copies_no_array(on_disk):
    large = np.ones(2**23, np.float32)
    tracemalloc.start()
    try:
        CheckpointStore(on_disk, 1).save(Checkpoint(1, {}, {"large": large}, {}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes / 20


def test_pruning_and_saving_a_step_again(folder):
    store = saved(folder, 9, 10, 11)
    store.save(Checkpoint(11, {"again": True}, arrays(0), {"weights-10": arrays(87)}))
    assert store.steps() == [10, 11]
    assert set(files_under(folder.path)) == {
        step_file(10),
        step_file(11),
        attachment_file("weights-10"),
    }
    checkpoint = CheckpointStore(folder, 2).latest()
    assert checkpoint.meta == {"again": True}
    assert_same(checkpoint.arrays, arrays(0))
    assert_same(checkpoint.attachments["weights-10"], arrays(87))


def test_an_attachment_is_written_once_unless_damaged(on_disk):
    def inode():
        return Path(on_disk.url(attachment_file("best"))).stat().st_ino

    store = CheckpointStore(on_disk, 1)
    store.save(Checkpoint(1, {}, {}, {"best": arrays(5)}))
    first = inode()
    store.save(Checkpoint(2, {}, {}, {"best": arrays(5)}))
    assert inode() == first
    CheckpointStore(on_disk, 1).save(Checkpoint(3, {}, {}, {"best": arrays(5)}))
    assert inode() == first
    flip(on_disk, attachment_file("best"))
    CheckpointStore(on_disk, 1).save(Checkpoint(4, {}, {}, {"best": arrays(5)}))
    assert_same(store.latest().attachments["best"], arrays(5))


def test_the_attachment_of_an_unfinished_save_is_not_trusted(on_disk):
    saved(on_disk, 1, 2)
    on_disk.remove(step_file(2))
    store = CheckpointStore(on_disk, 2)
    store.save(Checkpoint(2, {}, {}, {"weights-2": arrays(50)}))
    assert_same(store.latest().attachments["weights-2"], arrays(50))


DAMAGE = {
    "cut": lambda f: f.write_bytes(step_file(2), f.read_bytes(step_file(2))[:-20]),
    "emptied": lambda f: f.write_bytes(step_file(2), b""),
    "flipped": lambda f: flip(f, step_file(2)),
    "swapped": lambda f: f.write_bytes(step_file(2), f.read_bytes(step_file(1))),
    "attachment flipped": lambda f: flip(f, attachment_file("weights-2")),
    "attachment missing": lambda f: f.remove(attachment_file("weights-2")),
    "attachment swapped": lambda f: f.write_bytes(
        attachment_file("weights-2"), f.read_bytes(attachment_file("weights-1"))
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_falls_back_and_is_not_kept(folder, caplog, damage):
    saved(folder, 1, 2)
    DAMAGE[damage](folder)
    store = CheckpointStore(folder, 2)
    checkpoint = store.latest()
    assert checkpoint.step == 1
    assert_same(checkpoint.arrays, arrays(1))
    assert "step 2 is damaged" in caplog.text
    saved(folder, 3)
    assert CheckpointStore(folder, 2).steps() == [1, 3]


def test_every_flipped_bit_and_every_cut_is_noticed(on_disk):
    array_file.write(on_disk, "file", arrays(1), {"step": 1})
    file = Path(on_disk.url("file"))
    whole = file.read_bytes()
    with open(file, "r+b", buffering=0) as raw:
        for position, byte in enumerate(whole):
            for changed in [byte ^ 1 << bit for bit in range(8)]:
                raw.seek(position)
                raw.write(bytes([changed]) + whole[position + 1 :])
                with pytest.raises(array_file.DamagedError):
                    array_file.read(on_disk, "file")
            raw.seek(position)
            raw.write(bytes([byte]))
        assert_same(array_file.read(on_disk, "file").arrays, arrays(1))
        for size in reversed(range(len(whole))):
            raw.truncate(size)
            with pytest.raises(array_file.DamagedError):
                array_file.read(on_disk, "file")


def test_all_damaged(folder):
    saved(folder, 1, 2)
    flip(folder, step_file(1))
    flip(folder, step_file(2))
    before = files_under(folder.path)
    with pytest.raises(InputError, match="--overwrite"):
        CheckpointStore(folder, 2).latest()
    assert files_under(folder.path) == before


def test_a_newer_format_is_refused_not_skipped(on_disk, monkeypatch):
    saved(on_disk, 1)
    newer = formats.ARRAYS.version + 1
    with monkeypatch.context() as patch:
        patch.setattr(formats, "ARRAYS", formats.ARRAYS._replace(version=newer))
        saved(on_disk, 2)
    with pytest.raises(InputError, match=rf"format version {newer}.*Upgrade"):
        CheckpointStore(on_disk, 2).latest()


SAVE = """
import resource, numpy
from kjbert.storage import array_file, bucket
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore
bucket.BLOCK_BYTES = 2**18
def save(step):
    large = {"a": numpy.ones(100_000), "b": numpy.ones(7)}
    CheckpointStore(folder, 1).save(Checkpoint(step, {}, large, {"small": {"c": numpy.ones(3)}}))
"""


@pytest.mark.parametrize("step", [1, 2])
def test_sigkill_in_mid_write(folder, spawn, step):
    saved(folder, 1, keep=1)
    code = f"""
pieces = array_file._pieces
array_file._pieces = lambda array: die() if array.size == 7 else pieces(array)
save({step})
"""
    assert spawn(folder, SAVE + code).wait() == -signal.SIGKILL
    assert_same(CheckpointStore(folder, 1).latest().arrays, arrays(1))
    folder.recover()
    saved(folder, 3, keep=1)
    assert set(files_under(folder.path)) == {step_file(3), attachment_file("weights-3")}


def test_a_full_disk_leaves_the_earlier_checkpoint(on_disk, spawn):
    saved(on_disk, 1, keep=1)
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    save(2)
except RunError as error:
    print(error)
"""
    message = spawn(on_disk, SAVE + code).communicate()[0]
    assert on_disk.url(step_file(2)) in message and "Free some space" in message
    assert_same(CheckpointStore(on_disk, 1).latest().arrays, arrays(1))
    assert not [name for name in files_under(on_disk.path) if "kjbert-tmp" in name]
