import errno
import gzip
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from kjbert.errors import InputError, RunError
from kjbert.storage import bucket, gcs, paths
from kjbert.storage.folder import Folder
from tests.conftest import ROOT
from tests.storage.trees import files_under

NAMES = ["a-1.tsv", "a-2.tsv", "b [1] #é?.tsv", ".a-3.tsv", "sub/a-4.tsv", "sub/deep/c.txt"]


def client_of(url):
    with gcs.client(url, "read") as client:
        return client


@pytest.fixture
def filled(folder):
    for name in NAMES:
        folder.write_text(name, name)
    return folder


@pytest.fixture
def unconnected(server):
    """Forget the shared client before and after the test, which makes its own."""
    paths.exists(server.url)
    gcs._connect.cache_clear()
    yield
    gcs._connect.cache_clear()


def test_exists_and_is_dir(filled):
    names = ["a-1.tsv", "sub", "su", "a-1"]
    seen = [(paths.exists(filled.url(n)), paths.is_dir(filled.url(n))) for n in names]
    assert seen == [(True, False), (True, True), (False, False), (False, False)]
    assert paths.is_dir(filled.url("sub") + "/")


def test_glob(filled):
    expected = {
        "a-*.tsv": ["a-1.tsv", "a-2.tsv"],
        "*a-[23].tsv": ["a-2.tsv"],
        "*/a-?.tsv": ["sub/a-4.tsv"],
        "s*": ["sub"],
        ".*": [".a-3.tsv"],
        "s?b/deep": ["sub/deep"],
        "*/deep/c.txt": ["sub/deep/c.txt"],
        "b [1] #é?.tsv": ["b [1] #é?.tsv"],
        "none*": [],
        "none": [],
    }
    for pattern, names in expected.items():
        assert paths.glob(filled.url(pattern)) == [filled.url(name) for name in names]


def test_join_and_parent():
    assert paths.join("gs://b/x/", "y", "z.txt") == "gs://b/x/y/z.txt"
    assert paths.join("x", "y") == "x/y"
    given = ["gs://b/x/y/", "gs://b/x", "gs://b", "x/y/", "x", "/x"]
    assert [paths.parent(p) for p in given] == ["gs://b/x", "gs://b", "gs://b", "x", ".", "/"]


def test_local_gives_files_and_folders_under_their_names(filled):
    file = paths.local(filled.url(NAMES[2]))
    assert (file.name, file.read_text()) == (NAMES[2], NAMES[2])
    copy = paths.local(filled.path + "/")
    assert copy.name == "job"
    assert files_under(copy) == {name: name.encode() for name in NAMES}
    first, second = paths.local_files([filled.url("a-1.tsv"), filled.url("a-2.tsv")])
    assert (first.parent, second.read_text()) == (second.parent, "a-2.tsv")


def test_a_download_is_reused_until_the_object_changes(server):
    url = server.put("cached/rows.tsv", b"one")
    first = paths.local(url)
    with mock.patch.object(bucket, "download", side_effect=AssertionError):
        assert paths.local(url) == first
    first.unlink()
    assert paths.local(url).read_bytes() == b"one"
    server.put("cached/rows.tsv", b"two")
    assert (paths.local(url).read_bytes(), first.read_bytes()) == (b"two", b"one")


@pytest.mark.parametrize(("code", "words"), [(errno.ECONNRESET, "network"), (errno.ENOSPC, "full")])
def test_a_broken_download_is_not_cached(server, code, words):
    url = server.put(f"broken/{code}.tsv", b"whole")

    def cut(_, target, **__):
        Path(target).write_bytes(b"wh")
        raise OSError(code, "cut")

    with mock.patch.object(client_of(url), "get_file", cut), pytest.raises(RunError, match=words):
        paths.local(url)
    assert paths.local(url).read_bytes() == b"whole"


def test_a_broken_read_is_explained(in_bucket):
    in_bucket.write_bytes("file", b"whole")
    broken = mock.patch.object(client_of(in_bucket.path), "cat_file", side_effect=OSError("reset"))
    with broken, in_bucket.reading("file") as file, pytest.raises(RunError, match="network"):
        file.readinto(bytearray(5))


def test_an_object_with_gzip_as_its_content_encoding_is_read_whole(server):
    rows = b"a row\t1\n" * 100_000
    url = server.put("packed/rows.tsv", gzip.compress(rows), encoding="gzip")
    assert paths.local(url).read_bytes() == rows
    folder = Folder(paths.parent(url))
    with folder.reading("rows.tsv") as file:
        assert file.read() == folder.read_bytes("rows.tsv") == rows


def test_missing_object_and_bucket(server):
    with pytest.raises(InputError, match="nothing does not exist"):
        paths.local(f"{server.url}/nothing")
    for action in (paths.exists, paths.local, paths.glob, lambda p: Folder(p).check_writable()):
        with pytest.raises(InputError, match="the bucket gs://absent does not exist"):
            action("gs://absent/x")
    with pytest.raises(InputError, match="names no bucket"):
        paths.exists("gs://")


@pytest.mark.parametrize("url", ["s3://b/x", "https://example.invalid/x", "file:///x"])
def test_other_schemes_are_refused(url):
    for action in (paths.exists, paths.local, paths.glob, Folder):
        with pytest.raises(InputError, match="not supported"):
            action(url)


def test_default_credentials_unless_on_an_emulator(unconnected, monkeypatch):
    with mock.patch("gcsfs.core.GCSFileSystem") as client:
        client_of("gs://b/x")
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
        client_of("gs://b/x")
    assert [call.kwargs["token"] for call in client.call_args_list] == ["anon", "google_default"]


def test_missing_credentials(unconnected):
    from google.auth.exceptions import DefaultCredentialsError

    nobody = mock.patch("gcsfs.core.GCSFileSystem", side_effect=DefaultCredentialsError("none"))
    with nobody, pytest.raises(InputError, match=r"gs://b/x.*application-default login"):
        paths.exists("gs://b/x")


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [(403, InputError, "objectUser"), (401, InputError, "login"), (503, RunError, "network")],
)
def test_refused_writes(in_bucket, status, kind, words):
    from gcsfs.retry import validate_response

    def refuse(method, route, *_, **__):
        validate_response(200 if method == "GET" else status, b'{"error": "no"}', route)
        return {}

    client = client_of(in_bucket.path)
    with mock.patch.object(client, "call", refuse), pytest.raises(kind, match=words):
        in_bucket.check_writable()


def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match=r"\[gcs\]"):
        paths.exists("gs://b/x")


def test_work_on_a_disk_imports_nothing_heavy(tmp_path):
    code = """
import sys
from kjbert.reports.tensorboard import EventWriter
from kjbert.storage import checkpoints, folder, lock
job = folder.Folder(sys.argv[1])
with lock.JobLock(job):
    EventWriter(job, "summaries").close()
    checkpoints.CheckpointStore(job, 1).save(checkpoints.Checkpoint(1, {}, {"a": 1.0}, {}))
    assert checkpoints.CheckpointStore(job, 1).latest().step == 1
print(sorted({"jax", "keras", "tensorflow", "fsspec", "gcsfs", "google.auth"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT) == b"[]\n"
