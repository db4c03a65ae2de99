"""`kjbert train`: fine-tune, validate and export a model."""

from kjbert import cli
from kjbert.config.parse import parse_train
from kjbert.distributed.launch import joined


def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    with joined() as group:
        settings = parse_train(argv, group.size)
        # Only now, so that --help and flag mistakes answer at once.
        from kjbert.jobs.run import run_job

        run_job(settings, command=True, group=group)


if __name__ == "__main__":
    cli.run(main)
