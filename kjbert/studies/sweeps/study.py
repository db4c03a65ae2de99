"""Runs a sweep from its request to its results, and logs its plan and its estimated cost."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import psutil

from kjbert.config.defaults import current_defaults
from kjbert.errors import RunError
from kjbert.runtime.planning.cores import memory_limit, usable_cores
from kjbert.runtime.planning.plan import cores_to_use
from kjbert.runtime.signals import Stop
from kjbert.studies.sweeps.costs import Budget, disk_bytes
from kjbert.studies.sweeps.design import Group, describe, expand
from kjbert.studies.sweeps.outputs import Outputs
from kjbert.studies.sweeps.request import MAX_SEARCH_TRIALS, Request
from kjbert.studies.sweeps.scheduler import Plan, Scheduler
from kjbert.studies.sweeps.search import FINALISTS, Search
from kjbert.studies.sweeps.store import Store
from kjbert.studies.sweeps.trials import Comparison, Trial, TrialBuilder, check_groups, in_order
from kjbert.wording import count, duration

log = logging.getLogger(__name__)

_LISTED = 40  # settings of a group, unless it is a dry run


def run_sweep(request: Request) -> None:
    """Check and run the missing trials of `request`. Raise `RunError` if any of them failed."""
    with Stop("raise", command=True) as stop:
        store = Store(request.job_dir, prunes=request.is_search)
        request = replace(request, defaults=store.defaults)
        groups, cores = expand(request), cores_to_use(request.num_cores, usable_cores())
        plan, checked = _plan(request, groups, store)
        budget = Budget(request, checked, cores, memory_limit(), psutil.virtual_memory().available)
        plan.refresh()
        _show_defaults(request, checked)
        if isinstance(plan, Search):
            _show_search(request, plan)
        else:
            _show_trials(request, plan.comparisons, plan.trials, store)
        _show_others(plan)
        _show_costs(request, plan, budget)
        if request.dry_run:
            return

        store.create()
        outputs = Outputs(store, request, plan.comparisons)
        stop.respond("defer")
        try:
            Scheduler(plan, budget).run(stop, outputs.write)
        except (KeyboardInterrupt, SystemExit):
            plan.refresh()
            outputs.write(final=True)
            log.info("Stopped. Run the same command again to go on.")
            raise
        outputs.write(final=True)
    for line in outputs.conclusions():
        log.info("%s", line)
    for line in outputs.warnings():
        log.warning("%s", line)
    log.info("See %s", store.folder.url("report.html"))
    if store.failed:
        raise RunError(
            f"{len(store.failed)} of {len(plan.trials)} trials failed; "
            f"{store.folder.url('results.csv')} says why. The same command tries them again."
        )


def _plan(request: Request, groups: list[Group], store: Store) -> tuple[Plan, list[Trial]]:
    """Return the plan, and the trials that were checked to make it."""
    builder = TrialBuilder(request.defaults, store.auto_keeps_best)
    checked = check_groups(request, groups, builder)
    plan = Search(store, request, checked, builder) if request.is_search else Plan(store, checked)
    return plan, in_order(checked)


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
        for setting, seed_trials in shown:
            done = sum(trial.name in store.finished for trial in seed_trials)
            note = f" ({done} of {len(seed_trials)} finished)" if done else ""
            log.info("  %s%s", describe(setting.values) or "the flags as given", note)
        if more := len(each.rows) - len(shown):
            log.info("  and %d more, which --dry_run lists", more)
    seeds = ", ".join(seed.text for seed in request.seeds)
    log.info(
        "%s trials (seeds: %s): %d finished, %d to run.",
        *(f"{len(trials):,}", seeds, len(store.finished), len(trials) - len(store.finished)),
    )


def _show_search(request: Request, search: Search) -> None:
    for each, space in zip(search.comparisons, search.spaces, strict=True):
        log.info("%s, ranked by %s, searches:", each.title, each.metric)
        for name, axis in space.items():
            log.info("  %s: %s", name, axis)
    limits = [count(request.max_trials, "setting")] if request.max_trials else []
    limits += [duration(60 * request.max_minutes)] if request.max_minutes else []
    store, (first, *further) = search.store, (seed.text for seed in request.seeds)
    log.info(
        "Budget: %s, with seed %s%s. So far %d finished and %d stopped early, in %s.",
        *(" or ".join(limits), first),
        f"; then the best {FINALISTS} also with {', '.join(further)}" if further else "",
        *(len(store.finished), len(store.pruned), duration(search.seconds)),
    )


def _show_others(plan: Plan) -> None:
    store = plan.store
    if others := set(store.folder.list("trials")) - {trial.name for trial in plan.trials}:
        log.warning(
            "%s holds %d trials with other flags, data or weights. They stay there, but the "
            "results are rewritten without them.",
            *(store.folder.path, len(others)),
        )


def _show_costs(request: Request, plan: Plan, budget: Budget) -> None:
    store, groups = plan.store, len(plan.comparisons)
    if plan.is_open:  # the trials that were checked stand for those to come
        left = (plan.size or groups * (request.max_trials or MAX_SEARCH_TRIALS)) - len(store.pruned)
        missing = list(islice(cycle(budget.trials), left - len(store.finished)))
    else:
        budget.cover(plan.trials)
        missing = [trial for trial in plan.trials if not store.is_settled(trial)]
    if not missing:
        return
    costs = [budget.costs[trial.name] for trial in missing]
    widths, largest = sorted({cost.cores for cost in costs}), max(cost.memory for cost in costs)
    running = min(len(missing), budget.at_once(widths[-1], largest))
    each = " or ".join(map(str, widths))
    log.info("%d at once on %s, %s each.", running, count(budget.cores, "core"), each)
    if isinstance(plan, Search) and plan.is_open:
        seconds = sum(cost.seconds for cost in costs) / running
        if request.max_minutes:
            last = max(cost.seconds for cost in costs)
            seconds = min(seconds, max(0, 60 * request.max_minutes - plan.seconds) + last)
        basis = "The time is a rough guess, with no trial stopped early."
    else:
        seconds = budget.seconds_left(store.finished, {trial.name: 0.0 for trial in missing})
        basis = "The time is a rough guess until trials have finished."
        basis = "The time goes by the finished trials." if store.finished else basis
    kept = {"best": groups, "all": len(missing), "none": 0}[request.keep_models or "best"]
    disk = disk_bytes(missing, running, kept)
    log.info(
        "Estimate: %.2f hours (%s), %.1f GB of memory, %.1f GB of disk. %s",
        *(seconds / 3600, duration(seconds), running * largest / 1e9, disk / 1e9, basis),
    )
    if largest > budget.memory:
        log.warning("One trial may need more than the %.1f GB of free memory.", budget.memory / 1e9)
    if not store.folder.is_remote:
        path = Path(store.folder.path).absolute()
        free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
        if disk > free:
            log.warning("Only %.1f GB of disk are free. Choose a --job-dir with more.", free / 1e9)
