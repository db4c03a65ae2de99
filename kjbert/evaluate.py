"""`kjbert evaluate`: score a trained model on labelled data, and leave its job as it is."""

import json
import sys
from dataclasses import replace

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.parse import parse_command
from kjbert.config.resolve import MODES
from kjbert.config.table import with_flag
from kjbert.errors import InputError, renaming
from kjbert.flag import Flag
from kjbert.task_flags import TASK_FLAGS

_SUMMARY = "Score a trained model on labelled data, and print the scores as one JSON object."
# fmt: off
_FLAGS = (
    model_flags.MODEL,
    model_flags.PRECISION,
    Flag("input", "paths", "Labelled data in any format of train; - is standard input.",
         topic="files"),
    Flag("against", "source", "An older model of the same task, to compare with row by row.",
         topic="model"),
    Flag("output_dir", "path", "The folder for metrics.json, report.html, mistakes.csv and, with "
         "--against, changes.csv.", topic="files"),
    model_flags.from_train("overwrite", "files", help="Replace the scores that output_dir holds."),
)
_TRAIN_FLAGS = (
    "bert_config_file", "vocab_file", "do_lower_case", "task_name", "data_dir", "tfds_name",
    "tfds_data_dir", "input_meta_data_path", "max_seq_length", "truncation", "problem_type",
    *model_flags.TABLE_READING, *model_flags.CORES,
    *(name for name in TASK_FLAGS if name != "hard_negatives"),
)
# fmt: on
_RENAMED = model_flags.RENAMED | {"job-dir": "--output_dir", "eval_dataset_path": "--input"}


def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    parsed = parse_command(argv, "evaluate", _SUMMARY, _FLAGS, _TRAIN_FLAGS)
    values, given = parsed.values, parsed.settings
    if not (values["input"] or given.data.task_name or given.data.tfds_name):
        raise InputError("There is no data to score. Give --input, --task_name or --tfds_name.")
    if values["overwrite"] and not values["output_dir"]:
        raise InputError("--overwrite needs --output_dir. Leave it out.")
    settings = with_flag(replace(given, stages=MODES["eval"]), "overwrite", values["overwrite"])
    settings = with_flag(settings, "eval_dataset_path", values["input"])
    settings = with_flag(settings, "initial_checkpoint", values["model"])
    settings = with_flag(settings, "job_dir", values["output_dir"] or "")
    from kjbert.jobs.evaluation import evaluation
    from kjbert.runtime.signals import Stop

    with Stop("raise", command=True), renaming(_RENAMED):
        scores = evaluation(settings, values["precision"], values["against"])
    sys.stdout.write(json.dumps(scores) + "\n")


if __name__ == "__main__":
    cli.run(main)
