import logging

import pytest

from kjbert.config.parse import parse_command, parse_train, settings_from_values
from kjbert.config.settings import Stages
from kjbert.config.table import TRAIN_FLAGS
from kjbert.errors import InputError
from kjbert.flag import Flag

JOB = ["--job-dir=out", "--initial_checkpoint=bert", "--task_name=rte"]


def parse(words=""):
    return parse_train([*JOB, *words.split()])


def test_ai_platform_arguments_and_defaults():
    settings = parse_train(
        [
            *("--job-dir", "gs://b/out", "--", "--mode=train_and_eval"),
            *("--training_data_path=t*", "--eval_data_path=e", "--init_checkpoint=c"),
        ]
    )
    training = settings.training
    assert (settings.output.job_dir, settings.model.initial_checkpoint) == ("gs://b/out", "c")
    assert (settings.data.train_dataset_path, settings.data.eval_dataset_path) == ("t*", "e")
    assert (training.num_train_epochs, training.learning_rate) == (3, 5e-5)
    assert (training.train_batch_size, training.steps_per_loop) == (32, 200)
    assert not training.scale_loss and not training.use_keras_compile_fit


@pytest.mark.parametrize(
    ("words", "section", "field", "value"),
    [
        ("--task_name=SST-2", "data", "task_name", "sst2"),
        ("--task_name=XNLI", "data", "task_name", "xnli"),
        ("--nopack", "training", "pack", False),
        ("--scale_loss=True", "training", "scale_loss", True),
        ("--seed=1 --seed 2", "training", "seed", 2),
        ("--max_steps=5 --max_steps=", "training", "max_steps", None),
        ("--optimizer_type=lazy_adam", "training", "weight_decay", 0),
        ("--optimizer=adam --weight_decay=0.1", "training", "weight_decay", 0.1),
        ("--num_devices=3 --per_device_batch_size=5", "training", "train_batch_size", 15),
        ("--log_steps=7 --steps_per_loop=1", "training", "steps_per_loop", 7),
        ("--inter_op_parallelism_threads=4", "cores", "num_devices", 4),
        ("--mode=predict --predict_checkpoint_path=p", "model", "initial_checkpoint", "p"),
        ("--export_formats=onnx,huggingface", "output", "export_formats", ("onnx", "huggingface")),
        ("--export_formats=", "output", "export_formats", ()),
    ],
)
def test_values(words, section, field, value):
    assert getattr(getattr(parse(words), section), field) == value


@pytest.mark.parametrize(
    ("words", "stages"),
    [
        ("", Stages(True, True, False)),
        ("--mode=eval", Stages(False, True, False)),
        ("--mode=predict", Stages(False, False, True)),
        ("--mode=export_only --test_dataset_path=t", Stages(False, False, False, True)),
        ("--test_dataset_path=t", Stages(True, True, True)),
        ("--test_dataset_path=t --nodo_predict", Stages(True, True, False)),
        ("--do_train=true", Stages(True, False, False)),
        ("--do_eval --do_predict", Stages(False, True, True)),
        ("--nodo_eval", Stages(True, False, False)),
        ("--mode=eval --do_predict", Stages(False, True, True)),
    ],
)
def test_stages(words, stages):
    assert parse(words).stages == stages


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--learnig_rate=1", "Did you mean --learning_rate"),
        ("--lr=1", "Did you mean --learning_rate"),
        ("--epochs=1", "--num_train_epochs"),
        ("--scale_loss false", "Write --scale_loss=false"),
        ("rte.flags", "Write --flagfile=rte.flags"),
        ("seed=1", "Write --seed=1"),
        ("--nopack=true", "takes no value"),
        ("--noseed", "unknown flag"),
        ("--seed --overwrite", "--seed needs a value"),
        ("--learning_rate=", "--learning_rate= .* a number"),
        ("--learning_rate=nan", "above 0"),
        ("--train_batch_size=0", "at least 1"),
        ("--train_batch_size=1.5", "whole number"),
        ("--dropout_rate=1", "below 1"),
        ("--optimizer_type=lamb", "one of adamw"),
        ("--export_formats=onxx", "did you mean onnx"),
        ("--model_dir=other", "--job-dir=out and --model_dir=other disagree"),
        ("--mode=eval --do_train", "disagree"),
        ("--nodo_train --nodo_eval", "nothing to do"),
        ("--per_device_batch_size=4", "needs --num_devices"),
        ("--num_devices=2 --per_device_batch_size=4 --train_batch_size=9", "global batch of 8"),
        ("--tfds_name=imdb", "two sources"),
        ("--end_lr=1", "above the peak"),
        ("--do_train --best_metric=f1", "needs validation"),
        ("--task_name=stsb --class_weights=balanced", "regression"),
        ("--predict_checkpoint_path=p", "does not train"),
        ("--precision=int16 --kernels=xla", "needs the native kernels"),
        ("--kernels=native --nopack", "does not apply to --nopack"),
        ("--precision=int16 --nopack", "--nopack"),
        ("--use_tpu", "--use_tpu=true is not supported"),
        ("--distribution_strategy=tpu", "not supported"),
        ("--hub_module_url=u", "--initial_checkpoint"),
        ("--job-dir=", "--job-dir is required"),
        ("--initial_checkpoint=", "no model"),
        ("--task_name=", "no data"),
    ],
)
def test_mistakes(words, message):
    with pytest.raises(InputError, match=message):
        parse(words)


