"""What a search job does besides training: its checks, its recipe, and its starting model's run.

That model's scores show whether training has helped. It also mines an encoder's hard negatives.
"""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kjbert.config.settings import JobSettings
from kjbert.data.examples import Examples, JobData
from kjbert.errors import InputError
from kjbert.inference.runners.gathering import outputs_of
from kjbert.inference.runners.retrieval import Outputs, retrieve
from kjbert.jobs.files.directory import BEFORE
from kjbert.model.spec import TrainedModel, Weights
from kjbert.reports.summary import describe_scores
from kjbert.storage import array_file
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.search.task import SearchTask
from kjbert.tasks.tokens import object_array
from kjbert.training.hooks.hook import Process
from kjbert.training.schedule import Schedule

if TYPE_CHECKING:
    from kjbert.jobs.train.inputs import Job

log = logging.getLogger(__name__)

# Each step draws a query's hard negatives from this many more of the starting model's best results.
_SPARE_NEGATIVES = 9
_RATE, _RATES_WIDTH, _HIGHEST_RATE = 4e-5, 384, 1e-3  # The rate falls with the width to the 1.3.
_FEWEST_STEPS, _MOST_EPOCHS = 75, 10


def check_search_job(settings: JobSettings, data: JobData) -> None:
    """Refuse the flags that a search task cannot follow, and a batch without any negative."""
    task, training = data.task, settings.training
    if settings.validation.num_folds:
        raise InputError(f"--num_folds has no effect on {task.problem_type}. Leave it out.")
    if not isinstance(task, Embedding):
        return
    if not training.pack:
        raise InputError("--nopack cannot train a sentence encoder. Use --kernels=xla instead.")
    assert data.train is not None
    rows = data.train.truth
    has_own = task.hard_negatives or any(query.negatives for query in rows)
    if training.train_batch_size == 1 and not has_own:
        raise InputError(
            "--train_batch_size=1 leaves a pair nothing to be compared with. Raise it to 32 or so."
        )
    if rows[0].score is None:
        seen = len(rows[0].corpus) if task.hard_negatives else len(data.training_documents)
        if all(len(query.ignored) >= seen for query in rows):
            raise InputError(
                "Every training document is a positive of every query, so there is nothing to "
                "learn. Add rows with other documents."
            )


def search_rules(settings: JobSettings, width: int, task: SearchTask, rows: int) -> dict[str, Any]:
    """Return what --recipe=auto chooses for a model of this hidden size, and so many rows."""
    training = settings.training
    rate = float(f"{_RATE * (_RATES_WIDTH / width) ** 1.3:.0e}")
    rules = {"learning_rate": max(min(rate, _HIGHEST_RATE), training.end_lr)}
    schedule = Schedule(training, rows)
    epochs = schedule.total / schedule.steps_per_epoch
    if not training.max_steps and "num_train_epochs" in settings.unset:
        needed = math.ceil(_FEWEST_STEPS / schedule.steps_per_epoch)
        rules["num_train_epochs"] = epochs = float(min(needed, _MOST_EPOCHS))
    if settings.leaves_selection_open:  # A validation searches a whole corpus, so one will do.
        rules["num_eval_per_epoch"] = round(1 / math.ceil(epochs), 6) if epochs > 1 else 1
    return rules | {"max_seq_length": task.max_seq_length, "hard_negatives": task.hard_negatives}


def with_starting_model(job: "Job", weights: Weights, process: Process) -> "Job":
    """Return the job with the starting model's outcomes, and with the negatives that it mines."""
    data, arrays = job.data, {}
    if not data.task.searches:
        return job
    if process.group.leads:
        with process.clock.phase("validation"):
            arrays = _load_or_run(job, weights)
    arrays = process.group.arrays_from_leader(arrays)
    if (before := arrays.get("outcomes")) is not None:
        scores = data.scores({"eval": before})["eval"]
        log.info("Before training: %s", describe_scores(data.task, scores))
    train = data.train
    assert train is not None
    if "mined" in arrays:
        mined = (tuple(row[row >= 0].tolist()) for row in arrays["mined"])
        rows = (replace(query, mined=own) for query, own in zip(train.truth, mined, strict=True))
        train = replace(train, labels=object_array(rows))
    return replace(job, data=replace(data, train=train, before=before))


def _load_or_run(job: "Job", weights: Weights) -> dict[str, np.ndarray]:
    """Run the starting model, unless an earlier process has stored its results for this job."""
    data, task, content = job.data, job.data.task, job.record.content
    with suppress(array_file.DamagedError):
        stored = array_file.read(job.directory, BEFORE)
        if stored.manifest.get("content") == content:
            return stored.arrays
    mines = isinstance(task, Embedding) and task.hard_negatives
    if not (data.evals or mines):
        return {}
    log.info("Searching with the starting model%s.", ", and mining hard negatives" * bool(mines))
    if isinstance(task, Embedding):  # It may compare vectors otherwise than training will.
        own = job.source.own_embedding.encoder.similarity
        task = replace(task, encoder=replace(task.encoder, similarity=own))
    predictor = job.predictor(TrainedModel(job.architecture, weights, task, None))
    outputs, arrays = _keeping_the_corpus(outputs_of(task, predictor.runner(None))), {}
    if queries := data.evals.get("eval"):
        parts = retrieve(task, outputs, queries, np.arange(len(queries)))
        arrays["outcomes"] = np.concatenate([task.outcomes(queries.truth[i], r) for i, r in parts])
    if mines:
        assert isinstance(task, Embedding) and data.train is not None
        arrays["mined"] = _mine(task, outputs, data.train)
    array_file.write(job.directory, BEFORE, arrays, {"content": content})
    return arrays


def _mine(task: Embedding, outputs: Outputs, train: Examples) -> np.ndarray:
    """Return each row's best results that are no known positives. Short rows end in -1."""
    size = (task.hard_negatives or 0) + _SPARE_NEGATIVES
    mined = np.full((len(train), size), -1, np.int32)
    plain = replace(task, embedding_sizes=())
    for rows, found in retrieve(plain, outputs, train, np.arange(len(train))):
        for row, query, results in zip(rows, train.truth[rows], found, strict=True):
            negatives = query.usable_negatives(results.documents, size)
            mined[row, : len(negatives)] = negatives
    return mined


def _keeping_the_corpus(outputs: Outputs) -> Outputs:
    """Wrap `outputs`, so that validation and mining embed a corpus that they share only once."""
    kept: dict[int, np.ndarray] = {}

    def cached(examples: Examples, indices: np.ndarray) -> np.ndarray:
        if len(indices) < len(examples):
            return outputs(examples, indices)
        if id(examples) not in kept:
            kept[id(examples)] = outputs(examples, indices)
        return kept[id(examples)]

    return cached
