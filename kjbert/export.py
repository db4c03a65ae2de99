"""`kjbert export`: write a trained model in the formats of other runtimes."""

from dataclasses import replace

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.parse import parse_command, settings_from_values
from kjbert.errors import InputError, renaming
from kjbert.flag import Flag

_SUMMARY = "Write a trained model in the formats of other runtimes."
# fmt: off
_FLAGS = (
    replace(model_flags.MODEL, topic="options"),
    model_flags.from_train("export_formats", "options", help="The formats to write.", required=True,
                           default_text=None),
    Flag("output_dir", "path", "The folder for model/ and export/FORMAT/.",
         default_text="the model's job directory"),
    model_flags.from_train("overwrite", "options", help="Replace another model in output_dir."),
)
# fmt: on


def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    values = parse_command(argv, "export", _SUMMARY, _FLAGS).values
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
    with renaming(model_flags.RENAMED | {"job-dir": "--output_dir"}):
        run_job(settings_from_values(values | {"mode": "export_only"}), command=True)


if __name__ == "__main__":
    cli.run(main)
