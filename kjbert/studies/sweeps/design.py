"""Expands a sweep's request into the settings to train. It reads no model and no data."""

import itertools
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kjbert.config.defaults import with_defaults
from kjbert.config.reader import Given
from kjbert.config.resolve import build_settings, check_complete, drop_overridden
from kjbert.config.settings import JobSettings
from kjbert.config.table import SECTION_OF, TRAIN_FLAGS, get_flag
from kjbert.errors import InputError
from kjbert.studies.sweeps.request import CROSSED, Range, Request, swept

log = logging.getLogger(__name__)

MAX_TRIALS = 20_000
MARKER = "sweep.json"
OUTPUTS = {"trials", "state", "plots", "results.csv", "summary.csv", "best.flags", "report.html"}


@dataclass(frozen=True)
class Setting:
    """One combination of the swept flags' values."""

    values: dict[str, str]  # of every flag that the design varies
    jobs: list[JobSettings]  # one for each seed


@dataclass(frozen=True)
class Group:
    """The settings of one task and model, which are compared only with each other."""

    values: dict[str, str]  # of the crossed flags that are swept
    flags: dict[str, Given]  # the same, as given
    folder: str  # for its own results; "" where it is the only group
    settings: list[Setting]  # for --design=one_at_a_time, the unchanged job comes first


def expand(request: Request) -> list[Group]:
    """Return the groups of settings. A search gets only those to check: values and range ends."""
    crossed = {name: request.axes[name] for name in CROSSED if name in request.axes}
    varied = {name: _ends(items) for name, items in request.axes.items() if name not in CROSSED}
    sizes = [len(values) for values in varied.values()]
    count = math.prod(sizes) if request.design == "grid" else sum(sizes) + 1
    count *= math.prod(map(len, crossed.values())) * len(request.seeds)
    if count > MAX_TRIALS:
        raise InputError(
            f"The sweep has {count:,} trials, and {MAX_TRIALS:,} is the most. Give --sweep fewer "
            "values, or try --design=one_at_a_time."
        )
    if request.design == "grid":
        changes = _product(varied)
    else:
        centre = {name: items[0] for name, items in varied.items() if request.is_search}
        changes = [centre, *(centre | {n: item} for n, items in varied.items() for item in items)]

    groups: list[Group] = []
    for fixed in _product(crossed):
        settings: dict[tuple[str, ...], Setting] = {}
        for change in changes:
            flags = {**request.base, **fixed, **change}
            jobs = jobs_of(request, flags)
            values = {name: value_text(name, _value(name, flags, jobs[0])) for name in varied}
            # An unset flag may still be chosen by the recipe, so it differs from any given value.
            may_choose = jobs[0].data.recipe != "classic" and not jobs[0].data.task_name
            key = (*values.values(), *(name for name in varied if may_choose and name in flags))
            settings.setdefault(key, Setting(values, jobs))
        names = {name: item.flag.write(item.value) for name, item in fixed.items()}
        distinct = [text for name, text in names.items() if len(crossed[name]) > 1]
        folder = _folder(distinct, [group.folder for group in groups]) if distinct else ""
        groups.append(Group(names, fixed, folder, list(settings.values())))
    steps = [job.training.max_steps for each in groups[0].settings for job in each.jobs]
    if "num_train_epochs" in varied and all(steps):
        log.warning("--max_steps overrides num_train_epochs, so all its values are one trial.")
    return groups


def describe(values: Mapping[str, str]) -> str:
    """Return flag values as text, such as "learning_rate=2e-05, optimizer=adam"."""
    return ", ".join(f"{name}={text or '(not set)'}" for name, text in values.items())


def jobs_of(request: Request, changes: Mapping[str, Given]) -> list[JobSettings]:
    """Return a job for each seed, with `changes` applied to the request's flags."""
    jobs = []
    for seed in request.seeds:
        flags = drop_overridden({**request.base, **changes, "seed": seed})
        job = with_defaults(build_settings(flags), request.defaults)
        if not (job.stages.train and job.stages.evaluate):
            raise InputError(
                "A sweep compares validation scores, so each trial trains and validates. Leave out "
                "--mode, --do_train and --do_eval."
            )
        check_complete(job)
        jobs.append(job)
    return jobs


def _ends(items: list[Given]) -> list[Given]:
    flag, value = items[0].flag, items[0].value
    if isinstance(value, Range):
        return [swept(flag, str(end)) for end in (value.low, value.high)]
    return items


def _product(axes: Mapping[str, Sequence[Given]]) -> list[dict[str, Given]]:
    return [dict(zip(axes, items, strict=True)) for items in itertools.product(*axes.values())]


def _value(name: str, flags: Mapping[str, Given], job: JobSettings) -> object:
    """Return a flag's value, whether it was given or is the default."""
    if name in flags:
        return flags[name].value
    return get_flag(job, name) if name in SECTION_OF else None


def value_text(name: str, value: object) -> str:
    """Return the value of the flag `name` as the sweep's tables show it."""
    flag = TRAIN_FLAGS[name]
    text = flag.write(value)
    return text.removesuffix(".0") if flag.kind == "float" else text


def _folder(texts: Sequence[str], taken: Sequence[str]) -> str:
    """Return a folder name, made of a group's flag values, that is not `taken`."""
    words = [re.sub(r"[^\w.-]+", "-", os.path.basename(text.rstrip("/")))[:60] for text in texts]
    stem = "_".join(word.strip(".-") or "none" for word in words)
    # Some file systems ignore case, and a folder must not take the name of the sweep's own files.
    used = {name.lower() for name in taken} | {*OUTPUTS, MARKER}
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name.lower() not in used)
