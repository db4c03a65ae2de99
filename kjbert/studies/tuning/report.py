"""Renders the results of `tune` as scaling.html."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple

import numpy as np

from kjbert.reports import page
from kjbert.reports.markup import Markup
from kjbert.reports.page import Cell
from kjbert.reports.plots import Series, bar_plot, line_plot
from kjbert.studies.step_parts import PARTS
from kjbert.studies.tuning import candidates
from kjbert.studies.tuning.figures import SettingSpeed, recommend
from kjbert.studies.tuning.turns import Timings

_SETTING = ("Cores", "Devices", "Threads")
_TURNS = (
    "Each setting is a process that runs the job's real training step, with the tiles that the "
    "whole run would get. They take short turns on the same batches, and a turn is compared with "
    "the default's in the same round. A speed is the geometric mean of those ratios without their "
    "highest and lowest fifth; ranges and bars are 95% intervals."
)
_SPLIT = (
    "A few further steps of each setting are profiled, and each operation counts for the part of "
    "the model that it comes from. Attention is all of the layers but their feed-forward blocks: "
    "it includes its four projections, the layer norms and the head. Communication is XLA's sums "
    "across devices, and waiting for other devices. The native update sums the gradients itself, "
    "which counts as optimizer. Other is the time outside the step's program, mostly Python."
)


def render_report(
    results: Sequence[SettingSpeed], timings: Timings, facts: Mapping[str, str], flags: str
) -> str:
    """Return the page. `facts` describes the job and the machine, and `flags` is tuned.flags."""
    chosen, verdict = recommend(results)
    ranked = sorted(results, key=lambda result: -result.relative)
    summary = page.paragraph(verdict), page.table((), facts.items()), page.preformatted(flags)
    split = _split(results[0]), page.paragraph(_SPLIT), _parts(ranked)
    blocks = [
        page.section("Result", *summary),
        page.section("Scaling", *_scaling(results)),
        page.section("Settings", _speeds(ranked, chosen), page.paragraph(_TURNS)),
        page.section("Where a step's time goes", *split),
    ]
    if timings.left_out:
        rows = (
            [*astuple(one.plan), ", ".join(one.roles), why] for one, why in timings.left_out.items()
        )
        blocks.append(page.section("Left out", page.table((*_SETTING, "Role", "Reason"), rows)))
    return page.render_page("Cores, devices and threads", *blocks)


def _series(
    results: Sequence[SettingSpeed],
    role: str,
    count: str,
    base: SettingSpeed,
    per_core: bool = False,
) -> Series:
    """Plot the speed of one role's settings relative to `base`, against the plan's `count`."""
    members = [result for result in results if role in result.candidate.roles]
    members.sort(key=lambda result: getattr(result.candidate.plan, count))
    x = [getattr(result.candidate.plan, count) for result in members]
    y = np.array([result.relative for result in members]) / base.relative / (x if per_core else 1)
    # Both speeds were measured against the default's, so both intervals count.
    margins = [0 if one is base else math.hypot(_margin(one), _margin(base)) for one in members]
    factors = np.exp(np.where(np.isfinite(margins), margins, 0))
    return Series(role if members else "", x, y, y / factors, y * factors, line=len(members) > 1)


def _margin(result: SettingSpeed) -> float:
    return math.log(result.high / result.relative)


def _scaling(results: Sequence[SettingSpeed]) -> list[Markup]:
    figures, notes = [], []
    single = next(
        (result for result in results if result.candidate.plan == candidates.ONE_CORE), None
    )
    if single is None:
        notes.append(page.warning("One core alone was not timed, so there is no speed-up to show."))
    else:
        roles = [candidates.EQUAL, candidates.CORES, candidates.JAX_DEFAULT]
        automatic = [r.candidate for r in results if candidates.AUTOMATIC in r.candidate.roles]
        if any(candidates.EQUAL not in one.roles for one in automatic):
            roles.append(candidates.AUTOMATIC)
        cores = sorted({result.candidate.plan.cores for result in results})
        speed_ups = [_series(results, role, "cores", single) for role in roles]
        efficiencies = [_series(results, role, "cores", single, per_core=True) for role in roles]
        figures += [
            line_plot(
                [*speed_ups, Series("ideal", cores, cores, faint=True)],
                title="Speed-up",
                x_title="cores",
                y_title="speed over one core's",
                y_from_zero=True,
            ),
            line_plot(
                efficiencies,
                title="Efficiency",
                x_title="cores",
                y_title="speed-up per core",
                references={"ideal": 1.0},
                y_from_zero=True,
            ),
        ]
    for role, count in ((candidates.DEVICES, "devices"), (candidates.THREADS, "threads")):
        series = _series(results, role, count, results[0])
        if any(role in result.candidate.roles for result in results[1:]):
            figures.append(
                line_plot(
                    [series],
                    title=f"{count.capitalize()}, on all cores",
                    x_title=count,
                    y_title="speed over the default's",
                    x_scale="category",
                    references={"train's default": 1.0},
                    y_from_zero=True,
                )
            )
    return [*notes, page.plots(*figures)]


def _speeds(ranked: Sequence[SettingSpeed], chosen: SettingSpeed) -> Markup:
    header = (
        "Step (ms)",
        "Tokens/s",
        "Speed over default",
        "Range",
        "Predicted",
        "Speed-up",
        "Efficiency",
    )
    rows = (
        [
            *astuple(result.candidate.plan),
            Cell(1000 * result.step_seconds, 1),
            Cell(result.tokens_per_second, 0),
            Cell(result.relative, 3, strong=result is chosen),
            f"{result.low:.2f}–{result.high:.2f}" if 0 < result.low < result.high else None,
            Cell(result.predicted, 2),
            Cell(result.speed_up, 2),
            Cell(result.efficiency, 2),
            result.rounds,
            ", ".join(result.candidate.roles),
        ]
        for result in ranked
    )
    caption = "Fastest first. The one in tuned.flags is bold."
    return page.table((*_SETTING, *header, "Turns", "Role"), rows, caption=caption)


def _split(default: SettingSpeed) -> Markup:
    shares = {_title(part): share for part, share in default.warm_up.shares.items()}
    shares["communication"] = shares.pop("summing") + shares.pop("waiting")
    shares["other"] = shares.pop("other")  # last
    bars = {
        f"{part} ({share:.0%})": 1000 * share * default.step_seconds
        for part, share in shares.items()
    }
    return page.plots(bar_plot(bars, title="A step with train's default", x_title="milliseconds"))


def _title(part: str) -> str:
    return part.replace("_", "-")


def _parts(ranked: Sequence[SettingSpeed]) -> Markup:
    rows = (
        [
            *astuple(result.candidate.plan),
            *(Cell(100 * result.warm_up.shares[part], 1) for part in PARTS),
            Cell(result.warm_up.peak_bytes / 1e9, 2),
        ]
        for result in ranked
    )
    header = (*_SETTING, *(_title(part).capitalize() for part in PARTS), "Peak memory (GB)")
    return page.table(header, rows, caption="Percent of each setting's step.")
