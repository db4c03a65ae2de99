"""The GLUE tasks, and google-research/bert's XNLI: their files, columns, labels and metrics."""

import difflib
import re
from dataclasses import dataclass, field

from kjbert import tasks
from kjbert.errors import InputError


@dataclass(frozen=True)
class TsvLayout:
    """The columns of a GLUE file: their names in the header, and their positions from 0."""

    texts: dict[str, int]
    label: tuple[str, int] | None = None
    language: str | None = None  # keep only the rows with this value in the first column
    has_header: bool = True


@dataclass(frozen=True)
class GlueSplit:
    """Where one split of a task is found, as a TSV file and in TensorFlow Datasets."""

    file: str
    tfds_name: str
    layout: TsvLayout


@dataclass(frozen=True)
class GlueTask:
    """The definition of one GLUE task."""

    name: str
    folder: str
    labels: tuple[str, ...]  # as the files spell them, in Google's order; empty for regression
    metrics: tuple[str, ...]
    splits: dict[str, GlueSplit]  # "train", "test", and the keys of JobData.evals
    synonyms: dict[str, str] = field(default_factory=dict)  # other names, such as TFDS's
    tfds_texts: tuple[str, ...] = ()  # the features in TFDS; empty where TFDS cannot supply it

    @property
    def num_texts(self) -> int:
        return len(self.splits["train"].layout.texts)

    def label_named(self, name: str) -> str | None:
        """Return the task's own spelling of a label, or None if it has no such label."""
        name = re.sub(r"[\s-]+", "_", name.strip().lower())
        return name if name in self.labels else self.synonyms.get(name)

    def task(self, max_seq_length: int, truncation: str) -> tasks.PooledTask:
        """Return the classification or regression `Task` that a job trains for this."""
        return tasks.numbered(
            len(self.labels) or 1,
            labels=self.labels,
            name=self.name,
            metrics=self.metrics,
            max_seq_length=max_seq_length,
            truncation=truncation,
            num_texts=self.num_texts,
        )


def _usual_task(
    folder: str,
    labels: tuple[str, ...],
    metrics: tuple[str, ...],
    layout: TsvLayout,
    test_texts: dict[str, int] | None = None,
    meanings: tuple[str, ...] = (),
    tfds_texts: tuple[str, ...] = (),
) -> GlueTask:
    splits = {
        "train": GlueSplit("train.tsv", "train", layout),
        "eval": GlueSplit("dev.tsv", "validation", layout),
        "test": GlueSplit("test.tsv", "test", TsvLayout(test_texts or layout.texts)),
    }
    synonyms = dict(zip(meanings, labels, strict=False))
    name = folder.lower().replace("-", "")
    return GlueTask(name, folder, labels, metrics, splits, synonyms, tfds_texts or (*layout.texts,))


_BINARY = ("0", "1")
_ENTAILS = ("entailment", "not_entailment")
_NLI = ("contradiction", "entailment", "neutral")
_PAIR = TsvLayout({"sentence1": 1, "sentence2": 2}, ("label", 3))
_MNLI = TsvLayout({"sentence1": 8, "sentence2": 9}, ("gold_label", -1))
_XNLI = TsvLayout({"sentence1": 6, "sentence2": 7}, ("gold_label", 1), language="zh")
_XNLI_TRAIN = TsvLayout({"premise": 0, "hypo": 1}, ("label", 2))

_TASKS = (
    _usual_task(
        "CoLA",
        _BINARY,
        ("mcc",),
        TsvLayout({"sentence": 3}, ("label", 1), has_header=False),
        test_texts={"sentence": 1},
        meanings=("unacceptable", "acceptable"),
    ),
    _usual_task(
        "SST-2",
        _BINARY,
        ("accuracy",),
        TsvLayout({"sentence": 0}, ("label", 1)),
        test_texts={"sentence": 1},
        meanings=("negative", "positive"),
    ),
    _usual_task(
        "MRPC",
        _BINARY,
        ("accuracy", "f1"),
        TsvLayout({"#1 String": 3, "#2 String": 4}, ("Quality", 0)),
        meanings=("not_equivalent", "equivalent"),
        tfds_texts=("sentence1", "sentence2"),
    ),
    _usual_task(
        "QQP",
        _BINARY,
        ("accuracy", "f1"),
        TsvLayout({"question1": 3, "question2": 4}, ("is_duplicate", 5)),
        test_texts={"question1": 1, "question2": 2},
        meanings=("not_duplicate", "duplicate"),
    ),
    _usual_task(
        "STS-B",
        (),
        ("pearson", "spearman"),
        TsvLayout({"sentence1": 7, "sentence2": 8}, ("score", 9)),
    ),
    _usual_task(
        "QNLI", _ENTAILS, ("accuracy",), TsvLayout({"question": 1, "sentence": 2}, ("label", 3))
    ),
    _usual_task("RTE", _ENTAILS, ("accuracy",), _PAIR),
    _usual_task("WNLI", _BINARY, ("accuracy",), _PAIR, meanings=("not_entailment", "entailment")),
    GlueTask(
        "mnli",
        "MNLI",
        _NLI,
        ("accuracy",),
        {
            "train": GlueSplit("train.tsv", "train", _MNLI),
            "eval": GlueSplit("dev_matched.tsv", "validation_matched", _MNLI),
            "eval_mismatched": GlueSplit("dev_mismatched.tsv", "validation_mismatched", _MNLI),
            "test": GlueSplit("test_matched.tsv", "test_matched", TsvLayout(_MNLI.texts)),
        },
        tfds_texts=("premise", "hypothesis"),
    ),
    GlueTask(
        "xnli",
        "XNLI",
        _NLI,
        ("accuracy",),
        {
            "train": GlueSplit("multinli/multinli.train.zh.tsv", "", _XNLI_TRAIN),
            "eval": GlueSplit("xnli.dev.tsv", "", _XNLI),
            "test": GlueSplit("xnli.test.tsv", "", TsvLayout(_XNLI.texts, language="zh")),
        },
        synonyms={"contradictory": "contradiction"},
    ),
)
TASKS = {task.name: task for task in _TASKS}


def plain_name(name: str) -> str:
    """Reduce the name of a task, folder or column to its letters and digits."""
    return re.sub(r"[\W_]", "", name.lower())


def lookup_task(name: str | None) -> GlueTask | None:
    """Return the task of that name in any spelling (sst2, SST-2, glue/sst2), if there is one."""
    return TASKS.get(plain_name(name or "").removeprefix("glue"))


def find_task(name: str) -> GlueTask:
    """Return the task that `--task_name` means."""
    task = lookup_task(name)
    if task is None:
        close = difflib.get_close_matches(plain_name(name), TASKS, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise InputError(
            f"--task_name={name} is unknown.{hint} The tasks are {', '.join(TASKS)}. "
            "For data of your own, give --train_dataset_path and no --task_name."
        )
    return task
