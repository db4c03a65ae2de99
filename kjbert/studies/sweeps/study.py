"""A sweep from its request to its results."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from kjbert.config.defaults import current_defaults
from kjbert.errors import RunError
from kjbert.runtime.cores import memory_limit, usable_cores
from kjbert.runtime.plan import cores_to_use
from kjbert.runtime.signals import Stop
from kjbert.studies.sweeps.costs import Budget, disk_bytes
from kjbert.studies.sweeps.design import describe, expand
from kjbert.studies.sweeps.outputs import Outputs
from kjbert.studies.sweeps.request import Request
from kjbert.studies.sweeps.scheduler import Scheduler
from kjbert.studies.sweeps.store import Store
from kjbert.studies.sweeps.trials import Comparison, Trial, check_groups, in_order
from kjbert.wording import count, duration

log = logging.getLogger(__name__)

_LISTED = 40  # settings of a group, unless it is a dry run


def run_sweep(request: Request) -> None:
    with Stop("raise", command=True) as stop:
        store = Store(request.job_dir)
        request = replace(request, defaults=store.defaults)
        groups, cores = expand(request), cores_to_use(request.num_cores, usable_cores())
        comparisons = check_groups(request, groups)
        trials = in_order(comparisons)
        budget = Budget(request, trials, cores, memory_limit(), psutil.virtual_memory().available)
        store.refresh(trials)
        _show_defaults(request, trials)
        _show_trials(request, comparisons, trials, store)
        _show_costs(request, len(comparisons), budget, store)
        if request.dry_run:
            return

        store.create()
        outputs = Outputs(store, request, comparisons)
        metrics = {trial.name: each.metric for each in comparisons for trial in each.trials}
        stop.respond("defer")
        try:
            Scheduler(store, budget, metrics).run(stop, outputs.write)
        except (KeyboardInterrupt, SystemExit):
            store.refresh(trials)
            outputs.write(final=True)
            log.info("Stopped. Run the same command again to go on.")
            raise
        outputs.write(final=True)
    for line in outputs.conclusions():
        log.info("%s", line)
    log.info("See %s", store.folder.url("report.html"))
    if store.failed:
        raise RunError(
            f"{len(store.failed)} of {len(trials)} trials failed; "
            f"{store.folder.url('results.csv')} says why. The same command tries them again."
        )


def _show_defaults(request: Request, trials: Sequence[Trial]) -> None:
    unset = {name for trial in trials for name in trial.job.origin.unset}
    kept = [
        f"--{name}={request.defaults[name]}"
        for name, text in current_defaults().items()
        if name in unset and request.defaults[name] != text
    ]
    if kept:
        log.info("The sweep keeps the defaults that it began with: %s", " ".join(kept))


def _show_trials(
    request: Request, comparisons: Sequence[Comparison], trials: Sequence[Trial], store: Store
) -> None:
    for each in comparisons:
        log.info("%s, ranked by %s:", each.title, each.metric)
        shown = each.rows if request.dry_run else each.rows[:_LISTED]
        for setting, own in shown:
            done = sum(trial.name in store.finished for trial in own)
            note = f" ({done} of {len(own)} finished)" if done else ""
            log.info("  %s%s", describe(setting.values) or "the flags as given", note)
        if more := len(each.rows) - len(shown):
            log.info("  and %d more, which --dry_run lists", more)
    seeds = ", ".join(seed.text for seed in request.seeds)
    log.info(
        "%s trials (seeds: %s): %d finished, %d to run.",
        *(f"{len(trials):,}", seeds, len(store.finished), len(trials) - len(store.finished)),
    )
    if others := set(store.folder.list("trials")) - {trial.name for trial in trials}:
        log.warning(
            "%s holds %d trials with other flags, data or weights. They stay there, but the "
            "results are rewritten without them.",
            *(store.folder.path, len(others)),
        )


def _show_costs(request: Request, groups: int, budget: Budget, store: Store) -> None:
    missing = [trial for trial in budget.trials if trial.name not in store.finished]
    if not missing:
        return
    costs = [budget.costs[trial.name] for trial in missing]
    widths, largest = sorted({cost.cores for cost in costs}), max(cost.memory for cost in costs)
    running = min(len(missing), budget.at_once(widths[-1], largest))
    each = " or ".join(map(str, widths))
    log.info("%d at once on %s, %s each.", running, count(budget.cores, "core"), each)
    seconds = budget.seconds_left(store.finished, {trial.name: 0.0 for trial in missing})
    kept = {"best": groups, "all": len(missing), "none": 0}[request.keep_models]
    disk = disk_bytes(missing, running, kept)
    log.info(
        "Estimate: %.2f hours (%s), %.1f GB of memory, %.1f GB of disk. %s",
        *(seconds / 3600, duration(seconds), running * largest / 1e9, disk / 1e9),
        "The time goes by the finished trials."
        if store.finished
        else "The time is a rough guess until trials have finished.",
    )
    if largest > budget.memory:
        log.warning("One trial may need more than the %.1f GB of free memory.", budget.memory / 1e9)
    if not store.folder.is_remote:
        path = Path(store.folder.path).absolute()
        free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
        if disk > free:
            log.warning("Only %.1f GB of disk are free. Choose a --job-dir with more.", free / 1e9)
