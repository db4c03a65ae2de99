"""`kjbert sweep`: train with several values of some flags, over several seeds, and compare."""

from kjbert import cli
from kjbert.distributed.launch import joined
from kjbert.studies.sweeps.request import parse_request


def main(argv: list[str]) -> None:
    """Run the sweep that the flags `argv` describe."""
    with joined() as group:
        request = parse_request(argv)
        from kjbert.studies.sweeps.study import run_sweep  # only now, so that --help is quick

        run_sweep(request, group)


if __name__ == "__main__":
    cli.run(main)
