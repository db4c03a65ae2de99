import importlib
import re

import pytest

from kjbert.config import suggestions
from kjbert.config.parse import parse_train
from kjbert.config.table import TRAIN_FLAGS
from kjbert.errors import InputError


def refusal(command, word):
    with pytest.raises(InputError) as caught:
        importlib.import_module(f"kjbert.{command}").main([word])
    return str(caught.value)


@pytest.mark.parametrize(
    ("command", "typed", "meant"),
    [
        ("train", "batch_size", "train_batch_size"),
        ("train", "batchSize", "train_batch_size"),
        ("train", "per-device-train-batch-size", "train_batch_size"),
        ("train", "model", "initial_checkpoint"),
        ("train", "modle", "initial_checkpoint"),
        ("train", "model_name_or_path", "initial_checkpoint"),
        ("train", "train_csv", "train_dataset_path"),
        ("train", "epoch", "num_train_epochs"),
        ("train", "text_column", "text_columns"),
        ("train", "manual_seed", "seed"),
        ("train", "patience", "early_stopping_patience"),
        ("train", "output", "job_dir"),
        ("tune", "lr", "learning_rate"),
        ("sweep", "validation_file", "eval_dataset_path"),
        ("bench", "max_length", "max_seq_length"),
        ("bundle", "model", "initial_checkpoint"),
        ("prepare", "output", "output_dir"),
        ("predict", "model_name_or_path", "model"),
        ("predict", "job-dir", "model"),
        ("predict", "test_file", "input"),
        ("predict", "output_dir", "output"),
        ("predict", "batch_size", None),
        ("predict", "label_names", None),
        ("train", "min_seq_length", None),
        ("train", "adam_epsilon", None),
        ("train", "lr_scheduler_type", None),
        ("train", "num_heads", None),
        ("train", "max_eval_samples", None),
        ("train", "gpu", None),
    ],
)
def test_the_right_flag_or_none(command, typed, meant):
    hint = f"Did you mean --{meant}?" if meant else "--help lists the flags."
    assert refusal(command, f"--{typed}=1") == f"--{typed} is an unknown flag. {hint}"


@pytest.mark.parametrize(
    ("command", "word", "hint"),
    [
        ("train", "--gradient_accumulation_steps=4", "whole batch as --train_batch_size"),
        ("train", "tickets.csv", "Write --train_dataset_path=tickets.csv."),
        ("predict", "new.csv", "Write --input=new.csv."),
    ],
)
def test_other_hints(command, word, hint):
    assert hint in refusal(command, word)


def test_a_swept_flag_gets_the_same_suggestion():
    from kjbert.studies.sweeps.request import parse_request

    with pytest.raises(InputError, match="Did you mean train_batch_size"):
        parse_request(["--job-dir=out", "--sweep=batch_size=8,16"])


def test_the_table_names_real_flags():
    named = set(" ".join(suggestions._USUAL_NAMES).split())
    assert named - set(TRAIN_FLAGS) == {"model", "input", "output", "output_dir"}


def test_help_starts_with_five_flags_that_make_a_job(capsys):
    with pytest.raises(SystemExit):
        parse_train(["--help"])
    settings = parse_train(re.findall(r"^  (--\S+)", capsys.readouterr().out, re.MULTILINE)[:5])
    assert (settings.data.train_dataset_path, settings.output.job_dir) == ("tickets.csv", "out")
    assert settings.data.text_columns and settings.data.label_column
