import functools
import types

import pytest

from tests.commands import toy_rows, train_here
from tests.tasks.toys import conll, questions, saved, sentences, squad


@pytest.fixture(scope="session")
def jobs(toy, tmp_path_factory):
    """By task: `flags` of a job of 60 steps with dropout, and the `trained` job on one device."""
    root = tmp_path_factory.mktemp("tasks")

    def files(suffix, make):
        sizes = {"train": (100, 0), "eval": (30, 1)}
        return [
            f"--{key}_dataset_path={saved(root / f'{key}.{suffix}', make(*size))}"
            for key, size in sizes.items()
        ]

    def lines(*size):
        return "".join(f"{text} {text}\n" for text, _ in toy_rows(*size))

    def table(*size):
        return "text,label\n" + "".join(f"{text},c{label}\n" for text, label in toy_rows(*size))

    @functools.cache
    def flags(name):
        own = {
            "tagging": lambda: files("conll", lambda *size: conll(sentences(*size))),
            "question_answering": lambda: [
                *files("json", lambda *size: squad(questions(*size, bare=True))),
                "--doc_stride=8",
            ],
            "masked_lm": lambda: [*files("txt", lines), "--problem_type=masked_lm"],
            "teacher": lambda: files("csv", table),
            "distillation": lambda: [
                *files("tsv", lambda n, seed: table(n // 4, seed).replace(",", "\t")),
                f"--teacher={trained('teacher')}",
                f"--unlabelled_dataset_path={saved(root / 'more.txt', lines(90, 2))}",
            ],
        }[name]()
        sizes = ["--max_steps=60", "--train_batch_size=16", "--max_seq_length=24"]
        rest = ["--learning_rate=2e-2", "--precision=float32", "--save_checkpoints_steps=7"]
        return [toy[0], *own, *sizes, *rest, "--num_eval_per_epoch=0.25", "--num_devices=1"]

    @functools.cache
    def trained(name):
        return train_here(root / name, *flags(name))

    return types.SimpleNamespace(flags=flags, trained=trained)
