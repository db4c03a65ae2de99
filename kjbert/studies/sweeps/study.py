"""Runs a sweep from its request to its results, and logs its plan and its estimated cost."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import psutil

from kjbert.config.defaults import current_defaults
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import InputError, RunError
from kjbert.runtime.planning.cores import memory_limit, usable_cores
from kjbert.runtime.planning.plan import cores_to_use
from kjbert.studies.sweeps.costs import Budget, disk_bytes
from kjbert.studies.sweeps.design import MARKER, describe
from kjbert.studies.sweeps.outputs import Outputs
from kjbert.studies.sweeps.request import Request
from kjbert.studies.sweeps.scheduler import Plan, Scheduler
from kjbert.studies.sweeps.search import FINALISTS, Search
from kjbert.studies.sweeps.store import Store
from kjbert.studies.sweeps.trials import Trial, TrialBuilder, check_groups, in_order
from kjbert.wording import count, duration

log = logging.getLogger(__name__)

_LISTED = 40  # the most settings that the log lists for a task and model, except in a dry run
_APPEAR_SECONDS = 65  # NFS may go on believing for a minute that a file does not exist.


def run_sweep(request: Request, ranks: ProcessGroup) -> None:
    """Check and run the missing trials of `request`. Raise `RunError` if any of them failed.

    Several `ranks` claim the trials through the directory, as separate commands would.
    """
    ranks.divide_cpus(request.num_cores or request.cores_per_trial)
    with ranks.stop("raise") as stop:
        store = Store(request.job_dir, prunes=request.is_search)
        request = replace(request, defaults=store.defaults)
        cores = cores_to_use(request.num_cores, usable_cores())
        builder = TrialBuilder(request.defaults, store.auto_keeps_best)
        checked = check_groups(request, builder)
        trials, free = in_order(checked), psutil.virtual_memory().available
        ranks.check_same({"the list of trials": " ".join(t.name for t in trials)}, quote=False)
        on_host = ranks.process_counts.on_host
        budget = Budget(request, trials, cores, memory_limit() // on_host, free // on_host)
        _log_defaults(request, trials)
        plan: Plan
        if request.is_search:
            plan = Search(store, request, checked, builder)
            _log_search(request, plan)
        else:
            plan = Plan(store, checked)
            plan.refresh()
            _log_trials(request, plan)
        if others := set(store.folder.list("trials")) - {trial.name for trial in plan.trials}:
            log.warning(
                f"{store.folder.path} holds {len(others)} trials with other flags, data or "
                "weights. They stay there, but the results are rewritten without them."
            )
        _log_costs(request, plan, budget)
        if request.dry_run:
            return

        _create(store, ranks)
        outputs = Outputs(store, request, plan.comparisons)
        stop.respond("defer")
        try:
            Scheduler(plan, budget).run(stop, outputs.write)
        except (KeyboardInterrupt, SystemExit):
            plan.refresh()
            outputs.write(final=True)
            log.info("Stopped. Run the same command again to go on.")
            raise
        ranks.exchange(None)  # All trials have ended, and only rank 0 writes from here on.
        if not ranks.leads:
            return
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


def _create(store: Store, ranks: ProcessGroup) -> None:
    """Create the sweep's directory, and refuse ranks that do not see the same one."""
    if ranks.leads:
        store.create()
    ranks.exchange(None)
    deadline = time.monotonic() + _APPEAR_SECONDS
    while not store.folder.exists(MARKER):
        if time.monotonic() > deadline:
            raise InputError(
                f"The ranks do not share {store.folder.path}. Give a --job-dir on a shared file "
                "system, or in a bucket."
            )
        time.sleep(0.2)
    ranks.exchange(None)


def _log_defaults(request: Request, trials: Sequence[Trial]) -> None:
    unset = {name for trial in trials for name in trial.job.unset}
    kept = [
        f"--{name}={request.defaults[name]}"
        for name, text in current_defaults().items()
        if name in unset and request.defaults[name] != text
    ]
    if kept:
        log.info("The sweep keeps the defaults that it began with: %s", " ".join(kept))


def _log_trials(request: Request, plan: Plan) -> None:
    finished, total = plan.store.finished, len(plan.trials)
    for each in plan.comparisons:
        log.info("%s, ranked by %s:", each.title, each.metric)
        shown = each.rows if request.dry_run else each.rows[:_LISTED]
        for values, trials in shown:
            done = sum(trial.name in finished for trial in trials)
            note = f" ({done} of {len(trials)} finished)" if done else ""
            log.info("  %s%s", describe(values) or "the flags as given", note)
        if more := len(each.rows) - len(shown):
            log.info("  and %d more, which --dry_run lists", more)
    seeds = ", ".join(seed.text for seed in request.seeds)
    left = total - len(finished)
    log.info(f"{total:,} trials (seeds: {seeds}): {len(finished)} finished, {left} to run.")


def _log_search(request: Request, search: Search) -> None:
    for group in search.groups:
        log.info("%s, ranked by %s, searches:", group.comparison.title, group.comparison.metric)
        for name, axis in group.space.items():
            log.info("  %s: %s", name, axis)
    only_time = request.max_minutes and not request.max_trials
    limits = [] if only_time else [count(request.search_limit, "setting")]
    limits += [duration(60 * request.max_minutes)] if request.max_minutes else []
    store, (first, *further) = search.store, (seed.text for seed in request.seeds)
    finals = f"; then the best {FINALISTS} also with {', '.join(further)}" if further else ""
    log.info(
        f"Budget: {' or '.join(limits)}, with seed {first}{finals}. So far {len(store.finished)} "
        f"finished and {len(store.pruned)} stopped early, in {duration(search.seconds)}."
    )


def _log_costs(request: Request, plan: Plan, budget: Budget) -> None:
    store, groups = plan.store, len(plan.comparisons)
    if plan.is_open:  # the trials that were checked stand for those to come
        left = (plan.size or groups * request.search_limit) - len(store.pruned)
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
