import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from kjbert.bundling.inputs import InputPacker
from kjbert.config.parse import parse_train
from kjbert.data.load import load_job_data
from kjbert.errors import InputError
from kjbert.jobs.files.directory import RECORD, REPLAY, job_of
from kjbert.studies.sweeps.design import expand
from kjbert.studies.sweeps.request import parse_request
from kjbert.weights.export import write_format
from kjbert.weights.source import open_source
from tests.bundling.conftest import PYTHON
from tests.commands import environment, toy_flags, toy_rows, write_toy_model, write_toy_task
from tests.data import test_tfds
from tests.data.jobs import write_rte
from tests.weights.reference import toy_model

server, publish = test_tfds.server, test_tfds.publish


def content(job):
    """All that a job reads."""
    source = open_source(job.model)
    data = load_job_data(
        job.data,
        job.stages,
        architecture=source.architecture,
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=0,
    )
    splits = [[s.token_ids, s.labels] for s in (data.train, *data.evals.values())]
    return [source.load(None, 0), source.vocabulary.tokens, splits, repr(job.training)]


def packed(bundle):
    return [f"--flagfile={bundle / 'bundle.flags'}"]


def assert_survives(desk, flags):
    """The job reads the same from the bundle as from the originals in in/, which are then gone."""
    flags = [*flags, "--job-dir=~/runs/a b"]
    expected, bundle = content(parse_train(flags)), desk.bundle(*flags)
    shutil.rmtree("in")
    np.testing.assert_equal(content(parse_train(packed(bundle))), expected)
    assert "--job-dir=~/runs/a b\n" in (bundle / "bundle.flags").read_text()
    return bundle


def test_a_jobs_replay_rows_go_with_its_model(tmp_path):
    write_toy_model(tmp_path / "job/model")
    for name in (RECORD, REPLAY):
        (tmp_path / "job" / name).write_text(name)
    flags = [f"--initial_checkpoint={tmp_path / 'job/model'}", "--mode=export_only", "--job-dir=a"]
    InputPacker(tmp_path / "bundle").add(parse_train(flags))
    assert job_of(str(tmp_path / "bundle/models/job")).read_text(REPLAY) == REPLAY


def test_a_glue_task_from_the_environment_and_a_jobs_model(desk, monkeypatch):
    write_toy_model(Path("in/job/model"))
    write_toy_task(Path("in/glue/SST-2"))
    for unwanted in ("in/job/model/pytorch_model.bin", "in/job/run.flags", "in/glue/other.tsv"):
        Path(unwanted).write_text("")
    monkeypatch.setenv("GLUE_DIR", "in/glue")
    bundle = assert_survives(desk, ["--init_checkpoint=in/job", "--task_name=sst2", "--seed=4"])
    assert [path.name for path in sorted(bundle.glob("data/**/*.tsv"))] == ["dev.tsv", "train.tsv"]
    assert (bundle / "models/job/config.json").exists() and not list(bundle.glob("models/*/*.bin"))


def test_a_hub_name_and_tables_with_awkward_names(desk, monkeypatch):
    cached = Path("in/hub/models--toys--bert")
    write_format("huggingface", toy_model(), cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "in/hub")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for seed, name in enumerate(["a/é 1.csv", "a/ü 1.csv", "b/a/é 1.csv", "b/dev, #[1].csv"]):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        rows = "".join(f"{text},{label}\n" for text, label in toy_rows(20, seed))
        Path("in", name).write_text("text,label\n" + rows)
    flags = ["--train_data_path=in/b/a/*.csv,in/a/*.csv", "--eval_dataset_path=in/b/dev, #[1].csv"]
    assert_survives(desk, [*flags, "--initial_checkpoint=toys/bert", "--class_weights=0=2,1=1"])


def test_a_config_brings_the_vocabulary_beside_it(desk):
    write_format("huggingface", toy_model(), Path("in/model"))
    flags = ["--task_name=sst2", f"--data_dir={write_toy_task(Path('in/task'))}"]
    assert_survives(desk, [*flags, "--bert_config_file=in/model/config.json"])


