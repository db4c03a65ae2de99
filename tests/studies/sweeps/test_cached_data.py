"""The cache of tokenized data that trials share."""

import logging
from dataclasses import replace

import pytest

from kjbert.config.settings import DataSettings, Stages
from kjbert.data import cached
from kjbert.data.load import load_job_data
from kjbert.errors import InputError
from kjbert.jobs.files.record import fingerprint
from tests.commands import write_toy_task
from tests.data.jobs import write_rte
from tests.data.test_tfds import publish, server  # noqa: F401
from tests.toys import toy_architecture, toy_vocabulary

MODEL = {
    "architecture": toy_architecture(),
    "vocabulary": toy_vocabulary(),
    "trained_task": None,
    "seed": 0,
}


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Grows by one whenever the data is really read."""
    calls = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        cached, "load_job_data", lambda *a, **k: calls.append(1) or load_job_data(*a, **k)
    )
    return calls


@pytest.fixture(params=["glue", "table"])
def settings(request, tmp_path):
    folder = write_toy_task(tmp_path / "task")
    if request.param == "glue":
        return DataSettings(task_name="sst2", data_dir=str(folder), class_weights="balanced")
    return DataSettings(train_dataset_path=str(folder / "train.tsv"))


def content(load, settings, **changes):
    data = load(settings, Stages(), **{**MODEL, **changes})
    splits = fingerprint([data.train, *data.evals.values()])
    return data.task, splits, list(data.evals), [tuple(row) for row in data.rows["eval"].texts]


def test_a_hit_gives_the_same_data_and_log(settings, reads, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("kjbert"), "propagate", True)
    caplog.set_level(logging.INFO, "kjbert")
    first, said = content(cached.load_shared_data, settings), caplog.record_tuples
    caplog.clear()
    assert content(cached.load_shared_data, settings) == first
    assert len(reads) == 1 and said and caplog.record_tuples == said


def test_no_change_is_missed(settings, reads, tmp_path):
    def check(settings, **changes):
        fresh = content(load_job_data, settings, **changes)
        assert content(cached.load_shared_data, settings, **changes) == fresh

    check(settings)
    check(settings, seed=1)
    assert len(reads) == (1 if settings.task_name else 2)
    check(replace(settings, max_seq_length=6))
    tokens = MODEL["vocabulary"].tokens
    check(settings, vocabulary=replace(MODEL["vocabulary"], tokens=tokens[::-1]))
    file = tmp_path / "task/train.tsv"
    file.write_text(file.read_text().replace("red", "the"))  # of the same size
    check(settings)
    for entry in (tmp_path / "cache/kjbert/data").iterdir():
        entry.write_bytes(entry.read_bytes()[:-4] + b"\1\1\1\1")
    check(settings)


def test_the_cache_is_bounded(settings, reads, tmp_path, monkeypatch):
    monkeypatch.setattr(cached, "MOST_BYTES", 100_000)
    for length in range(20, 32):
        content(cached.load_shared_data, replace(settings, max_seq_length=length))
    assert 0 < sum(p.stat().st_size for p in (tmp_path / "cache/kjbert/data").iterdir()) <= 100_000


def test_a_lone_job_leaves_the_cache_alone(settings, reads, tmp_path):
    content(cached.load_training_data, settings)
    assert len(reads) == 1 and not (tmp_path / "cache").exists()


def test_a_prepared_data_set_counts_by_its_files(server, reads, tmp_path):  # noqa: F811
    publish(server, write_rte(tmp_path / "RTE"))
    settings = DataSettings(task_name="rte", tfds_data_dir=str(tmp_path / "prepared"))
    assert content(cached.load_shared_data, settings) == content(cached.load_shared_data, settings)
    assert len(reads) == 1
    (shard,) = (tmp_path / "prepared").rglob("*validation*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=shard.name):
        content(cached.load_shared_data, settings)
