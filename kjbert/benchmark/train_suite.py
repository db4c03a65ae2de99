"""The suites that time whole training jobs."""

import logging
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kjbert.benchmark import figures, inputs, peer_jobs
from kjbert.benchmark.contestant import Program, Record
from kjbert.benchmark.turns import run_alone, take_turns
from kjbert.benchmark.workspace import Workspace
from kjbert.data.glue.tasks import lookup_task
from kjbert.errors import InputError
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

VALIDATION_ROWS = 5000
LONG_VALIDATION_ROWS = 64
PROBE_SHARE = 0.2
_IMPORT = "from kjbert.runtime.keras_import import import_keras_nlp; import_keras_nlp()"


def run_long_texts(workspace: Workspace) -> dict[str, Any]:
    data = workspace.settings().data
    # A job that names all its files no longer takes its folder from $GLUE_DIR.
    task, flags = inputs.glue_task(data), ["--max_seq_length=512", f"--data_dir={data.data_dir}"]
    for key, count in (("train", None), ("eval", LONG_VALIDATION_ROWS)):
        rows = list(inputs.long_texts(inputs.glue_rows(data, key)))[:count]
        path = inputs.write_glue(workspace.folder("generated") / f"{key}.tsv", task, key, rows)
        flags.append(f"--{key}_dataset_path={path}")
    workspace.job_flags = [*workspace.job_flags, *flags]
    return run(workspace)


def run_much_validation(workspace: Workspace) -> dict[str, Any]:
    data = workspace.settings().data
    rows = inputs.repeated(inputs.glue_rows(data, "eval"), VALIDATION_ROWS)
    path = workspace.folder("generated") / "eval.tsv"
    inputs.write_glue(path, inputs.glue_task(data), "eval", rows)
    workspace.job_flags = [
        "--num_eval_per_epoch=4",
        *workspace.job_flags,
        f"--eval_dataset_path={path}",
    ]
    return run(workspace)


def run(workspace: Workspace) -> dict[str, Any]:
    variants = {f"variant_{number}": text for number, text in enumerate(workspace.variant, 1)}
    extras: dict[str, list[str]] = {"kjbert": []} if "kjbert" in workspace.programs else {}
    extras |= {name: _split(text) for name, text in variants.items()}
    settings = workspace.settings()
    jobs = {name: workspace.training_job(*flags) for name, flags in extras.items()}
    jobs |= {name: workspace.training_job() for name in workspace.peers}
    sizes = {model: open_source(model).architecture for model in {j.model for j in jobs.values()}}
    for each in jobs.values():
        each.training.applied_to(sizes[each.model])
    job = {}
    if workspace.peers:
        job = peer_jobs.describe_job(settings, workspace.folder("rows"), workspace.peers)
    # The matmul limit is that of full fine-tuning, with a head on [CLS].
    pooled = job.get("head", "ForSequenceClassification") == "ForSequenceClassification"
    flops = {
        name: None
        if each.training.freeze_layers
        else figures.needed_flops(sizes[each.model], pooled)
        for name, each in jobs.items()
    }
    ours = [workspace.train(name, *flags) for name, flags in extras.items()]
    theirs = {name: peer_jobs.arithmetic(name) for name in workspace.peers}
    peers = [workspace.peer(name, peer_jobs.SCRIPTS[name], job | theirs[name]) for name in theirs]
    probes = _probes(workspace)
    importer = [import_program(workspace)] if ours else []

    logger.info("Preparing. The jobs go to a scratch folder, not to --job-dir.")
    for peer in {tuple(peer.command[:2]): peer for peer in peers}.values():
        workspace.rehearse_imports(peer)
    for program in importer:
        run_alone(program)
    for program in ours if workspace.cache == "warm" else ():
        logger.info("Running %s once, untimed.", program.name)
        run_alone(program)
        shutil.rmtree(workspace.job_dir(program.name))

    names = [program.name for program in ours + peers]
    logger.info("Taking turns: %s.", ", ".join(names))
    records = take_turns(ours + importer + peers + probes, workspace.turn_seconds)
    task = lookup_task(settings.data.task_name)
    result = summarize(records, flops, task.metrics[0] if task else None if pooled else "loss")
    for name, own in result["programs"].items():
        own |= theirs.get(name) or workspace.arithmetic(name)
    for name, text in variants.items():
        result["programs"][name]["variant"] = text
    _warn_of_weak_figures(result)
    return result


def summarize(
    records: Mapping[str, Record], flops: Mapping[str, int | None], metric: str | None
) -> dict[str, Any]:
    """The figures of the programs that `flops` names, and their ratios to the baseline's."""
    probes = {name: record for name, record in records.items() if name.startswith("matmul_")}
    programs = {
        name: figures.training_figures(records[name], list(probes.values()), needed, metric)
        for name, needed in flops.items()
    }
    baseline = "hf_grouped" if "hf_grouped" in programs else next(iter(programs))
    base = programs[baseline]
    import_seconds = records["import"].seconds if "import" in records else None
    for name, own in programs.items():
        own["speed_ratio"] = figures.ratio(own["tokens_per_second"], base["tokens_per_second"])
        own["command_ratio"] = figures.ratio(base["seconds"], own["seconds"])
        if name not in peer_jobs.SCRIPTS:
            own["first_step_to_import"] = figures.ratio(own["first_step_seconds"], import_seconds)
    shared = figures.shared_stretch([records[name] for name in programs])
    return {
        "baseline": baseline,
        "programs": programs,
        **{f"{name}_gflops": figures.matmul_gflops(probe) for name, probe in probes.items()},
        "import_seconds": import_seconds,
        "shared_stretch": shared if len(programs) > 1 else None,
    }


def _split(variant: str) -> list[str]:
    try:
        return shlex.split(variant)
    except ValueError as error:
        raise InputError(f"--variant={variant} cannot be split into flags: {error}.") from None


def _probes(workspace: Workspace) -> list[Program]:
    pythons = {"xla": sys.executable, "torch": workspace.python_of_peers}
    probes = []
    for library, python in pythons.items():
        if python:
            job = {"library": library, "shape": figures.MATMUL_SHAPE}
            probe = workspace.peer(f"matmul_{library}", "run_matmul.py", job, python)
            probes.append(replace(probe, endless=True, share=PROBE_SHARE))
    return probes


def import_program(workspace: Workspace) -> Program:
    # It leaves by os._exit, as kjbert's commands do: the interpreter's teardown is no import.
    command = [sys.executable, "-c", f"{_IMPORT}; import os; os._exit(0)"]
    return Program("import", command, workspace.scratch / "import.log")


def _warn_of_weak_figures(result: Mapping[str, Any]) -> None:
    programs = result["programs"]
    for name, own in programs.items():
        if own["steady_steps"] < 5:
            logger.warning(
                "%s had %d steps clear of warm-up and validation, too few for a firm rate.",
                *(name, own["steady_steps"]),
            )
    for count in ("steps", "validations"):
        if len({own[count] for own in programs.values()}) > 1:
            logger.warning("The programs differ in their number of %s.", count)
    if result["shared_stretch"] is not None and result["shared_stretch"] < 0.5:
        logger.warning("The programs mostly trained at different times. Raise --max_steps.")
