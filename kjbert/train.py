"""`kjbert train`: fine-tune, validate and export a model."""

from kjbert import cli
from kjbert.config.parse import parse_train


def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    settings = parse_train(argv)
    from kjbert.jobs.run import run_job

    run_job(settings, command=True)


if __name__ == "__main__":
    cli.run(main)
