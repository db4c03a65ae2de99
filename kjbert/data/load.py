"""Loads a job's data: reads, holds out, tokenizes, weighs and checks it, whatever the reader."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from kjbert.config.settings import DataSettings, DataSource, Stages
from kjbert.data import to_label
from kjbert.data.checks.model import check_tokenized, follow_trained_task
from kjbert.data.checks.texts import leak_findings, token_findings
from kjbert.data.class_weights import apply_class_weights
from kjbert.data.examples import JobData
from kjbert.data.glue.tasks import lookup_task
from kjbert.data.holdout import (
    are_few,
    folds_for,
    hold_out,
    hold_out_by_history,
    hold_out_for_calibration,
    hold_out_for_selection,
    hold_out_for_thresholds,
    only_calibrates,
)
from kjbert.data.passages import encode_rows
from kjbert.data.readers import open_reader
from kjbert.data.readers.reader import Reader, ReadRequest, Source, Split
from kjbert.data.replay.old_classes import (
    renumbered,
    task_with_old_classes,
    with_partial_tags,
    with_replay,
)
from kjbert.data.replay.sample import Replay
from kjbert.data.rows import RowHistory, TextRows
from kjbert.data.search.load import search_data
from kjbert.data.search.reader import SearchSplit
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.data.unlabelled import read_unlabelled
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.model.spec import Architecture, Vocabulary
from kjbert.tasks import SingleLabel, Task
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.sentence_encoder import SentenceEncoder
from kjbert.wording import count

log = logging.getLogger(__name__)

# --recipe=auto takes the shortest length that holds this share of a sample of the rows.
_LENGTHS, _WHOLE_SHARE, _SAMPLED_ROWS = (128, 256, 512, 1024, 2048, 4096, 8192), 0.99, 1000


def load_job_data(
    settings: DataSettings,
    stages: Stages,
    *,
    architecture: Architecture,
    vocabulary: Vocabulary | None,
    trained_task: Task | None,
    seed: int,
    replay: Replay | None = None,
    history: RowHistory | None = None,
    selects: bool = False,
    encoder: Callable[[], Embedding] | None = None,
    folds: Literal["given", "if_few"] | None = None,
) -> JobData:
    """Read, tokenize and check the splits that `stages` need.

    `trained_task` is the task recorded with the starting model. A job that does not train takes
    its labels, length and truncation from it. `replay` has the stored rows of that model's job,
    and `history` tells which rows the model, or a teacher, has seen. If the job `selects` its best
    model, --recipe=auto sets some training rows aside for that. With `folds` it sets none aside to
    calibrate on, and with "if_few" it decides on `JobData.num_folds` itself. `encoder` says how the
    model embeds, and is called only if that is the task.
    """
    inherited = None if stages.train else trained_task
    paths, task_name = _needed_paths(settings, stages), settings.task_name
    if inherited and lookup_task(inherited.name) and not (paths or settings.tfds_name):
        task_name = task_name or inherited.name
    model = architecture, vocabulary, inherited
    reader = open_reader(ReadRequest(settings, paths, task_name, *model, stages.train, encoder))

    splits, keeps_classes = _read_splits(
        reader, settings, stages, trained_task if stages.train else None, replay
    )
    task, history = reader.task(), history or RowHistory()
    task.check_problem(settings.problem_type, "the data, which is")
    _refuse_unused_flags(settings, task)
    if stages.predict:
        task.check_predicts()
    if task.searches:
        data = search_data(reader, splits, settings, stages, seed)
        check_tokenized(data, architecture, vocabulary)
        return data
    _log_labels(task, splits)
    recipe = settings.recipe or ("auto" if reader.reads_user_rows else "classic")
    auto = recipe == "auto" and reader.reads_user_rows
    train = splits.get("train", Split("", None))
    has_few_rows = auto and not keeps_classes and are_few(len(train.rows.texts), task)
    # A model that has seen some of the rows would flatter every fold.
    num_folds = folds_for(train.rows) if has_few_rows and folds == "if_few" and not history else 0
    has_folds = folds == "given" or bool(num_folds)
    pool = TextRows()
    if stages.train and train.unlabelled.texts:
        known = (split.rows for key, split in splits.items() if key != "test")
        pool = to_label.candidates(train.unlabelled, known)
    # Whatever the stages, so that a job that only evaluates never scores rows that were trained on.
    by_history: dict[str, Split] = {}
    if (share := 0 if num_folds else reader.held_out_share) and "train" in splits:
        if history:
            by_history = hold_out_by_history(splits["train"], task, share, seed, history)
        splits |= by_history or hold_out(splits["train"], task, share, seed, auto)
    leaks = _leaks(reader, splits, auto, history) if stages.train and stages.evaluate else []
    # By the flags and not the stages, so that a job which validates later has the same rows.
    validates = settings.validation_fraction or settings.eval_dataset_path
    if auto and stages.train and task.several_labels:
        if keeps_classes or not has_folds:
            splits |= hold_out_for_thresholds(splits["train"], task)
    elif auto and stages.train and selects and validates and not task.per_token:
        splits |= hold_out_for_selection(splits["train"], task)
        if not (share or has_folds or keeps_classes or "tuning" in splits):
            splits |= hold_out_for_calibration(splits["train"], task)
    replayed = 0
    if keeps_classes and trained_task and replay:
        splits, replayed = with_replay(splits, task, trained_task, replay)
    if auto and stages.train and task.fits_length and not settings.max_seq_length:
        _fit_length(reader.tokenizer, splits["train"].rows, architecture)
        task = reader.task()
    if stages.train and settings.teacher:
        _check_distillation(task, splits["train"])
        if settings.unlabelled_dataset_path:
            labelled = [split.rows for key, split in splits.items() if key != "test"]
            splits["unlabelled"] = read_unlabelled(settings, task, labelled)

    data = _tokenized(reader, task, splits, stages)
    data = replace(data, recipe=recipe, findings=(*data.findings, *leaks))
    data = replace(data, history=history, split_by_history=bool(by_history), holds_out=bool(share))
    data = replace(data, has_few_rows=has_few_rows, num_folds=num_folds)
    data = replace(data, tuning_only_calibrates=only_calibrates(splits.get("tuning"), task))
    data = replace(data, num_unlabelled=len(train.unlabelled.texts))
    if pool.texts:
        data = replace(data, rows=data.rows | {"to_label": pool})
    if keeps_classes and replay:
        data = replace(
            data, keeps_classes=True, replayed=replayed, replay_is_sample=replay.is_sample
        )
        data = with_partial_tags(data)
    if trained_task and reader.follows_head:
        data = follow_trained_task(data, trained_task, stages.train)
    if trained_task:  # its thresholds apply unless this job tunes its own
        data = replace(data, task=data.task.with_thresholds_of(trained_task))
    if settings.class_weights and data.train:
        weighted = apply_class_weights(data.train, data.task, settings.class_weights)
        data = replace(data, train=weighted)
    check_tokenized(data, architecture, vocabulary)
    return data


def peek_training_rows(settings: DataSettings) -> tuple[Task, Sequence[tuple[str, ...]]]:
    """Return the task and the texts of the training data, before there is a model to read it."""
    stages = Stages(evaluate=False)
    stand_in = Vocabulary(("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"), lower_case=True)
    architecture = Architecture(1 << 30, 1, 1, 1, 1, max_position_embeddings=1 << 30)
    paths = _needed_paths(settings, stages)
    encoder = partial(Embedding, encoder=SentenceEncoder(1))
    request = ReadRequest(settings, paths, None, architecture, stand_in, None, encoder=encoder)
    reader = open_reader(request)
    if not reader.reads_user_rows:
        return SingleLabel(), ()
    split = _find_sources(reader, stages)["train"](True)
    if isinstance(split, SearchSplit):  # Queries are often bare keywords, which show no language.
        return reader.task(), [(text,) for text in split.judged.documents.values()]
    return reader.task(), split.rows.texts


def _needed_paths(settings: DataSettings, stages: Stages) -> dict[str, DataSource]:
    predicts_eval = stages.predict and not settings.test_dataset_path
    needed = {
        "train_dataset_path": stages.train,
        "eval_dataset_path": stages.evaluate or predicts_eval,
        "test_dataset_path": stages.predict,
    }
    given = {flag: getattr(settings, flag) for flag, used in needed.items() if used}
    if not any(given.values()) and not settings.task_name:
        # A table's validation rows can be held out of its training file.
        given = {"train_dataset_path": settings.train_dataset_path}
    return {flag: path for flag, path in given.items() if path}


def _read_splits(
    reader: Reader, settings: DataSettings, stages: Stages, old: Task | None, replay: Replay | None
) -> tuple[dict[str, Split], bool]:
    """Return the splits, and whether the reader's task has been given the classes of `old`."""
    splits, joined = {}, None
    if old and replay and replay.rows and settings.old_classes != "drop":
        reader.old_classes = old.labels
    for key, read in _find_sources(reader, stages).items():
        split = splits[key] = read(key == "train" or (key != "test" and stages.evaluate))
        # Before the other splits are read, since they may have rows of the old classes.
        if key == "train" and old and not reader.task().searches:
            joined = task_with_old_classes(settings, reader.task(), split, old, replay)
            if joined:
                splits[key] = renumbered(split, reader.task(), joined)
                reader.adopt(joined)
                tokenizer = reader.tokenizer  # the replayed rows are cut as they were before
                tokenizer.truncation = settings.truncation or old.truncation
                tokenizer.max_seq_length = settings.max_seq_length or old.max_seq_length
    return splits, joined is not None


