"""The suite that times the training of a sentence encoder, beside sentence-transformers."""

import json
import logging
from pathlib import Path
from typing import Any

from kjbert.benchmark import figures, peer_jobs, turns
from kjbert.benchmark.harness import Harness
from kjbert.benchmark.suites.training import own_programs
from kjbert.config.settings import JobSettings, ModelSettings
from kjbert.data.examples import JobData
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor, stored_model
from kjbert.jobs.train.recipe import DataSummary, apply_recipe
from kjbert.runtime.start import start_runtime
from kjbert.studies.step_timer import read_data
from kjbert.tasks.embedding import Embedding
from kjbert.training.schedule import Schedule
from kjbert.weights.source import Source, open_source

logger = logging.getLogger(__name__)

_ONLY_TRAINING = "--do_train", "--nodo_eval"


def train_encoder(harness: Harness) -> dict[str, Any]:
    """Time the job's training alone. Then score each program's model in the same way, untimed."""
    if harness.peers:  # The peer mines none while it trains.
        harness.job_flags.insert(0, "--hard_negatives=0")
    settings = harness.training_job()
    source = open_source(settings.model)
    start_runtime(settings.cores, source.architecture, None)
    data = read_data(settings, source)
    if not isinstance(data.task, Embedding):
        raise InputError(
            "--suite=train_encoder needs queries and their positives, or --problem_type=embedding."
        )
    variants, flags = own_programs(harness)
    contestants = [harness.job(name, *_ONLY_TRAINING, *flags[name]) for name in flags]
    for name in harness.peers:
        job = _peer_job(settings, source, data, harness.folder("rows") / "train.json")
        contestants.append(harness.peer(name, job | peer_jobs.arithmetic(name)))
        turns.rehearse_imports(contestants[-1])
    runs = harness.take_turns(contestants)

    programs = {name: figures.training_figures(run, [], None, None) for name, run in runs.items()}
    baseline = harness.peers[0] if harness.peers else next(iter(programs))
    base = programs[baseline]
    for name, row in programs.items():
        row["speed_ratio"] = figures.ratio(row["tokens_per_second"], base["tokens_per_second"])
        row["command_ratio"] = figures.ratio(base["seconds"], row["seconds"])
        row |= harness.arithmetic(name) if name in flags else peer_jobs.arithmetic(name)
        row |= {"variant": variants[name]} if name in variants else {}
        if data.evals:
            logger.info("Scoring the model of %s.", name)
            trained = open_source(ModelSettings(str(harness.job_dir(name))))
            row |= {"metric": data.task.headline[0], "score": _score(trained, data, settings)}
    overlap = figures.training_overlap(list(runs.values())) if len(runs) > 1 else None
    result = {"baseline": baseline, "programs": programs, "shared_stretch": overlap}
    return result | ({"score_before": _score(source, data, settings)} if data.evals else {})


def _score(source: Source, data: JobData, settings: JobSettings) -> float:
    cores = start_runtime(settings.cores, source.architecture, None)
    outcomes = Predictor(stored_model(source, data.task), cores).outcomes(data.evals["eval"])
    return data.scores({"eval": outcomes})["eval"][data.task.headline[0]]


def _peer_job(settings: JobSettings, source: Source, data: JobData, path: Path) -> dict[str, Any]:
    """Write the training rows to `path`, and return all else that the peer's script needs."""
    task = data.task
    assert isinstance(task, Embedding) and data.train is not None
    peer_jobs.refuse_unsupported_flags(settings)
    rows, encoder = data.train.truth, task.encoder
    negatives = {query.negatives_drawn for query in rows}
    if task.hard_negatives or settings.training.pooling:
        raise InputError(
            "The peer follows neither --hard_negatives nor --pooling. Give them as "
            "--variant='--hard_negatives=1', or add --programs=kjbert."
        )
    # It needs as many negatives in every row, so a row with fewer repeats its own, or another's.
    spare = [index for query in rows for index in query.negatives]
    pools = [query.negatives or spare for query in rows]
    columns = {
        "anchor": [encoder.query_prompt + query.text for query in rows],
        "positive": [encoder.document_prompt + query.corpus.texts[query.paired] for query in rows],
    }
    for number in range(max(negatives)):
        chosen = (pool[number % len(pool)] for pool in pools)
        texts = [encoder.document_prompt + rows[0].corpus.texts[index] for index in chosen]
        columns[f"negative_{number + 1}"] = texts
    if rows[0].score is not None:
        columns["score"] = [query.score for query in rows]
    path.write_text(json.dumps(columns))
    training = apply_recipe(settings, source.architecture, DataSummary.of(data))[0].training
    steps = Schedule(training, data.epoch_size).total
    names = "train_batch_size", "learning_rate", "weight_decay", "max_grad_norm", "seed"
    return {
        **peer_jobs.describe_model(source, settings.model.initial_checkpoint or "", ()),
        **{name: getattr(training, name) for name in names},
        "train": str(path),
        "max_seq_length": task.max_seq_length,
        "widths": task.trained_widths,
        "steps": steps,
        "warmup_steps": int(steps * training.warmup_proportion),
    }
