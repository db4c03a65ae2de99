"""Small data sets for the tests of the readers, and a short way to load them."""

import numpy as np

from kjbert.config.settings import DataSettings, Stages
from kjbert.data.load import load_job_data
from kjbert.model.spec import Vocabulary
from tests.toys import toy_architecture, toy_vocabulary

TRAIN = Stages(evaluate=False)
EVAL = Stages(train=False)
PREDICT = Stages(train=False, evaluate=False, predict=True)
EVERYTHING = Stages(predict=True)

RTE_HEADER = "index\tsentence1\tsentence2\tlabel"
RTE_ROWS = [
    '0\tthe "film is good\tit was great\tentailment',
    "1\tthe film is bad\tcafé was great\tnot_entailment",
    "2\tred is red\tblue\tnot_entailment",
]


def load(stages=None, *, trained=None, vocabulary=None, architecture=None, seed=0, **flags):
    vocabulary = vocabulary or toy_vocabulary()
    flags = {k: str(v) if hasattr(v, "__fspath__") else v for k, v in flags.items()}
    return load_job_data(
        DataSettings(**flags),
        stages or Stages(),
        architecture=architecture or toy_architecture(vocab_size=len(vocabulary.tokens)),
        vocabulary=vocabulary,
        trained_task=trained,
        seed=seed,
    )


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_rte(folder):
    write_lines(folder / "train.tsv", [RTE_HEADER, *RTE_ROWS])
    write_lines(folder / "dev.tsv", [RTE_HEADER, *RTE_ROWS[:2]])
    unlabelled = [line.rsplit("\t", 1)[0] for line in [RTE_HEADER, RTE_ROWS[2]]]
    write_lines(folder / "test.tsv", unlabelled)
    return folder


def uncased_vocabulary(shared_data):
    text = (shared_data / "garden" / "vocab.txt").read_text(encoding="utf-8")
    return Vocabulary(tuple(text.split("\n")[:-1]), lower_case=True)


def assert_same(found, expected):
    for name in ("token_ids", "segment_ids", "offsets", "labels", "weights"):
        if getattr(expected, name) is None:
            assert getattr(found, name) is None
        else:
            np.testing.assert_array_equal(
                getattr(found, name), getattr(expected, name), strict=True
            )
