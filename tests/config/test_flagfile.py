from pathlib import Path

import pytest

from kjbert.config.parse import parse_command, parse_train
from kjbert.config.settings import GLUE_TASKS, Stages
from kjbert.errors import InputError


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_file(text, *words, encoding="utf-8"):
    Path("my.flags").write_bytes(f"--flagfile=rte.flags\r\n{text}\r\n".encode(encoding))
    return parse_train(["--flagfile=my.flags", *words])


@pytest.mark.parametrize("task", GLUE_TASKS)
def test_shipped_tasks(task):
    settings = parse_train([f"--flagfile={task}.flags"])
    assert (settings.data.task_name, settings.output.job_dir) == (task, f"runs/{task}")
    assert (settings.training.learning_rate, settings.data.max_seq_length) == (2e-5, 128)
    assert settings.model.initial_checkpoint == "google-bert/bert-base-uncased"


def test_quickstart_finds_its_sample_from_any_folder():
    folder = Path(parse_train(["--flagfile=quickstart.flags"]).data.data_dir)
    train, dev = ((folder / f"{name}.tsv").read_text().splitlines() for name in ("train", "dev"))
    assert set(train) & set(dev) == {"sentence\tlabel"}
    assert len(set(train + dev)) > 300
    assert sum(row.endswith("\t1") for row in dev) == sum(row.endswith("\t0") for row in dev)


def test_lookup_order():
    Path("sub").mkdir()
    Path("sub/a.flags").write_text("--flagfile=cola.flags\n--flagfile=rte.flags\n")
    Path("sub/rte.flags").write_text("--seed=1")
    assert parse_train(["--flagfile", "sub/a.flags"]).training.seed == 1
    Path("rte.flags").write_text("--seed=2")
    assert parse_train(["--flagfile", "sub/a.flags"]).training.seed == 2
    with pytest.raises(InputError, match=r"Did you mean mrpc\.flags"):
        parse_train(["--flagfile=mrpc"])


def test_later_flags_win_under_any_name():
    settings = from_file("--num_devices=2\n--per_device_batch_size=4", "--output_dir=o")
    assert (settings.output.job_dir, settings.training.train_batch_size) == ("o", 8)
    settings = from_file("--per_device_batch_size=4", "--train_batch_size=5")
    assert settings.training.train_batch_size == 5
    assert from_file("--do_train", "--mode=eval").stages == Stages(False, True)
    assert from_file("--mode=eval", "--do_train").stages == Stages(True, False)
    assert from_file("--mode=eval", "--nodo_predict").stages == Stages(False, True)


def test_expanded_flags_give_the_same_job():
    words = ["--num_devices=2", "--per_device_batch_size=4", "--nodo_eval", "--model_dir=o"]
    settings = from_file("--mode=train_and_eval", *words)
    argv = ["--flagfile=my.flags", *words]
    parsed = parse_command(argv, name="x", summary="", flags=(), train_flags=True)
    assert parse_train(parsed.train_argv) == parsed.settings == settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings(encoding):
    settings = from_file("# note\r\n\r\n  --label_column=été 1  ", encoding=encoding)
    assert settings.data.label_column == "été 1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('--job-dir="my runs"', "quotes"),
        ("--job-dir=runs # mine", "comment"),
        ("--nopack # slower", "comment"),
        ("--job-dir=runs \\", "backslash"),
        ("--job-dir=runs --seed=1", "one flag a line"),
        ("--data_dir=$GLUE_DIR/RTE", "not expanded"),
        ("--seed 1", "write this as --seed=1"),
        ("--seed", "needs a value"),
        ("--sed=1", "Did you mean --seed"),
        ("--seed=-1", "at least 0"),
        ("--job-dir:=runs", "JSON string"),
        ("--job_dir=a\n--model_dir=b", "line 3: --model_dir=b disagree"),
        ("--flagfile=my.flags", "cycle"),
        ("--flagfile=absent.flags", "no such file"),
        ("# kjbert flags, format 99", "Upgrade kjbert"),
        ("--label_column=été", "Save the flag file as UTF-8"),
    ],
)
def test_mistakes_name_the_file_and_line(line, message):
    with pytest.raises(InputError, match=rf"^my\.flags, line 2: .*{message}"):
        from_file(line, encoding="cp1252")
