"""Turns the given flags into a job's settings, and refuses flags that contradict each other."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kjbert.config.reader import Given
from kjbert.config.settings import GLUE_TASKS, JobSettings, Stages, is_path
from kjbert.config.table import SECTION_OF, with_flag
from kjbert.errors import InputError

MODES = {
    "train_and_eval": Stages(train=True, evaluate=True),
    "eval": Stages(train=False, evaluate=True),
    "predict": Stages(train=False, evaluate=False, predict=True),
    "export_only": Stages(train=False, evaluate=False, export_only=True),
}
STAGE_FLAGS = {"do_train": "train", "do_eval": "evaluate", "do_predict": "predict"}

# Pairs of flags that set the same thing in different ways.
_ALTERNATIVES = (
    *(("mode", name) for name in STAGE_FLAGS),
    ("train_batch_size", "per_device_batch_size"),
    ("steps_per_loop", "log_steps"),
)


def drop_overridden(given: Mapping[str, Given]) -> dict[str, Given]:
    """Return `given` without the flags that an alternative from a later source overrides."""
    dropped = set()
    for pair in _ALTERNATIVES:
        both = [given[name] for name in pair if name in given and _is_set(given[name])]
        if len(both) == 2 and both[0].source != both[1].source:
            dropped.add(min(both, key=lambda item: item.order).flag.name)
    kept = {name: item for name, item in given.items() if name not in dropped}
    stage_flags = [given[name] for name in STAGE_FLAGS if name in kept]
    if "mode" in dropped and not any(item.value for item in stage_flags):
        # A later --nodo_eval only takes a stage away from the mode, so the others stay.
        mode = given["mode"]
        for name, stage in STAGE_FLAGS.items():
            if name not in kept and getattr(MODES[mode.value], stage):
                flag = replace(stage_flags[0].flag, name=name)
                kept[name] = replace(mode, flag=flag, spelling=name, text="true", value=True)
        if MODES[mode.value].export_only:
            kept["mode"] = mode
    return kept


def build_settings(given: Mapping[str, Given], ranks: int = 1) -> JobSettings:
    """Return the settings for the `given` flags of `train`, or refuse a contradiction."""
    values = {name: item.value for name, item in given.items() if item.value is not None}
    stages = _stages(given, values)
    if values.get("per_device_batch_size"):
        values["train_batch_size"] = _global_batch(given, values, ranks)
    if "log_steps" in values:
        values["steps_per_loop"] = values["log_steps"]
    unset = frozenset(SECTION_OF).difference(given, values)
    if "recipe" not in values:  # --recipe= asks for the default
        unset |= {"recipe"}
    if values.get("optimizer", "adamw") != "adamw":
        values.setdefault("weight_decay", 0.0)
    if "num_folds" in values:
        values.setdefault("validation_fraction", 0.0)
    if "predict_checkpoint_path" in values:
        if stages.train:
            raise InputError(
                f"{given['predict_checkpoint_path']} is for a job that does not train. "
                "Add --mode=predict, or start from it with --initial_checkpoint."
            )
        values["initial_checkpoint"] = values["predict_checkpoint_path"]
    # An empty --data_dir= is how a user asks for TensorFlow Datasets in spite of $GLUE_DIR.
    if "data_dir" not in given and os.environ.get("GLUE_DIR") and _reads_glue(stages, values):
        values["data_dir"] = os.path.expanduser(os.environ["GLUE_DIR"])

    settings = JobSettings(stages=stages, unset=unset)
    for name, value in values.items():
        if name in SECTION_OF:
            settings = with_flag(settings, name, value)
    _check_together(settings, given)
    return settings


def with_default_job_dir(settings: JobSettings) -> JobSettings:
    """Name the job's folder after its training file, if no flag names one: runs/tickets.

    With several files their number follows, so that a run with a further file gets a new folder.
    """
    source = settings.data.train_dataset_path
    if settings.output.job_dir or not (settings.stages.train and is_path(source)):
        return settings
    files = [source] if os.path.exists(source) else source.split(",")
    stem = re.sub(r"[^\w-]+", "", os.path.basename(files[0].rstrip("/")).partition(".")[0])
    name = (stem.strip("-") or "job") + (f"-{len(files)}" if files[1:] else "")
    return with_flag(settings, "job_dir", os.path.join("runs", name))


def check_complete(settings: JobSettings) -> None:
    """Refuse a job that lacks its folder, its model or its data."""
    stages, data, model = settings.stages, settings.data, settings.model
    if not settings.output.job_dir:
        raise InputError(
            "--job-dir is required: it names the folder where everything is written, as in "
            "--job-dir=out. --help starts with the flags for a first run."
        )
    has_model = model.initial_checkpoint or model.bert_config_file or settings.leaves_model_open
    if stages.train and not has_model:
        raise InputError(
            "There is no model to train. Give --initial_checkpoint, for example "
            "--initial_checkpoint=google-bert/bert-base-uncased."
        )
    # A job that only scores can take its task from the trained model.
    if stages.train and not (data.task_name or data.tfds_name or data.train_dataset_path):
        raise InputError(
            "There is no data to train on. Give a table of texts and labels, as in "
            "--train_dataset_path=tickets.csv, or a public set with --task_name or --tfds_name."
        )


def _is_set(item: Given) -> bool:
    return item.value is not None and (item.flag.kind != "integer" or item.value != 0)


def _stages(given: Mapping[str, Given], values: Mapping[str, Any]) -> Stages:
    requested = {stage: values[name] for name, stage in STAGE_FLAGS.items() if name in values}
    stages = MODES[values.get("mode", "train_and_eval")]
    if "mode" in values:
        for name, stage in STAGE_FLAGS.items():
            adds = stage == "predict" and requested.get(stage) and not stages.export_only
            if stage in requested and requested[stage] != getattr(stages, stage) and not adds:
                raise InputError(f"{given['mode']} and {given[name]} disagree. Remove one.")
    elif any(requested.values()):
        stages = Stages(train=False, evaluate=False)  # as in google-research/bert
    stages = replace(stages, **requested)
    if "test_dataset_path" in values and "predict" not in requested and not stages.export_only:
        stages = replace(stages, predict=True)
    if stages == Stages(train=False, evaluate=False):
        raise InputError("There is nothing to do. Set --do_train, --do_eval or --do_predict.")
    return stages


def _global_batch(given: Mapping[str, Given], values: Mapping[str, Any], ranks: int) -> int:
    per_device = given["per_device_batch_size"]
    if not values.get("num_devices"):
        raise InputError(
            f"{per_device} needs --num_devices, or the global batch would depend on the machine. "
            "Add it, or give --train_batch_size instead."
        )
    devices = values["num_devices"] * (
        1 if "num_folds" in values else ranks
    )  # A fold has one rank.
    total = per_device.value * devices
    if values.get("train_batch_size", total) != total:
        raise InputError(
            f"{given['train_batch_size']} and {per_device} disagree: {devices} devices "
            f"make a global batch of {total}. Remove one."
        )
    return total


def _reads_glue(stages: Stages, values: Mapping[str, Any]) -> bool:
    """Return whether the job may need a GLUE split that no path flag gives."""
    sources = ("task_name", "tfds_name", "train_dataset_path", "eval_dataset_path")
    from_model = not stages.train and not any(name in values for name in sources)
    if not (values.get("task_name") in GLUE_TASKS or from_model) or "tfds_data_dir" in values:
        return False
    needed = {"train": stages.train, "eval": stages.evaluate, "test": stages.predict}
    return any(used and f"{split}_dataset_path" not in values for split, used in needed.items())


def _check_together(settings: JobSettings, given: Mapping[str, Given]) -> None:
    data, training, stages = settings.data, settings.training, settings.stages
    for one, other in (
        ("task_name", "tfds_name"),
        ("tfds_name", "train_dataset_path"),
        ("tfds_name", "data_dir"),
        ("data_dir", "tfds_data_dir"),
    ):
        if getattr(data, one) and getattr(data, other):
            raise InputError(
                f"{given[one]} and {given[other]} name two sources of data. "
                f"Remove one, or clear it with an empty value, as in --{one}="
            )

    task = None
    if data.problem_type:
        from kjbert.tasks import TASKS  # it loads NumPy, which --help must not wait for

        task = TASKS[data.problem_type]
    public_set = data.task_name or data.tfds_name
    unvalidated = stages.train and not stages.evaluate
    is_regression = task and not task.per_token and not task.fewest_labels
    on_xla, padded = training.kernels == "xla", not training.pack
    # fmt: off
    for name, wrong, complaint in (
        ("data_dir", stages.train and not data.task_name, "needs --task_name, such as rte"),
        ("tfds_data_dir", stages.train and not public_set, "needs --task_name or --tfds_name"),
        ("label_column", data.label_column in data.text_columns,
         "is also in --text_columns. Remove it from there"),
        ("class_weights", is_regression or data.task_name == "stsb",
         f"does not apply to {data.problem_type or 'regression'}. Remove it"),
        ("label_separator", task and not task.several_labels,
         f"does not apply to --problem_type={data.problem_type}. Remove one"),
        ("end_lr", training.end_lr > training.learning_rate,
         f"is above the peak, --learning_rate={training.learning_rate}. Lower it"),
        ("precision", training.precision not in ("auto", "float32") and padded,
         "does not apply to --nopack, which is float32. Remove one"),
        ("precision", training.precision.startswith("int") and on_xla,
         "needs the native kernels, not --kernels=xla. Remove one"),
        ("gradients", training.gradients == "sampled" and (on_xla or padded),
         "needs the native kernels, not --kernels=xla or --nopack. Remove one"),
        ("kernels", training.kernels == "native" and padded,
         "does not apply to --nopack, which is the stock backbone. Remove one"),
        ("freeze_layers", training.freeze_layers > 1 and training.freeze_layers % 1,
         "must be a whole number of layers, or a share below 1"),
        ("num_folds", data.teacher, "cannot hide a fold from --teacher. Remove one"),
        ("unlabelled_dataset_path", not data.teacher, "needs --teacher, to label its rows"),
        ("best_metric", unvalidated, "needs validation. Add --do_eval"),
        ("early_stopping_patience", unvalidated, "needs validation. Add --do_eval"),
    ):
        if wrong and name in given and given[name].value:
            raise InputError(f"{given[name]} {complaint}.")
    # fmt: on
