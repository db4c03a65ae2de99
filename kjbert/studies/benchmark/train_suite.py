"""The suites that time whole training jobs."""

import logging
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kjbert.config.settings import JobSettings, Stages
from kjbert.data.glue import lookup_task
from kjbert.errors import InputError
from kjbert.studies.benchmark import figures, inputs, peer_jobs
from kjbert.studies.benchmark.arena import Arena
from kjbert.studies.benchmark.process import Program, Record
from kjbert.studies.benchmark.turns import run_alone, take_turns
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

VALIDATION_ROWS = 5000
LONG_VALIDATION_ROWS = 64
PROBE_SHARE = 0.2
_IMPORT = "from kjbert.runtime.frameworks import import_keras_nlp; import_keras_nlp()"


def run_long_texts(arena: Arena) -> dict[str, Any]:
    data = arena.settings().data
    # A job that names all its files no longer takes its folder from $GLUE_DIR.
    task, flags = inputs.glue_task(data), ["--max_seq_length=512", f"--data_dir={data.data_dir}"]
    for key, count in (("train", None), ("eval", LONG_VALIDATION_ROWS)):
        rows = list(inputs.long_texts(inputs.glue_rows(data, key)))[:count]
        path = inputs.write_glue(arena.folder("generated") / f"{key}.tsv", task, key, rows)
        flags.append(f"--{key}_dataset_path={path}")
    arena.job_flags = [*arena.job_flags, *flags]
    return run(arena)


def run_much_validation(arena: Arena) -> dict[str, Any]:
    data = arena.settings().data
    rows = inputs.repeated(inputs.glue_rows(data, "eval"), VALIDATION_ROWS)
    path = arena.folder("generated") / "eval.tsv"
    inputs.write_glue(path, inputs.glue_task(data), "eval", rows)
    arena.job_flags = ["--num_eval_per_epoch=4", *arena.job_flags, f"--eval_dataset_path={path}"]
    return run(arena)


def run(arena: Arena) -> dict[str, Any]:
    variants = {f"variant_{number}": text for number, text in enumerate(arena.variants, 1)}
    extras: dict[str, list[str]] = {"kjbert": []} if "kjbert" in arena.programs else {}
    extras |= {name: _split(text) for name, text in variants.items()}
    settings = arena.settings()
    jobs = {name: arena.settings(*flags) for name, flags in extras.items()}
    jobs |= dict.fromkeys(arena.peers, settings)
    for each in jobs.values():
        check_job(each)
    sizes = {model: open_source(model).architecture for model in {j.model for j in jobs.values()}}
    for each in jobs.values():
        each.training.applied_to(sizes[each.model])
    # The matmul limit is that of full fine-tuning.
    flops = {
        name: None if each.training.freeze_layers else figures.needed_flops(sizes[each.model])
        for name, each in jobs.items()
    }
    job = peer_jobs.describe_job(settings, arena.folder("rows")) if arena.peers else {}
    ours = [arena.train(name, *flags) for name, flags in extras.items()]
    theirs = {name: peer_jobs.arithmetic(name) for name in arena.peers}
    peers = [arena.peer(name, peer_jobs.SCRIPTS[name], job | theirs[name]) for name in theirs]
    probes = _probes(arena)
    importer = [import_program(arena)] if ours else []

    logger.info("Preparing. The jobs go to a scratch folder, not to --job-dir.")
    for peer in {tuple(peer.command[:2]): peer for peer in peers}.values():
        arena.rehearse_imports(peer)
    for program in importer:
        run_alone(program)
    for program in ours if arena.cache == "warm" else ():
        logger.info("Running %s once, untimed.", program.name)
        run_alone(program)
        shutil.rmtree(arena.job_dir(program.name))

    names = [program.name for program in ours + peers]
    logger.info("Taking turns: %s.", ", ".join(names))
    records = take_turns(ours + importer + peers + probes, arena.turn_seconds)
    task = lookup_task(settings.data.task_name)
    result = summarize(records, flops, task.metrics[0] if task else None)
    for name, own in result["programs"].items():
        own |= theirs.get(name) or arena.arithmetic(name)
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


def check_job(settings: JobSettings) -> None:
    if settings.stages not in (Stages(), Stages(evaluate=False)):
        raise InputError(
            "The benchmark times jobs that train and validate. Leave out --mode, --do_predict and "
            "--test_dataset_path; --suite=predict times prediction."
        )
    if settings.output.model_export_path:
        raise InputError("The benchmark keeps no model. Leave out --model_export_path.")


def _probes(arena: Arena) -> list[Program]:
    pythons = {"xla": sys.executable, "torch": arena.peers_python}
    probes = [
        arena.peer(
            f"matmul_{library}",
            "run_matmul.py",
            {"library": library, "shape": figures.MATMUL_SHAPE},
            python,
        )
        for library, python in pythons.items()
        if python
    ]
    return [replace(probe, endless=True, share=PROBE_SHARE) for probe in probes]


def import_program(arena: Arena) -> Program:
    # It leaves by os._exit, as kjbert's commands do: the interpreter's teardown is no import.
    command = [sys.executable, "-c", f"{_IMPORT}; import os; os._exit(0)"]
    return Program("import", command, arena.scratch / "import.log")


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