def test_a_task_is_downloaded_through_tfds(desk, server, tmp_path):
    write_rte(tmp_path / "in" / "RTE")
    publish(server, tmp_path / "in" / "RTE")
    flags = ["--task_name=rte", f"--initial_checkpoint={write_toy_model(Path('in/model'))}"]
    bundle = assert_survives(desk, [*flags, "--tfds_data_dir=in/prepared"])
    assert list(bundle.glob("data/tfds/glue/rte/*/dataset_info.json"))


def test_a_tensorflow_checkpoint_goes_as_it_is_with_the_extra(desk, shared_data):
    original = shared_data / "tf1" / "tf1_mini_complete"
    bundle = desk.bundle(*toy_flags(Path("in")), f"--initial_checkpoint={original}", "--job-dir=a")
    prefix = Path(parse_train(packed(bundle)).model.initial_checkpoint)
    assert prefix == bundle / "models" / "tf1_mini_complete" / "bert_model.ckpt"
    for file in original.glob("[bv]*"):
        assert (prefix.parent / file.name).read_bytes() == file.read_bytes()
    assert list(bundle.glob("wheels/with_tensorflow-*"))


@pytest.mark.parametrize(
    "seeds",
    [
        ["--num_seeds=2", "--seed=5"],
        ["--num_seeds=3", "--sweep=seed=7,2"],
        ["--sweep=seed=7,2", "--num_seeds=2"],
    ],
)
def test_a_sweep_has_the_same_trials(desk, seeds):
    base = toy_flags(Path("in"))
    write_format("huggingface", toy_model(), Path("in/b/pretrained"))
    Path("a.flags").write_text("--sweep=task_name=rte,mrpc\n--sweep=learning_rate=1e-3,2e-3\n")
    flags = ["--flagfile=a.flags", *base, "--design=one_at_a_time", *seeds, "--job-dir=out"]
    flags += ["--sweep=init_checkpoint=in/pretrained,in/b/pretrained"]

    def trials(words):
        groups = expand(parse_request(words))
        return [content(job) for group in groups for each in group.settings for job in each.jobs]

    expected, bundle = trials(flags), desk.bundle(*flags)
    shutil.rmtree("in")
    assert len(expected) == 2 * 3 * 2
    np.testing.assert_equal(trials(packed(bundle)), expected)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--task_name=mnli", "dev_matched.tsv"),
        ("--test_dataset_path=none.csv", "no file none.csv"),
        ("--initial_checkpoint=./none", "does not exist"),
        ("--python_version=3.8", "--python_archive"),
        ("--job-dir=gs://bucket/job", "needs a network"),
        (r"--job-dir=C:\runs", "Windows"),
        ("--output=in", "exists already"),
        ("--platform=", "--platform is required"),
    ],
)
def test_a_mistake_leaves_nothing(desk, tmp_path, flag, message):
    flags, before = toy_flags(Path("in")), set(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=message):
        desk.bundle(*flags, flag)
    assert set(tmp_path.rglob("*")) == before


WITHOUT_POSIX = """
import os, signal, sys
for name in ("fcntl", "resource", "pwd", "grp", "termios", "jax"):
    sys.modules[name] = None
for name in ("fork", "getuid", "geteuid", "confstr", "sysconf", "sched_getaffinity", "killpg"):
    os.__dict__.pop(name, None)
del signal.SIGKILL, signal.SIGHUP
from pathlib import Path
from kjbert import bundle, cli
from kjbert.bundling import build
build.pinned_lists = lambda extras: [Path("pins/base.txt")]
cli.run(bundle.main)
"""


def test_it_needs_neither_posix_nor_jax(desk):
    flags = [*toy_flags(Path("in")), "--sweep=seed=1,2", f"--python_version={PYTHON}"]
    command = [sys.executable, "-c", WITHOUT_POSIX, "--platform=x86_64", "--output=b", *flags]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kjbert sweep --flagfile=b/bundle.flags --job-dir=" in done.stderr
