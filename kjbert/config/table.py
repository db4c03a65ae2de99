"""Collects all flags of `train` in one table, and gets and sets their values by name."""

from dataclasses import replace
from typing import Any

from kjbert.config.settings import JobSettings
from kjbert.flag import Flag, flags_of
from kjbert.task_flags import TASK_FLAGS

# fmt: off
# The headings of --help, docs/flags.md and run.flags, in order.
TOPICS = ("job", "model", "data", "tables", "tasks", "training", "cores", "validation", "saving")

# Flags without a field of their own: resolve.py turns them into the values of other fields.
_SHORTHANDS = (
    Flag("mode", "choice", "What the job does.", default="train_and_eval", topic="job",
         choices=("train_and_eval", "eval", "predict", "export_only")),
    Flag("do_train", "boolean", "Train. With do_eval and do_predict, it replaces mode.",
         topic="job"),
    Flag("do_eval", "boolean", "Score the validation set.", topic="job"),
    Flag("do_predict", "boolean", "Write test_results.tsv.", topic="job"),
    Flag("predict_checkpoint_path", "source", "The model to score in a job that does not train, in "
         "place of initial_checkpoint.", topic="model"),
    Flag("log_steps", "integer", "Steps between log lines, in place of steps_per_loop.", minimum=1,
         topic="training"),
    Flag("per_device_batch_size", "integer", "Set train_batch_size to this times num_devices, "
         "which must be given; 0 leaves train_batch_size alone.", minimum=0, topic="cores"),
)
# fmt: on

# A task's flag is None unless it is given, so that a trained model's stored value can apply.
_task_flags = [
    replace(flag, default=None, default_text=flag.default_text or flag.write(flag.default))
    for flag in TASK_FLAGS.values()
]
_sections = {name: flags_of(each) for name, each in vars(JobSettings()).items() if name != "unset"}
_sections["data"] = _task_flags + _sections["data"]
_declared = [flag for flags in _sections.values() for flag in flags] + list(_SHORTHANDS)

TRAIN_FLAGS = {flag.name: flag for topic in TOPICS for flag in _declared if flag.topic == topic}
# For each flag but the shorthands, the section of `JobSettings` that holds its value.
SECTION_OF = {flag.name: section for section, flags in _sections.items() for flag in flags}


def get_flag(settings: JobSettings, name: str) -> Any:
    """Return the value that `settings` hold for the flag `name`."""
    if name in TASK_FLAGS:
        return settings.data.task_flags.get(name)
    return getattr(getattr(settings, SECTION_OF[name]), name)


def with_flag(settings: JobSettings, name: str, value: Any) -> JobSettings:
    """Return a copy of `settings` in which the flag `name` has `value`."""
    section, changes = SECTION_OF[name], {name: value}
    if name in TASK_FLAGS:  # These share one field, which holds only those that are set.
        values = {each: get_flag(settings, each) for each in TASK_FLAGS} | changes
        changes = {"task_flags": {each: v for each, v in values.items() if v is not None}}
    return replace(settings, **{section: replace(getattr(settings, section), **changes)})