def _find_sources(reader: Reader, stages: Stages) -> dict[str, Source]:
    """Find every split before any is read, so that a wrong path is reported at once."""
    train = reader.find("train") if stages.train or reader.needs_training_rows else None
    evals = {key: reader.find(key) for key in reader.eval_keys if stages.evaluate}
    test = reader.find("test") if stages.predict else None
    if stages.predict and not (test or evals):
        evals = {"eval": reader.find("eval")}
    if stages.train or None in evals.values():
        train = train or reader.find("train")
        if not train:
            flag = "train_dataset_path" if stages.train else "eval_dataset_path"
            raise InputError(f"There are no labelled rows for this job. Give --{flag}.")
    return {key: found for key, found in {"train": train, **evals, "test": test}.items() if found}


def _refuse_unused_flags(settings: DataSettings, task: Task) -> None:
    unused = [flag for flag in settings.task_flags if flag not in task.flag_names]
    if task.problem_type != "tagging":
        unused.append("offset_unit")
    if task.per_token:
        unused += ["class_weights", "label_separator"]
        unused += [] if settings.truncation == "windows" else ["truncation"]
    for flag in unused:
        if flag in settings.task_flags or getattr(settings, flag) is not None:
            raise InputError(f"--{flag} has no effect on {task.problem_type}. Leave it out.")


