import dataclasses
import json
import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import kjbert
from kjbert import predict
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.cores import allowed_cpus
from kjbert.tasks import QuestionAnswering, SingleLabel
from kjbert.weights.preset import write_preset
from tests.commands import environment, run_here
from tests.toys import random_weights, toy_architecture, toy_vocabulary

TASK = SingleLabel(("a", "b", "c"), num_texts=1, text_columns=("body",))


def test_the_command_pipes_a_table_through_a_saved_model(tmp_path):
    arch = toy_architecture()
    (tmp_path / "model").mkdir()
    model = TrainedModel(arch, random_weights(arch, 3), TASK, toy_vocabulary())
    write_preset(model, tmp_path / "model")
    texts = ["the film was good", "", "awful, red"]
    done = subprocess.run(
        [sys.executable, "-m", "kjbert.predict", f"--model={tmp_path}", "--input=-"],
        input="id;body\n" + "".join(f"r{i};{text}\n" for i, text in enumerate(texts)),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["id"] for line in lines] == ["r0", "r1", "r2"]
    predictor = Predictor.load(str(tmp_path))
    logits = predictor.logits(predictor.tokenizer.encode([(text,) for text in texts]).examples)
    found = [list(line["probabilities"].values()) for line in lines]
    np.testing.assert_allclose(found, TASK.probabilities(logits), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input=-"], "--model is required"),
        (["--model=absent"], "--input"),
        (["--model=absent", "--input=absent.csv"], "absent.csv does not exist"),
        (["--model=absent", "--input=-", "--output=out.txt"], "does not show a format"),
        (["--model=absent", "--tfds_name=a", "--encoding=cp1252"], "--encoding has no effect"),
        (["--model=absent", "--input=-", "--glue_submission", "--keep_columns=a"], "fixed form"),
    ],
)
def test_mistakes_in_flags_come_before_the_model_is_opened(flags, message):
    with pytest.raises(InputError, match=message):
        predict.main(flags)


def saved_model(folder, task):
    arch = toy_architecture()
    weights = random_weights(arch, task.num_outputs)
    write_preset(TrainedModel(arch, weights, task, toy_vocabulary()), folder)
    return folder


LONG_TEXTS = ["the film", "the " * 20 + "good", "the " * 20 + "awful"]


@pytest.fixture
def short_model(tmp_path):
    """A model that cuts the last two of LONG_TEXTS, which in.csv holds, before they differ."""
    (tmp_path / "in.csv").write_text("body,label\n" + "".join(f"{t},a\n" for t in LONG_TEXTS))
    return saved_model(tmp_path, dataclasses.replace(TASK, max_seq_length=16))


def test_a_cut_text_is_marked_and_a_greater_length_reads_it_whole(short_model):
    flags = [f"--model={short_model}", f"--input={short_model}/in.csv"]
    cut, whole = (
        [json.loads(line) for line in run_here("predict", *flags, *more).stdout.splitlines()]
        for more in ([], ["--max_seq_length=23"])
    )
    assert [line.get("truncated") for line in cut] == [None, True, True]
    assert cut[1] == cut[2] and whole[1] != whole[2]
    assert not any("truncated" in line for line in whole)
    assert kjbert.load(short_model).predict(LONG_TEXTS) == cut
    assert kjbert.load(short_model, max_seq_length=23).predict(LONG_TEXTS) == whole
    assert kjbert.load(short_model).predict(LONG_TEXTS, min_confidence=1)[1]["truncated"] is True
    scores = json.loads(run_here("evaluate", *flags, "--max_seq_length=23").stdout)
    loss = -np.log([line["probabilities"]["a"] for line in whole]).mean()
    assert scores["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "ending"),
    [("predict", "csv"), ("predict", "tsv"), ("predict", "parquet"), ("embed", "parquet")],
)
def test_tables_have_a_column_for_cut_texts(short_model, command, ending):
    output = short_model / f"out.{ending}"
    run_here(
        command, f"--model={short_model}", f"--input={short_model}/in.csv", f"--output={output}"
    )
    read = {"csv": pd.read_csv, "tsv": pd.read_table, "parquet": pd.read_parquet}[ending]
    assert read(output).truncated.tolist() == [False, True, True]


def test_a_cut_question_is_marked_and_a_long_context_is_not(tmp_path):
    task = QuestionAnswering.of_head((), max_seq_length=24, max_query_length=4)
    rows = [("is red", "the film " * 50), ("is the film red good", "the film")]
    lines = kjbert.load(saved_model(tmp_path, task)).predict(rows)
    assert [line.get("truncated") for line in lines] == [None, True]


def test_a_length_above_the_positions_is_refused(short_model):
    model, rows = f"--model={short_model}", f"--input={short_model}/in.csv"
    commands = [("predict", rows), ("evaluate", rows), ("embed", rows), ("serve", "--port=0")]
    for command in commands:
        said = run_here(*command, model, "--max_seq_length=129", status=2).stderr
        assert "--max_seq_length=129 is above the 128 positions" in said
    with pytest.raises(InputError, match=r"^max_seq_length=129 is above the 128 positions"):
        kjbert.load(short_model, max_seq_length=129)
    with pytest.raises(InputError, match="max_seq_length"):
        kjbert.load(short_model, max_seq_length=2)

    stored = json.loads((short_model / "kjbert.json").read_text())
    stored["task"]["max_seq_length"] = 129
    (short_model / "kjbert.json").write_text(json.dumps(stored))
    for command in commands:
        assert "129 in its kjbert.json" in run_here(*command, model, status=2).stderr


@pytest.mark.parametrize("command", ["predict", "evaluate", "embed"])
def test_the_placement_is_logged_on_request(short_model, command):
    flags = [f"--model={short_model}", f"--input={short_model}/in.csv"]
    assert "Placement: " not in run_here(command, *flags).stderr
    said = run_here(command, *flags, "--log_device_placement").stderr
    assert f"on the CPUs {', '.join(map(str, sorted(allowed_cpus())))}, " in said


def test_a_rerun_clears_what_a_killed_command_left_but_not_a_running_ones(short_model):
    folder = short_model / "vectors"
    flags = [f"--model={short_model}", f"--output={folder}/out.jsonl", "--overwrite"]
    rerun = ["embed", *flags, f"--input={short_model}/in.csv"]
    command = [sys.executable, "-m", "kjbert.embed", *flags, "--input=-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment()) as running:
        try:
            running.stdin.write(b"body\n" + (b"the film " * 30 + b"\n") * 10_000)
            running.stdin.flush()  # and now it waits for more
            while not any(f.is_file() and f.stat().st_size > 99 for f in folder.rglob("*")):
                assert running.poll() is None
                time.sleep(0.02)
            run_here(*rerun)
            assert len(os.listdir(folder)) == 2
        finally:
            running.kill()
    run_here(*rerun)
    assert os.listdir(folder) == ["out.jsonl"]
