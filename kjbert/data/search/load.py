"""Loads the data of a search task, once its splits have been read."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from kjbert.config.settings import DataSettings, Stages
from kjbert.data.checks.texts import leak_findings
from kjbert.data.examples import JobData
from kjbert.data.readers.reader import Reader, Split
from kjbert.data.rows import TextRows
from kjbert.data.search.examples import ExampleMaker
from kjbert.data.search.holdout import hold_out_queries
from kjbert.data.search.judgments import SearchSet
from kjbert.data.search.reader import SearchSplit
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.search.task import SearchTask
from kjbert.wording import count

log = logging.getLogger(__name__)

# These many hard negatives are mined for each query, where the data has no negatives. A reranker
# cannot learn without any. For an encoder, one doubles the cost of a step. That is worth it for a
# corpus whose documents are mostly no query's positive, since training would never see those.
_RERANKER_NEGATIVES, _ENCODER_NEGATIVES = 4, 1


def search_data(
    reader: Reader,
    splits: Mapping[str, Split],
    settings: DataSettings,
    stages: Stages,
    seed: int,
) -> JobData:
    """Hold out, tokenize and check the `splits` that `reader` has read for a search task."""
    task, recipe = reader.task(), settings.recipe or "auto"
    assert isinstance(task, SearchTask)
    for flag in ("teacher", "class_weights", "label_separator"):
        if getattr(settings, flag):
            raise InputError(f"--{flag} has no effect on {task.problem_type}. Leave it out.")
    train, validation, findings = _sides(splits, reader.held_out_share, seed)
    if stages.predict and "test" not in splits:
        raise InputError("There are no pairs to predict. Give --test_dataset_path.")
    if stages.evaluate and not (validation or stages.train):
        raise InputError(
            "There are no queries to score. Give --eval_dataset_path, or a --validation_fraction "
            "above 0."
        )
    if scored := validation or train:
        task = replace(task, scored_pairs=scored.has_scores)
    if train and stages.train:
        task = _for_training(task, train)

    maker, examples, rows = ExampleMaker(task, reader.tokenizer.vocabulary), {}, {}
    if train and stages.train:
        examples["train"] = maker.training(train, seed)
        log.info("Training on %s of %s.", count(len(examples["train"]), "pair"), train.name)
    if validation and stages.evaluate:
        validation = _answerable(validation)
        examples["eval"], rows["eval"] = maker.validation(validation), _rows(validation)
        log.info("Scoring %s.", task.describe_labels(examples["eval"].truth))
        if train and stages.train:
            findings += leak_findings(_rows(train), rows["eval"], "Remove them from one side.")
    if test := splits.get("test"):
        examples["test"] = reader.tokenizer.encode(test.rows.texts).examples
    findings = [*maker.findings, *(findings if stages.evaluate else ())]
    data = JobData(task, rows=rows, name=next(iter(splits.values())).name, recipe=recipe)
    return replace(data, findings=tuple(findings)).with_splits(examples)


def _sides(
    splits: Mapping[str, Split], held_out_share: float, seed: int
) -> tuple[SearchSet | None, SearchSet | None, list[Finding]]:
    """Return the training set and the validation set, which may have to be held out of it."""
    read = {key: split for key, split in splits.items() if isinstance(split, SearchSplit)}
    for split in read.values():
        if not any(query.own_documents for query in split.judged.queries):
            raise InputError(f"{split.name} has no relevant document. Give one a score above 0.")
    train, validation = read.get("train"), read["eval"].judged if "eval" in read else None
    validation = validation or (train.validation if train else None)
    if train and held_out_share and not validation:
        return hold_out_queries(train.judged, held_out_share, seed)
    return train.judged if train else None, validation, []


def _for_training(task: SearchTask, train: SearchSet) -> SearchTask:
    """Settle the number of hard negatives, which is mined only where the data has no negatives."""
    if train.has_scores and task.hard_negatives:
        raise InputError(
            f"--hard_negatives has no effect on the scored pairs of {train.name}. Leave it out."
        )
    if task.hard_negatives is not None:
        return task
    has_negatives = any(grade <= 0 for query in train.queries for grade in query.grades.values())
    is_encoder = isinstance(task, Embedding)
    # All documents of a table of pairs are in-batch negatives already.
    if has_negatives or train.has_scores or (is_encoder and train.is_table):
        return replace(task, hard_negatives=0)
    return replace(task, hard_negatives=_ENCODER_NEGATIVES if is_encoder else _RERANKER_NEGATIVES)


def _answerable(judged: SearchSet) -> SearchSet:
    """Leave out the queries without a relevant document, which have no retrieval scores."""
    queries = [query for query in judged.queries if query.own_documents]
    if not queries:
        raise InputError(f"{judged.name} has no relevant document. Give one a score above 0.")
    if missing := len(judged.queries) - len(queries):
        shown = count(missing, "query", "queries")
        log.info("%s: not scoring %s without a relevant document.", judged.name, shown)
    return replace(judged, queries=queries)


def _rows(judged: SearchSet) -> TextRows:
    """Return each query's text, or each scored pair's two texts, with its origin."""
    queries = judged.queries
    texts = [(q.text, judged.documents[q.pair[0]]) if q.pair else (q.text,) for q in queries]
    ids = [query.id for query in queries]
    files, lines = [query.file for query in queries], [query.line for query in queries]
    return TextRows(texts, files, lines, ids if any(ids) else ())