@pytest.mark.parametrize("name", [name for name, flag in TRAIN_FLAGS.items() if flag.choices])
def test_a_flag_with_a_fixed_set_of_values_refuses_any_other(name):
    with pytest.raises(InputError, match=f"--{name}=int61 is not allowed: it must be"):
        parse(f"--{name}=int61")
    with pytest.raises(InputError, match=f"--{name}=int61 is not allowed: it must be"):
        settings_from_values({name: "int61"})


def test_no_command_can_declare_values_that_are_not_checked():
    with pytest.raises(TypeError, match="--precision"):
        Flag("precision", "string", "", choices=("float32", "int16"))


def test_harmless_hardware_flags_give_one_warning(caplog):
    with caplog.at_level(logging.WARNING, "kjbert"):
        settings = parse("--use_tpu=False --num_gpus=1 --tpu= --distribution_strategy=mirrored")
    (record,) = caplog.records
    assert "--use_tpu" in record.getMessage() and "--num_gpus" in record.getMessage()
    assert settings == parse()


@pytest.mark.parametrize(
    ("words", "folder"),
    [
        ("", "/glue"),
        ("--data_dir=mine", "mine"),
        ("--data_dir=", None),
        ("--tfds_data_dir=t", None),
        ("--task_name=xnli", None),
        ("--task_name= --train_dataset_path=t.csv", None),
        ("--task_name= --mode=eval", "/glue"),
    ],
)
def test_glue_dir(monkeypatch, words, folder):
    monkeypatch.setenv("GLUE_DIR", "/glue")
    assert parse(words).data.data_dir == folder


def test_python_values(tmp_path):
    settings = settings_from_values(
        {
            "model_dir": tmp_path,
            "learning_rate": 1e-4,
            "pack": False,
            "text_columns": ["a, b", 2],
            "class_weights": {"yes": 2},
            "flagfile": "rte.flags",
        }
    )
    assert (settings.output.job_dir, settings.data.task_name) == (str(tmp_path), "rte")
    assert (settings.training.learning_rate, settings.training.pack) == (1e-4, False)
    assert (settings.data.text_columns, settings.data.class_weights) == (("a, b", "2"), "yes=2")
    with pytest.raises(InputError, match="whole number"):
        settings_from_values({"flagfile": "rte.flags", "seed": True})


def test_another_command():
    def command(words):
        flags = [
            Flag("output_dir", "path", "Where.", required=True),
            Flag("sweep", "string", "What.", repeatable=True),
            Flag("num_seeds", "integer", "How many.", default=1),
        ]
        taken = ["data", "job_dir"]
        return parse_command(words.split(), name="x", summary="", flags=flags, train_flags=taken)

    parsed = command("--output_dir=o --sweep=a=1,2 --sweep=b=3 --eval_data_path=e")
    assert parsed.values == {"output_dir": "o", "sweep": ("a=1,2", "b=3"), "num_seeds": 1}
    assert (parsed.settings.data.eval_dataset_path, parsed.settings.output.job_dir) == ("e", "")
    assert parsed.train_argv == ["--eval_dataset_path=e"]
    with pytest.raises(InputError, match="--output_dir is required"):
        command("")
    with pytest.raises(InputError, match="--seed is an unknown flag"):
        command("--output_dir=o --seed=1")
