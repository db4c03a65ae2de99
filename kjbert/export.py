"""`kjbert export`: write a trained model in the formats of other runtimes."""

from dataclasses import replace

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.flag import Flag
from kjbert.config.parse import parse_command, settings_from_values
from kjbert.config.table import TRAIN_FLAGS
from kjbert.errors import InputError, renaming

_SUMMARY = "Write a trained model in the formats of other runtimes."
# fmt: off
_FLAGS = (
    replace(model_flags.MODEL, topic="options"),
    replace(TRAIN_FLAGS["export_formats"], help="The formats to write.", required=True,
            default_text=None, topic="options"),
    Flag("output_dir", "path", "Gets model/ and export/FORMAT/, as a job directory does.",
         default_text="the model's job directory"),
    Flag("overwrite", "boolean", "Replace another model that output_dir holds.", default=False),
)
# fmt: on


def main(argv: list[str]) -> None:
    values = parse_command(argv, name="export", summary=_SUMMARY, flags=_FLAGS).values
    # Only now, so that --help and flag mistakes answer at once.
    from kjbert.jobs.files.directory import job_of
    from kjbert.jobs.run import run_job

    model, folder = values.pop("model"), values.pop("output_dir")
    if folder:
        values |= {"initial_checkpoint": model, "job_dir": folder}
    elif job := job_of(model):
        if values["overwrite"]:
            raise InputError("--overwrite needs --output_dir. Leave it out.")
        values |= {"job_dir": job.path}
    else:
        raise InputError(
            f"--model={model} is not a job directory. Check the path, or give --output_dir, the "
            "folder to write to."
        )
    with renaming({"--initial_checkpoint": "--model", "--job-dir": "--output_dir"}):
        run_job(settings_from_values(values | {"mode": "export_only"}), command=True)


if __name__ == "__main__":
    cli.run(main)
