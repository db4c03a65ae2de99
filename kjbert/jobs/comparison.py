"""`evaluate --against`: compares a model with an older one, row by row, on the same data."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kjbert.data.checks.model import check_length
from kjbert.data.examples import Examples, JobData
from kjbert.data.passages import encode_rows
from kjbert.data.rows import TextRows
from kjbert.data.search.examples import ExampleMaker
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import FlagName, InputError
from kjbert.inference.files.writers import delimited
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners.gathering import gather
from kjbert.model.spec import Vocabulary
from kjbert.tasks import Task, statistics
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.named_labels import classes_of
from kjbert.tasks.search.task import SearchTask
from kjbert.tasks.task import gain
from kjbert.tasks.tokens import object_array
from kjbert.weights.head import head_columns
from kjbert.wording import listing

log = logging.getLogger(__name__)

_CHANGES = ("worse", "better", "neither")  # in the order in which the rows are listed
_NEVER = -1e4  # the logit of a class that a model does not have


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two models."""

    difference: dict[str, Any]  # the field `difference` of the scores
    columns: list[str]
    rows: list[list[Any]]  # those whose answer changed, with a value for each of `columns`

    def csv(self) -> bytes:
        """Return the content of changes.csv."""
        lines = [self.columns, *([str(cell) for cell in row] for row in self.rows)]
        return delimited(lines, ",").encode(errors="replace")


def check_comparable(
    data: JobData, vocabulary: Vocabulary | None, old: Task, old_vocabulary: Vocabulary | None
) -> None:
    """Refuse an `old` model that cannot be scored on the `data` that was read for the new one."""
    task, problem = data.task, None
    classes = set(classes_of(task))
    shares_classes = classes.intersection(classes_of(old)) or _columns_in_order(task, old)
    is_same_kind = old.problem_type == task.problem_type or task.shares_head_with(old)
    if not is_same_kind or (classes and not shares_classes):
        problem = f"predicts {old.description}, and the new one {task.description}"
    elif old.num_texts and task.num_texts and old.num_texts != task.num_texts:
        problem = f"reads {old.num_texts} text(s) in a row, and the new one {task.num_texts}"
    elif _shares_tokens(data) and _tokens(vocabulary) != _tokens(old_vocabulary):
        scored = "TFRecords hold" if task.needs_labels else "perplexity is measured on"
        problem = f"has another vocabulary than the new one, whose tokens {scored}"
    if problem:
        raise InputError(
            FlagName("against"), f": that model {problem}. Give a model of the same task."
        )


def compare(
    data: JobData, outcomes: np.ndarray, old: Predictor, name: str, task_flags: Mapping[str, Any]
) -> Comparison:
    """Run the `old` model, called `name`, on the rows for which the new one had these `outcomes`.

    It reads the texts with its own tokenizer and length, and its classes are matched by name.
    """
    task, labels = data.task, data.evals["eval"].truth
    old_task, old_labels, old_outcomes = _old_outcomes(data, old, task_flags)
    names = task.metric_names
    if task.searches:  # They may differ in the widths of their vectors.
        names = tuple(metric for metric in names if metric in old_task.metric_names)
    if task.labels and not _columns_in_order(task, old.task):  # Its loss would be infinite.
        names = tuple(metric for metric in task.headline if metric in old_task.metric_names)
        names = names or ("accuracy",)

    def scores(part: Any) -> tuple[dict[str, float], dict[str, float]]:
        before = old_task.score(old_outcomes[part], old_labels[part])
        return before, task.score(outcomes[part], labels[part])

    by_metric = statistics.paired_differences(scores, labels, names)
    metric = task.headline[0] if task.headline[0] in names else names[0]
    gains = [gain(metric, 0, end) for end in by_metric[metric]["interval"]]
    winner = "new" if min(gains) > 0 else "old" if max(gains) < 0 else None

    sides = (old_task, old_labels, old_outcomes), (task, labels, outcomes)
    columns, rows = _changed_rows(data.rows.get("eval", TextRows()), *sides)
    counts = Counter(row[columns.index("change")] for row in rows)
    difference = {
        "against": name,
        "metric": metric,
        **by_metric[metric],
        "winner": winner,
        "changed": len(rows),
        "better": counts["better"],
        "worse": counts["worse"],
        "metrics": by_metric,
    }
    return Comparison(difference, columns, rows)


_Side = tuple[Task, np.ndarray, np.ndarray]  # a model's task, the true labels and its outcomes


