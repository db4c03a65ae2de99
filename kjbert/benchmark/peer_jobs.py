"""Translates a kjbert job into the model, data and hyperparameters that the peers' scripts take."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kjbert.benchmark import datasets
from kjbert.benchmark.harness import Harness
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS, get_flag
from kjbert.data.examples import Examples
from kjbert.errors import InputError
from kjbert.jobs.train.recipe import DataSummary, apply_recipe
from kjbert.model.families import family_of
from kjbert.runtime.planning.cores import processor_features
from kjbert.storage import paths
from kjbert.studies.step_timer import read_data
from kjbert.tasks import Task
from kjbert.tasks.question_answering import answer_ends
from kjbert.tasks.tokens import UNREAD
from kjbert.training.schedule import Schedule
from kjbert.weights.hubs import fetch
from kjbert.weights.source import Source, open_source

_UNSUPPORTED_FLAGS = (
    *("optimizer", "dropout_rate", "end_lr", "class_weights", "truncation", "vocab_file"),
    *("bert_config_file", "best_metric", "early_stopping_patience", "export_formats"),
    "freeze_layers",
)
# For each problem type, a window's targets as the Trainer takes them. It ignores the label -100.
_WINDOW_LABELS: dict[str, Callable[[np.ndarray], Any]] = {
    "tagging": lambda targets: {"labels": np.where(targets == UNREAD, -100, targets)},
    "question_answering": lambda targets: dict(
        zip(("start_positions", "end_positions"), answer_ends(targets).argmax(0), strict=True)
    ),
}


def arithmetic(peer: str) -> dict[str, str]:
    """Return a peer's precision: the fastest for the tuned trainers, and else the default."""
    has_bfloat16 = re.search(r"\b(amx_|avx512_)?bf16\b", processor_features())
    is_tuned = peer in ("hf_grouped", "st_trainer")
    return {"precision": "bfloat16" if is_tuned and has_bfloat16 else "float32"}


def plan_steps(settings: JobSettings, examples: int) -> tuple[int, list[int]]:
    """Return the number of training steps, and the steps after which the model is validated."""
    schedule = Schedule(settings.training, examples, settings.validation.num_eval_per_epoch)
    steps = range(1, schedule.total + 1) if settings.stages.evaluate else ()
    return schedule.total, [step for step in steps if schedule.validates(step)]


def describe_job(harness: Harness) -> dict[str, Any]:
    """Write the job's data for the peers, and return all that they need. Empty if none runs."""
    if not harness.peers:
        return {}
    settings, folder = harness.settings(), harness.folder("rows")
    refuse_unsupported_flags(settings)
    source, data = open_source(settings.model), settings.data
    if data.task_name or "keras_nlp" in harness.peers:
        glue = datasets.glue_task(data)
        evals = ["eval"] if data.eval_dataset_path else [s for s in glue.splits if "eval" in s]
        evals = evals if settings.stages.evaluate else []
        rows = {split: datasets.glue_rows(data, split) for split in ("train", *evals)}
        files = {s: datasets.write_for_peers(folder / f"{s}.jsonl", rows[s]) for s in rows}
        head, outputs = "ForSequenceClassification", len(glue.labels) or 1
        examples = len(rows["train"])
    else:  # The Trainer gets kjbert's own windows, so it is spared reading and tokenizing.
        loaded = read_data(settings, source)
        task, evals, examples = loaded.task, list(loaded.evals), len(loaded.training_examples)
        if task.problem_type not in _WINDOW_LABELS:
            raise InputError(
                "The peers need a GLUE task, tagging or question answering. To train on any other "
                "data, add --programs=kjbert."
            )
        splits = loaded.splits
        files = {s: _write_windows(folder / f"{s}.jsonl", task, splits[s]) for s in splits}
        head, outputs = task.transformers_class, task.num_outputs
        settings = apply_recipe(settings, source.architecture, DataSummary.of(loaded))[0]
    training, positions = settings.training, source.architecture.max_position_embeddings
    steps, validation_steps = plan_steps(settings, examples)
    return {
        **describe_model(source, settings.model.initial_checkpoint or "", harness.peers),
        "head": head,
        "num_outputs": outputs,
        "train": files["train"],
        "evals": [files[split] for split in evals],
        "max_seq_length": settings.data.max_seq_length or min(128, positions),
        "steps": steps,
        "validation_steps": validation_steps,
        "warmup_steps": int(steps * training.warmup_proportion),
        "train_batch_size": training.train_batch_size,
        "eval_batch_size": settings.validation.eval_batch_size,
        "learning_rate": training.learning_rate,
        "weight_decay": training.weight_decay,
        "max_grad_norm": training.max_grad_norm,
        "seed": training.seed % 2**32,
    }


def refuse_unsupported_flags(settings: JobSettings) -> None:
    """Refuse a job with a flag that the peers would not follow."""
    for flag in _UNSUPPORTED_FLAGS:
        if (value := get_flag(settings, flag)) and value != TRAIN_FLAGS[flag].default:
            raise InputError(
                f"The peers do not follow --{flag}, so their job would differ from kjbert's. "
                f"Leave it out, give it as --variant='--{flag}=...', or add --programs=kjbert."
            )


def describe_model(source: Source, name: str, peers: Sequence[str]) -> dict[str, Any]:
    """Find the model in Hugging Face's layout, which is the one that all peers read."""
    folder, vocabulary, family = None, source.vocabulary, family_of(source.architecture)
    if source.kind == "huggingface":
        folder = paths.local(name) if paths.is_dir(name) else fetch(name)
    if not (folder and vocabulary and (folder / "model.safetensors").is_file()):
        raise InputError(
            "The peers need a Hugging Face model with its tokenizer and model.safetensors, and "
            f"--initial_checkpoint={name} is not one. Give such a model, or add --programs=kjbert."
        )
    has_vocab_file = (folder / "vocab.txt").is_file() and not vocabulary.rules
    reads_text = has_vocab_file == (family.tokenizer_kind == "WordPiece")
    has_classifier = family.keras_nlp and family.keras_nlp.has_classifier
    if "keras_nlp" in peers and not (has_classifier and reads_text):
        raise InputError(
            f"Stock KerasNLP has no classifier that reads text for {name}. Leave it out, with "
            "--programs=kjbert,hf_grouped."
        )
    with (folder / "model.safetensors").open("rb") as file:
        while file.read(1 << 20):  # This fills the page cache, so no contestant waits for the disk.
            pass
    prefix = family.class_prefix
    return {"model": str(folder), "class_prefix": prefix, "lower_case": vocabulary.lower_case}


def _write_windows(path: Path, task: Task, examples: Examples) -> str:
    windows = examples.in_windows(task)[0]
    assert windows.targets is not None
    has_segments = windows.segment_ids.any()
    with path.open("w") as file:
        for window in map(slice, windows.offsets, windows.offsets[1:]):
            row = _WINDOW_LABELS[task.problem_type](windows.targets[window])
            row["input_ids"] = windows.token_ids[window]
            if has_segments:
                row["token_type_ids"] = windows.segment_ids[window]
            file.write(json.dumps({key: value.tolist() for key, value in row.items()}) + "\n")
    return str(path)