def _check_distillation(task: Task, train: Split) -> None:
    if not task.supports_teacher:
        raise InputError(
            f"--teacher is for classification and regression, not {task.problem_type}. "
            "Leave it out."
        )
    if not train.rows.texts:
        raise InputError("--teacher must read the texts, and TFRecords have none. Give a table.")


def _log_labels(task: Task, splits: dict[str, Split]) -> None:
    first = next(iter(splits.values()))
    if first.labels is not None and next(iter(splits)) != "test":
        log.info("%s", task.describe_labels(first.labels))


def _fit_length(tokenizer: Tokenizer, rows: TextRows, architecture: Architecture) -> None:
    """Set the tokenizer to the shortest of `_LENGTHS` that holds nearly every row."""
    tokenizer.max_seq_length = limit = min(_LENGTHS[-1], architecture.max_position_embeddings)
    sample = rows.texts[:: -(-len(rows.texts) // _SAMPLED_ROWS)]
    needed = np.quantile(tokenizer.encode(sample).examples.lengths, _WHOLE_SHARE)
    tokenizer.max_seq_length = min([limit, *(length for length in _LENGTHS if length >= needed)])


def _leaks(
    reader: Reader, splits: dict[str, Split], auto: bool, history: RowHistory
) -> list[Finding]:
    if not (reader.reads_user_rows and "eval" in splits):
        return []
    remedy = "Remove them from one of the files."
    if reader.held_out_share:
        remedy = "Add rows that differ." if auto else "--recipe=auto keeps copies on one side."
    train, held_out = splits["train"].rows, splits["eval"].rows
    findings = leak_findings(train, held_out, remedy)
    seen = np.flatnonzero(np.isin(held_out.keys, history.trained))
    if len(seen) and not np.isin(held_out.keys[seen], train.keys).all():
        first = held_out.place(int(seen[0]))
        message = (
            f"The starting model or the teacher was trained on {len(seen):,} of the "
            f"{count(len(held_out.texts), 'validation row')}, first {first}, "
            "which flatters the scores. Give other rows as --eval_dataset_path."
        )
        findings.append(Finding("leak", message))
    return findings


def _tokenized(reader: Reader, task: Task, splits: dict[str, Split], stages: Stages) -> JobData:
    """Tokenize the splits that the job uses. Without a test set, it predicts the validation set."""
    predicts_eval = stages.predict and "test" not in splits
    needs_eval = stages.evaluate or predicts_eval
    if needs_eval and "eval" not in splits and (predicts_eval or not stages.train):
        raise InputError(
            "There are no rows to score. Give --eval_dataset_path (to predict, "
            "--test_dataset_path), or a --validation_fraction above 0."
        )
    wanted = {"train": stages.train, "eval": needs_eval}
    used = {
        key: _with_tokens(reader, task, s) for key, s in splits.items() if wanted.get(key, True)
    }
    examples = {
        k: replace(s.tokens, labels=s.labels) for k, s in used.items() if s.tokens is not None
    }
    if predicts_eval and not (stages.evaluate and task.answer_files):  # which validation writes
        labels = examples["eval"].labels if task.per_token else None
        examples["test"] = replace(examples["eval"], labels=labels, weights=None)
    if not stages.evaluate:
        examples.pop("eval", None)
    rows = {key: s.rows for key, s in used.items() if s.rows.texts and key != "test"}
    # Only the first split's findings are kept, since the others would mostly repeat them.
    first = next(iter(used.values()))
    data = JobData(task, rows=rows, name=first.name, findings=tuple(first.findings))
    return data.with_splits(examples)


def _with_tokens(reader: Reader, task: Task, split: Split) -> Split:
    if split.tokens is not None:
        return split
    tokenizer, texts = reader.tokenizer, split.rows.texts
    encoded = encode_rows(task, tokenizer, texts, split.labels)
    tokenizer.report_truncation(split.name, encoded.truncated, len(texts))
    findings = [*split.findings, *token_findings(split.name, encoded, tokenizer)]
    labels = split.labels if encoded.examples.labels is None else encoded.examples.labels
    return replace(split, labels=labels, tokens=encoded.examples, findings=findings)
