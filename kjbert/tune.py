"""`kjbert tune`: find the fastest cores, devices and threads for a job."""

from kjbert import cli
from kjbert.studies.tuning.request import parse_request


def main(argv: list[str]) -> None:
    """Time the job that the flags `argv` describe, and write the results."""
    request = parse_request(argv)
    from kjbert.studies.tuning.study import run_tuning  # only now, so that --help is quick

    run_tuning(request)


if __name__ == "__main__":
    cli.run(main)
