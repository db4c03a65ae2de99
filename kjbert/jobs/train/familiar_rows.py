"""Builds a classifier's `Familiarity` at the end of its training."""

import numpy as np

from kjbert.data.examples import Examples
from kjbert.inference.predictor import Predictor
from kjbert.jobs.train.inputs import Job
from kjbert.model.familiarity import MOST_VECTORS, Familiarity

# Embedding the stored rows may take this share of the rows that all training steps have read.
_SHARE_OF_TRAINING, _FEWEST_VECTORS, _VECTORS_A_CLASS = 0.06, 300, 10
_FEWEST_UNSEEN, _MOST_UNSEEN = 20, 300


def wants_familiarity(job: Job) -> bool:
    """Return whether the job trains a classifier on a user's own rows."""
    data, is_legacy = job.data, job.settings.data.legacy
    is_classifier = data.task.linear_task is not None and bool(data.task.labels)
    return is_classifier and "train" in data.rows and not (data.task.name or is_legacy)


def familiarity_of(job: Job, predictor: Predictor, steps: int) -> Familiarity:
    """Embed the `stored_rows` of a job that has trained for so many `steps`."""
    assert job.data.train is not None
    return Familiarity.of(vectors_of(predictor, job.data.train.take(stored_rows(job, steps))))


def stored_rows(job: Job, steps: int) -> np.ndarray:
    """Return a sample of the different training rows, in which rare classes keep all of theirs."""
    data = job.data
    assert data.train is not None
    size = int(_SHARE_OF_TRAINING * steps * job.settings.training.train_batch_size)
    size = max(size, _FEWEST_VECTORS, _VECTORS_A_CLASS * len(data.task.labels))
    size = MOST_VECTORS if data.has_few_rows else min(size, MOST_VECTORS)
    rows = np.random.default_rng(0).permutation(np.unique(data.rows["train"].originals()))
    strata = data.task.strata(data.train.truth[rows])
    order = np.argsort(strata, kind="stable")
    place_in_class = np.arange(len(rows)) - np.searchsorted(strata[order], strata[order])
    return rows[order[np.argsort(place_in_class, kind="stable")[:size]]]


def with_unseen_rows(familiarity: Familiarity, job: Job, predictor: Predictor) -> Familiarity:
    """Set the levels by the job's tuning or validation rows, if it has enough of them."""
    data = job.data
    splits = [data.tuning, data.evals.get("eval"), data.old_eval]
    unseen = [split for split in splits if split]
    if not unseen or sum(map(len, unseen)) < _FEWEST_UNSEEN:
        return familiarity
    share, rng = _MOST_UNSEEN / sum(map(len, unseen)), np.random.default_rng(0)
    samples = (s.take(rng.permutation(len(s))[: round(share * len(s))]) for s in unseen)
    vectors = np.concatenate([vectors_of(predictor, sample) for sample in samples])
    return familiarity.with_levels(familiarity.similarities(vectors))


def vectors_of(predictor: Predictor, examples: Examples) -> np.ndarray:
    """Return the vectors that a classifier's pooler reads, as [examples, hidden]."""
    return predictor.embeddings(examples, predictor.architecture.pooling)