def _old_outcomes(data: JobData, old: Predictor, task_flags: Mapping[str, Any]) -> _Side:
    if isinstance(data.task, SearchTask):
        return _old_search_outcomes(data, data.task, old, task_flags)
    task, examples = old.task if data.task.needs_labels else data.task, data.evals["eval"]
    if task.per_token:
        task = task.with_flags(data.name, list(examples.truth), task_flags)
    columns, run = None, old.runner(None)
    if task.labels:
        task, columns = _with_classes_of(data.task, task)
    if _shares_tokens(data):
        check_length(data.task.max_seq_length, old.architecture)
    else:
        examples = _tokenized_again(data, task, old.tokenizer)

    def run_with_all_classes(*arguments: Any) -> Any:
        for indices, logits in run(*arguments):
            yield indices, np.pad(logits, ((0, 0), (0, 1)), constant_values=_NEVER)[:, columns]

    outcomes = gather(task, run_with_all_classes if columns else run, examples, as_outcomes=True)
    return task, examples.truth, outcomes


def _old_search_outcomes(
    data: JobData, new: SearchTask, old: Predictor, task_flags: Mapping[str, Any]
) -> _Side:
    """Let the old model search the same corpus, or reorder the same candidates."""
    task = replace(new, max_seq_length=old.task.max_seq_length, truncation=old.task.truncation)
    if isinstance(old.task, Embedding):
        task = replace(old.task.with_flags("", (), task_flags), scored_pairs=new.scored_pairs)
    labels = data.evals["eval"].truth
    examples = ExampleMaker(task, old.vocabulary).tokenized(data.name, list(labels))
    return task, labels, gather(task, old.runner(None), examples, as_outcomes=True)


def _tokenized_again(data: JobData, task: Task, tokenizer: Tokenizer) -> Examples:
    labels, texts = data.evals["eval"].truth, data.rows["eval"].texts
    if not task.per_token:
        return replace(tokenizer.encode(texts).examples, labels=labels)
    passages = object_array(replace(passage, inference_windows=()) for passage in labels)
    return encode_rows(task, tokenizer, texts, passages).examples


def _with_classes_of(new: Task, old: Task) -> tuple[Task, list[int]]:
    """Return the `old` task with the classes of `new` first, and its logits' column for each.

    The column is -1 for a class that the old model lacks.
    """
    own = {label: column for column, label in enumerate(old.labels)}
    if in_order := _columns_in_order(new, old):
        own = dict(zip(new.labels, in_order, strict=True))
    # The data says nothing about a multi-label model's further labels, so they are not scored.
    labels = new.labels if new.several_labels else tuple(dict.fromkeys([*new.labels, *own]))
    lacking = [name for name in classes_of(new) if name not in classes_of(old)]
    if lacking and not in_order:
        log.info("The old model lacks %s, and so gets those wrong.", listing(lacking))
    columns = [own.get(label, -1) for label in labels]
    return replace(old, labels=labels).with_thresholds_of(old, columns), columns


def _columns_in_order(new: Task, old: Task) -> list[int] | None:
    """Return the old head's column for each new class, if both have the same classes."""
    return head_columns(old.num_outputs, replace(old, name=None), new)


def _changed_rows(rows: TextRows, old: _Side, new: _Side) -> tuple[list[str], list[list[Any]]]:
    """Return a table of the rows whose answer changed: the worse first, by their rise in error."""
    (task, _, outcomes), sides = new, (old, new)
    before, after = (list(each.answer_texts(truth, found)) for each, truth, found in sides)
    was_right, is_right = (each.review(truth, found).right for each, truth, found in sides)
    rises = task.errors(outcomes) - task.errors(old[2])
    signs = -np.sign(rises) if is_right is None else is_right.astype(int) - was_right
    kinds = np.select([signs < 0, signs > 0], [0, 1], 2)  # indices into `_CHANGES`
    columns = ["row", "id", "file", "line"]
    columns += ("text", "second_text")[: len(rows.texts[0]) if rows.texts else 0]
    # A tagger's answers are the entities that it missed, and those that it predicted wrongly.
    answers = ["old_missed", "old_wrong", "new_missed", "new_wrong"]
    columns += ["change", *(answers if task.item_fields else ["label", "old", "new"])]
    lines = []
    for i in np.lexsort((-np.abs(rises), kinds)).tolist():
        if before[i] != after[i]:
            cells = [*before[i], *(after[i] if task.item_fields else after[i][1:])]
            texts = rows.texts[i] if rows.texts else ()
            lines.append([i + 1, *rows.origin(i), *texts, _CHANGES[kinds[i]], *cells])
    return columns, lines


def _shares_tokens(data: JobData) -> bool:
    """Return whether both models must read the very same tokens, and not the same texts."""
    return "eval" not in data.rows or not data.task.needs_labels


def _tokens(vocabulary: Vocabulary | None) -> Any:
    return vocabulary and vocabulary.tokens
