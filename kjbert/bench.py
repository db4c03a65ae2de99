"""`kjbert bench`: time kjbert beside other trainers, or beside variants of itself."""

import sys

from kjbert import cli
from kjbert.benchmark.harness import Harness, run_benchmark
from kjbert.benchmark.report import render
from kjbert.config.parse import parse_command
from kjbert.flag import flags_of

_SUMMARY = (
    "Time kjbert beside stock KerasNLP and the Hugging Face Trainer, all taking short turns. "
    "The flags of train describe the job, as in --flagfile=rte.flags --max_steps=30."
)


def main(argv: list[str]) -> None:
    """Run the suite that the flags `argv` ask for, and print its figures."""
    flags = flags_of(Harness)
    parsed = parse_command(argv, name="bench", summary=_SUMMARY, flags=flags, train_flags=True)
    result = run_benchmark(parsed.train_argv, **parsed.values)
    sys.stdout.write(render(result) + "\n")


if __name__ == "__main__":
    cli.run(main)
