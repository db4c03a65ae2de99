import functools
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest

from kjbert.data.tfds.prepare import _no_cloud
from kjbert.data.tfds.rows import read_tfds_rows, tfds_label_names, tfds_splits
from kjbert.data.tfrecord.file import read_records
from kjbert.errors import InputError
from kjbert.storage.folder import Folder
from tests.bucket import emulated_bucket
from tests.commands import losses, train, train_here
from tests.data.jobs import EVAL, EVERYTHING, assert_same, load, write_lines, write_rte


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        self.server.requests.append(self.path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder` on loopback, in place of every address of GLUE."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "usual"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hosts, resolve = [], socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        hosts.append(host)
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with _no_cloud():
        from tensorflow_datasets.text import glue

    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        running.folder, running.requests = folder, []
        running.url = f"http://127.0.0.1:{running.server_port}"
        for config in glue.Glue.BUILDER_CONFIGS:
            monkeypatch.setattr(config, "data_url", f"{running.url}/{config.data_dir}.zip")
        for name in ("_MRPC_DEV_IDS", "_MRPC_TRAIN", "_MRPC_TEST"):
            monkeypatch.setattr(glue, name, f"{running.url}/{name}.txt")
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
    assert set(hosts) <= {"127.0.0.1"}


def publish(server, folder):
    with zipfile.ZipFile(server.folder / f"{folder.name}.zip", "w") as archive:
        for file in folder.glob("*.tsv"):
            archive.write(file, f"{folder.name}/{file.name}")


def assert_same_job(found, expected):
    assert found.task == expected.task
    assert found.rows["eval"].texts == expected.rows["eval"].texts
    assert list(found.evals) == list(expected.evals)
    for key in expected.evals:
        assert_same(found.evals[key], expected.evals[key])
    assert_same(found.train, expected.train)
    assert_same(found.test, expected.test)


@pytest.mark.parametrize("task", ["CoLA", "SST-2", "QQP", "STS-B", "MNLI", "QNLI", "RTE", "WNLI"])
def test_gives_the_examples_of_the_tsv_files(task, server, shared_data, tmp_path):
    for file in (shared_data / "glue" / task).glob("*.tsv"):
        lines = file.read_text("utf-8").rstrip("\n").split("\n")
        write_lines(tmp_path / task / file.name, lines[:30])
    publish(server, tmp_path / task)
    expected = load(EVERYTHING, task_name=task, data_dir=tmp_path)
    assert_same_job(load(EVERYTHING, task_name=task), expected)


def test_mrpc_is_split_by_its_list_of_ids(server, tmp_path):
    header = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String"
    rows = [f"{i % 2}\t{i}\t{i + 50}\tthe film {i}\tis good {i}" for i in range(9)]
    write_lines(server.folder / "_MRPC_TRAIN.txt", ["\ufeff" + header, *rows])
    write_lines(server.folder / "_MRPC_TEST.txt", [header, *rows[:2]])
    write_lines(server.folder / "_MRPC_DEV_IDS.txt", ["7\t57", "8\t58"])
    for name, part in {"train": rows[:7], "dev": rows[7:], "test": rows[:2]}.items():
        write_lines(tmp_path / "MRPC" / f"{name}.tsv", [header, *part])
    expected = load(EVERYTHING, task_name="mrpc", data_dir=tmp_path)
    assert_same_job(load(EVERYTHING, task_name="mrpc"), expected)


def test_prepares_once_and_gives_plain_rows(server, tmp_path, capfd):
    publish(server, write_rte(tmp_path / "RTE"))
    folder = str(tmp_path / "prepared")
    assert sorted(tfds_splits("glue/rte", folder)) == ["test", "train", "validation"]
    assert tfds_label_names("glue/rte", folder) == {"label": ("entailment", "not_entailment")}
    assert list(read_tfds_rows("glue/rte", folder, "test")) == [
        {"idx": 0, "label": None, "sentence1": "red is red", "sentence2": "blue"}
    ]
    assert len(list(read_tfds_rows("glue/rte", folder, "train[1:]"))) == 2
    assert server.requests == ["/RTE.zip"]
    assert capfd.readouterr().out == ""
    with pytest.raises(InputError, match=r"no split 'dev'.*validation"):
        list(read_tfds_rows("glue/rte", folder, "dev"))

    version = tmp_path / "prepared" / "glue" / "rte" / "2.0.0"
    assert len(load(task_name="rte", tfds_data_dir=version).train) == 3
    with pytest.raises(InputError, match="holds glue/rte"):
        load(task_name="wnli", tfds_data_dir=version)
    (shard,) = version.glob("*validation*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=shard.name):
        load(EVAL, task_name="rte", tfds_data_dir=folder)


def test_only_a_folder_prepared_as_array_record_needs_that_package(server, tmp_path, monkeypatch):
    module = pytest.importorskip("array_record.python.array_record_module")
    publish(server, write_rte(tmp_path / "RTE"))
    expected = load(EVERYTHING, task_name="rte", tfds_data_dir=tmp_path / "usual")
    version = tmp_path / "usual" / "glue" / "rte" / "2.0.0"
    for shard in list(version.glob("*.tfrecord-*")):
        path = version / shard.name.replace("tfrecord", "array_record")
        writer = module.ArrayRecordWriter(str(path), "group_size:1")
        for record in read_records(str(shard)):
            writer.write(record)
        writer.close()
        shard.unlink()
    info = version / "dataset_info.json"
    info.write_text(info.read_text().replace("tfrecord", "array_record"))
    assert_same_job(load(EVERYTHING, task_name="rte"), expected)
    assert server.requests == ["/RTE.zip"]

    monkeypatch.setitem(sys.modules, module.__name__, None)
    with pytest.raises(InputError, match=r"array_record.*new folder as --tfds_data_dir"):
        load(task_name="rte")
    assert_same_job(load(EVERYTHING, task_name="rte", tfds_data_dir=tmp_path / "new"), expected)


def test_a_failed_download_and_a_wrong_name_are_explained(server, tmp_path):
    with pytest.raises(InputError, match=r"could not download.*404.*--data_dir"):
        load(task_name="rte")
    with pytest.raises(InputError, match="has no data set no_such_set"):
        tfds_splits("no_such_set", None)
    with pytest.raises(InputError, match="not the name of a data set"):
        tfds_splits("../glue", None)


def test_without_a_network_it_gives_up_after_one_retry(server, monkeypatch):
    attempts = []

    def refuse(address, *args, **kwargs):
        attempts.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr("urllib3.util.connection.create_connection", refuse)
    with pytest.raises(InputError, match="To work offline"):
        load(task_name="rte")
    assert len(attempts) == 2


def test_loads_neither_tensorflow_nor_jax_and_needs_no_array_record(server, tmp_path):
    publish(server, write_rte(tmp_path / "RTE"))
    script = f"""
import sys
sys.modules["array_record"] = None  # as on macOS
from tensorflow_datasets.text import glue
from tests.data.jobs import load
for config in glue.Glue.BUILDER_CONFIGS:
    config.data_url = "{server.url}/RTE.zip"
data = load(task_name="rte")
print(len(data.train), {{"tensorflow", "jax", "keras", "gcsfs"}} & set(sys.modules))
"""
    environment = {**os.environ, "EPATH_USE_TF": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.stdout == "3 set()\n", done.stderr


def test_reads_a_prepared_set_in_a_bucket(server, tmp_path):
    publish(server, write_rte(tmp_path / "RTE"))
    expected = load(EVERYTHING, task_name="rte", tfds_data_dir=tmp_path / "tfds")
    with emulated_bucket() as bucket:
        for file in (tmp_path / "tfds" / "glue" / "rte" / "2.0.0").iterdir():
            Folder(bucket.url).write_bytes(f"glue/rte/2.0.0/{file.name}", file.read_bytes())
        assert_same_job(load(EVERYTHING, task_name="rte", tfds_data_dir=bucket.url), expected)


def test_lists_nested_features_and_numbers(server, tmp_path):
    import tensorflow_datasets as tfds

    row = {"text": "naïve", "tags": ["b", "a"], "about": {"stars": 2.5, "seen": True}}

    class KjbertReviews(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "text": tfds.features.Text(),
                "tags": tfds.features.Sequence(tfds.features.ClassLabel(names=["a", "b"])),
                "about": {"stars": np.float32, "seen": np.bool_},
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, row

    assert list(read_tfds_rows("kjbert_reviews", str(tmp_path / "tfds"), "train")) == [
        {"text": "naïve", "tags": ["b", "a"], "about/stars": 2.5, "about/seen": True}
    ]
    assert tfds_label_names("kjbert_reviews", str(tmp_path / "tfds")) == {"tags": ("a", "b")}


def test_the_train_command_reads_a_prepared_set_while_jax_loads(server, toy, tmp_path):
    (folder,) = (flag.split("=")[1] for flag in toy if flag.startswith("--data_dir"))
    shutil.copytree(folder, tmp_path / "SST-2")
    write_lines(tmp_path / "SST-2" / "test.tsv", ["index\tsentence", "0\tgood"])
    publish(server, tmp_path / "SST-2")
    load(task_name="sst2", tfds_data_dir=tmp_path / "prepared")
    flags = [flag for flag in toy if not flag.startswith("--data_dir")]
    train_here(tmp_path / "tsv", *toy, "--max_steps=3")
    train(tmp_path / "tfds", *flags, "--max_steps=3", f"--tfds_data_dir={tmp_path / 'prepared'}")
    assert losses(tmp_path / "tfds") == losses(tmp_path / "tsv")
