"""`kjbert bench`: time kjbert beside other trainers, or beside variants of itself."""

import sys
from dataclasses import replace

from kjbert import cli
from kjbert.benchmark.suites import SUITES
from kjbert.config.parse import parse_command
from kjbert.flag import Flag

SUMMARY = (
    "Time kjbert beside stock KerasNLP and the Hugging Face Trainer, all taking short turns. "
    "The flags of train describe the job, as in --flagfile=rte.flags --max_steps=30."
)
FLAGS = (
    Flag(
        "suite",
        "choice",
        f"What to time: {'; '.join(suite.description for suite in SUITES.values())}.",
        default="train",
        choices=tuple(SUITES),
    ),
    Flag(
        "programs",
        "list",
        "The contestants.",
        choices=("kjbert", *dict.fromkeys(p for suite in SUITES.values() for p in suite.peers)),
        default_text="all that the suite has; only kjbert beside a variant",
    ),
    Flag(
        "variant",
        "string",
        "Also run kjbert with these further flags, as in --variant='--num_devices=1'.",
        repeatable=True,
    ),
    Flag(
        "cache",
        "choice",
        "With cold, kjbert starts with an empty cache folder. With warm, each of its jobs first "
        "runs once untimed, which leaves downloads and converted checkpoints there.",
        default="cold",
        choices=("cold", "warm"),
    ),
    Flag(
        "rows",
        "integer",
        "Rows in the smaller file of the suites read and predict, or in all for serve and "
        "onnxruntime.",
        minimum=10,
        default_text="100,000 to read or serve; the task's test set to predict; its validation "
        "set for onnxruntime",
    ),
    Flag("trials", "integer", "Learning rates in the suite sweep.", minimum=1, default_text="8"),
    Flag(
        "turn_seconds", "float", "The length of a usual turn.", default=1.0, minimum=0.01, maximum=5
    ),
    Flag(
        "peers_python",
        "path",
        "The Python of an environment that has the peers.",
        default_text="one is installed in the cache folder",
    ),
    Flag(
        "output",
        "path",
        "The JSON file for the figures.",
        default_text="runs/benchmarks/SUITE-TIME.json",
    ),
)


def main(argv: list[str]) -> None:
    """Run the suite that the flags `argv` ask for, and print its figures."""
    flags = [replace(flag, topic="benchmark") for flag in FLAGS]
    parsed = parse_command(argv, name="bench", summary=SUMMARY, flags=flags, train_flags=True)

    from kjbert.benchmark.harness import run_benchmark
    from kjbert.benchmark.report import render

    result = run_benchmark(parsed.train_argv, **parsed.values)
    sys.stdout.write(render(result) + "\n")


if __name__ == "__main__":
    cli.run(main)
