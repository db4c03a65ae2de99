"""A job's settings as the peers' scripts take them."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kjbert.benchmark import inputs
from kjbert.benchmark.peer_windows import describe_windows
from kjbert.config.settings import JobSettings
from kjbert.errors import InputError
from kjbert.runtime.planning.cores import processor_features
from kjbert.training.schedule import Schedule

SCRIPTS = {
    "keras_nlp": "run_keras_nlp.py",
    "hf_default": "run_trainer.py",
    "hf_grouped": "run_trainer.py",
}
# These would give kjbert another job than the peers'.
_NOT_FOR_PEERS = (
    *("optimizer", "dropout_rate", "end_lr", "class_weights", "truncation", "vocab_file"),
    *("bert_config_file", "best_metric", "early_stopping_patience", "export_formats"),
    "freeze_layers",
)


def arithmetic(peer: str) -> dict[str, str]:
    """The grouped Trainer gets its fastest precision. The others run as they come."""
    has_bfloat16 = re.search(r"\b(amx_|avx512_)?bf16\b", processor_features())
    return {"precision": "bfloat16" if peer == "hf_grouped" and has_bfloat16 else "float32"}


def plan_steps(settings: JobSettings, examples: int) -> tuple[int, list[int]]:
    """Return the number of steps, and those after which the model is validated."""
    schedule = Schedule(settings.training, examples, settings.validation.num_eval_per_epoch)
    steps = range(1, schedule.total + 1) if settings.stages.evaluate else ()
    return schedule.total, [step for step in steps if schedule.validates(step)]


def describe_job(settings: JobSettings, folder: Path, peers: Sequence[str]) -> dict[str, Any]:
    """Write the job's rows to `folder`, and return all that a peer needs to know."""
    _refuse_what_peers_lack(settings)
    is_glue = settings.data.task_name or "keras_nlp" in peers
    settings, examples, data = (_describe_rows if is_glue else describe_windows)(settings, folder)
    model, training = inputs.model_for_peers(settings.model, peers), settings.training
    steps, validation_steps = plan_steps(settings, examples)
    return {
        **model,
        **data,
        "max_seq_length": settings.data.max_seq_length or model["max_seq_length"],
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


def _describe_rows(settings: JobSettings, folder: Path) -> tuple[JobSettings, int, dict[str, Any]]:
    data = settings.data
    task, train = inputs.glue_task(data), inputs.glue_rows(data, "train")
    keys = ["eval"] if data.eval_dataset_path else [k for k in task.splits if k.startswith("eval")]
    described = {
        "head": "ForSequenceClassification",
        "num_outputs": len(task.labels) or 1,
        "train": inputs.write_for_peers(folder / "train.jsonl", train),
        "evals": [
            inputs.write_for_peers(folder / f"{key}.jsonl", inputs.glue_rows(data, key))
            for key in (keys if settings.stages.evaluate else ())
        ],
    }
    return settings, len(train), described


def _refuse_what_peers_lack(settings: JobSettings) -> None:
    def by_flag(job: JobSettings) -> dict[str, Any]:
        return {name: value for part in asdict(job).values() for name, value in part.items()}

    given, usual = by_flag(settings), by_flag(JobSettings())
    for flag in _NOT_FOR_PEERS:
        if given[flag] and given[flag] != usual[flag]:
            raise InputError(
                f"The peers do not follow --{flag}, so their job would differ from kjbert's. "
                f"Leave it out, give it as --variant='--{flag}=...', or add --programs=kjbert."
            )
