"""The suites that time whole training jobs: train, long_texts and validation."""

import logging
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kjbert.benchmark import datasets, figures, peer_jobs, turns
from kjbert.benchmark.harness import Harness
from kjbert.data.glue.tasks import lookup_task
from kjbert.errors import InputError
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

_VALIDATION_ROWS, _LONG_VALIDATION_ROWS = 5000, 64
_PROBE_SHARE = 0.2  # of a turn, for a matmul probe
# It ends with os._exit as kjbert's commands do, so that the interpreter's teardown is not timed.
_IMPORT = "import os, kjbert.runtime.keras_import as k; k.import_keras_nlp(); os._exit(0)"


def long_texts(harness: Harness) -> dict[str, Any]:
    """Time the job with each row's first text replaced by one of 10 to 400 words."""
    data = harness.settings().data
    for split, count in (("train", None), ("eval", _LONG_VALIDATION_ROWS)):
        rows = datasets.glue_rows(data, split)
        long = datasets.random_texts(rows, 10, 400)  # That spans the lengths up to 512 tokens.
        rows = [((next(long), *texts[1:]), label) for texts, label in rows[:count]]
        path = datasets.write_glue(harness.scratch / f"{split}.tsv", data, split, rows)
        harness.job_flags.append(f"--{split}_dataset_path={path}")
    # A job that names all its files no longer takes its folder from $GLUE_DIR.
    harness.job_flags += ["--max_seq_length=512", f"--data_dir={data.data_dir}"]
    return train(harness)


def validation(harness: Harness) -> dict[str, Any]:
    """Time the job with a large validation set that is scored four times an epoch."""
    data = harness.settings().data
    rows = datasets.glue_rows(data, "eval", _VALIDATION_ROWS)
    path = datasets.write_glue(harness.scratch / "eval.tsv", data, "eval", rows)
    harness.job_flags.insert(0, "--num_eval_per_epoch=4")
    harness.job_flags.append(f"--eval_dataset_path={path}")
    return train(harness)


def train(harness: Harness) -> dict[str, Any]:
    """Time the job in kjbert, in its variants and in the peers, beside probes of the machine."""
    variants, flags = own_programs(harness)
    jobs = {name: harness.training_job(*flags.get(name, ())) for name in (*flags, *harness.peers)}
    models = {model: open_source(model).architecture for model in {j.model for j in jobs.values()}}
    for job in jobs.values():
        job.training.applied_to(models[job.model])  # It refuses flags that do not fit the model.
    peer_job = peer_jobs.describe_job(harness)
    pooled = "Sequence" in peer_job.get("head", "Sequence")
    flops = {
        name: figures.needed_flops(models[job.model], pooled)
        for name, job in jobs.items()
        if not job.training.freeze_layers  # The matmul limit is that of full fine-tuning.
    }
    ours = [harness.job(name, *flags[name]) for name in flags]
    peers = [harness.peer(name, peer_job | peer_jobs.arithmetic(name)) for name in harness.peers]
    importer = [keras_import(harness)] if ours else []
    probes = []
    for library, python in (("xla", sys.executable), ("torch", harness.python_of_peers)):
        if python:
            matmul = {"library": library, "shape": figures.MATMUL_SHAPE}
            probe = harness.peer(f"matmul_{library}", matmul, "run_matmul.py", python)
            probes.append(replace(probe, endless=True, share=_PROBE_SHARE))

    logger.info("Preparing. The jobs go to a scratch folder, not to --job-dir.")
    for peer in {tuple(peer.command[:2]): peer for peer in peers}.values():
        turns.rehearse_imports(peer)
    for each in importer:
        turns.run_alone(each)
    for each in ours if harness.cache == "warm" else ():
        logger.info("Running %s once, untimed.", each.name)
        turns.run_alone(each)
        shutil.rmtree(harness.job_dir(each.name))
    runs = harness.take_turns(ours + importer + peers + probes)

    task = lookup_task(harness.settings().data.task_name)
    metric = task.metrics[0] if task else (None if pooled else "loss")
    probed = [runs[probe.name] for probe in probes]
    programs = {n: figures.training_figures(runs[n], probed, flops.get(n), metric) for n in jobs}
    baseline = "hf_grouped" if "hf_grouped" in programs else next(iter(programs))
    base, import_seconds = programs[baseline], runs["import"].seconds if ours else None
    for name, row in programs.items():
        row["speed_ratio"] = figures.ratio(row["tokens_per_second"], base["tokens_per_second"])
        row["command_ratio"] = figures.ratio(base["seconds"], row["seconds"])
        if name in flags:
            row["first_step_to_import"] = figures.ratio(row["first_step_seconds"], import_seconds)
        row |= harness.arithmetic(name) if name in flags else peer_jobs.arithmetic(name)
        row |= {"variant": variants[name]} if name in variants else {}
    overlap = figures.training_overlap([runs[name] for name in jobs]) if len(jobs) > 1 else None
    _warn_of_weak_figures(programs, overlap)
    return {
        "baseline": baseline,
        "programs": programs,
        **{f"{probe.name}_gflops": figures.matmul_gflops(runs[probe.name]) for probe in probes},
        "import_seconds": import_seconds,
        "shared_stretch": overlap,
    }


def keras_import(harness: Harness) -> turns.Contestant:
    """Describe a process that only imports KerasNLP, as a yardstick for start-up times."""
    return turns.Contestant("import", [sys.executable, "-c", _IMPORT], harness.scratch / "import")


def own_programs(harness: Harness) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return each variant's text, and the further flags of every kjbert contestant, by name."""
    variants = {f"variant_{number}": text for number, text in enumerate(harness.variant, 1)}
    flags: dict[str, list[str]] = {"kjbert": []} if "kjbert" in (harness.programs or ()) else {}
    return variants, flags | {name: _split_flags(text) for name, text in variants.items()}


def _split_flags(variant: str) -> list[str]:
    try:
        return shlex.split(variant)
    except ValueError as error:
        raise InputError(f"--variant={variant} cannot be split into flags: {error}.") from None


def _warn_of_weak_figures(programs: Mapping[str, Any], overlap: float | None) -> None:
    for name, row in programs.items():
        if row["steady_steps"] < 5:
            message = "%s had %d steps clear of warm-up and validation, too few for a firm rate."
            logger.warning(message, name, row["steady_steps"])
    for count in ("steps", "validations"):
        if len({row[count] for row in programs.values()}) > 1:
            logger.warning("The programs differ in their number of %s.", count)
    if overlap is not None and overlap < 0.5:
        logger.warning("The programs mostly trained at different times. Raise --max_steps.")
