"""Renders the results of `tune` as scaling.csv, tuned.flags and scaling.html."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from kjbert import formats
from kjbert.config import flagfile
from kjbert.config.settings import JobSettings
from kjbert.reports import page
from kjbert.reports.markup import Markup
from kjbert.reports.page import Cell
from kjbert.reports.plots import Series, bar_plot, line_plot
from kjbert.studies.tables import csv_text
from kjbert.studies.tuning import candidates
from kjbert.studies.tuning.candidates import CoreCandidate
from kjbert.studies.tuning.figures import SettingSpeed, recommend
from kjbert.studies.tuning.turns import Timings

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


def scaling_csv(results: Sequence[SettingSpeed], chosen: SettingSpeed, timings: Timings) -> str:
    """Return scaling.csv, with a row for each setting, including those that were left out."""
    timed, rows = {result.candidate: result for result in results}, []
    for candidate, status in (dict.fromkeys(timed, "timed") | timings.left_out).items():
        result = timed.get(candidate)
        row = asdict(candidate.plan) | {"roles": "; ".join(candidate.roles), "status": status}
        row |= {"recommended": result is chosen, **(_csv_figures(result) if result else {})}
        predicted = f"{result.predicted:.3g}" if result and result.predicted else None
        row |= {"format_version": formats.SCALING.version, "predicted_relative_speed": predicted}
        rows.append(row)
    return csv_text(rows)


def _csv_figures(result: SettingSpeed) -> dict[str, Any]:
    warm = result.warm_up
    figures = {
        "rounds": result.rounds,
        "step_seconds": result.step_seconds,
        "tokens_per_second": result.tokens_per_second,
        "relative_speed": result.relative,
        "relative_low": result.low,
        "relative_high": result.high if math.isfinite(result.high) else None,
        "speed_up": result.speed_up,
        "efficiency": result.efficiency,
        **{f"{part}_seconds": share * result.step_seconds for part, share in warm.shares.items()},
        "peak_bytes": warm.peak_bytes,
        "loss": warm.loss if math.isfinite(warm.loss) else None,
        "cpus": " ".join(map(str, warm.cpus)),
    }
    return {name: f"{v:.6g}" if isinstance(v, float) else v for name, v in figures.items()}


def tuned_flags(chosen: CoreCandidate, verdict: str, settings: JobSettings) -> str:
    """Return the flag file of `chosen`. It sets every core flag, so that no earlier value stays."""
    flags = chosen.flags
    notes = [*textwrap.wrap(verdict, 96), "Give this file after the job's own flags. 0: automatic."]
    lines = [
        flagfile.HEADER,
        *(f"# {note}" for note in notes),
        f"--num_cores={flags.num_cores or settings.cores.num_cores}",
        f"--num_devices={flags.num_devices}",
        f"--intra_op_parallelism_threads={flags.intra_op_parallelism_threads}",
        "# The batch that was timed, which --per_device_batch_size would tie to the devices.",
        f"--train_batch_size={settings.training.train_batch_size}",
    ]
    return "\n".join(lines) + "\n"


def render_report(
    results: Sequence[SettingSpeed], timings: Timings, facts: Mapping[str, str], flags: str
) -> str:
    """Return the page. `facts` describes the job and the machine, and `flags` is tuned.flags."""
    chosen, verdict = recommend(results)
    ranked = sorted(results, key=lambda result: -result.relative)
    summary = page.paragraph(verdict), page.table((), facts.items()), page.preformatted(flags)
    speeds = {result.candidate: _speed_cells(result, result is chosen) for result in ranked}
    speed_table = _table(speeds, "Fastest first. The one in tuned.flags is bold.")
    parts = {result.candidate: _part_cells(result) for result in ranked}
    part_table = _table(parts, "Percent of each setting's step.")
    split = _part_plot(results[0]), page.paragraph(_SPLIT), part_table
    blocks = [
        page.section("Result", *summary),
        page.section("Scaling", *_scaling_plots(results)),
        page.section("Settings", speed_table, page.paragraph(_TURNS)),
        page.section("Where a step's time goes", *split),
    ]
    if left_out := timings.left_out.items():
        reasons = {each: {"Role": ", ".join(each.roles), "Reason": why} for each, why in left_out}
        blocks.append(page.section("Left out", _table(reasons)))
    return page.render_page("Cores, devices and threads", *blocks)


def _table(cells: Mapping[CoreCandidate, Mapping[str, Any]], caption: str = "") -> Markup:
    """Return a table with a row for each setting: its plan, and then its `cells` by heading."""
    header = ["Cores", "Devices", "Threads", *next(iter(cells.values()))]
    rows = ([*asdict(each.plan).values(), *row.values()] for each, row in cells.items())
    return page.table(header, rows, caption=caption)


def _series(
    results: Sequence[SettingSpeed], role: str, count: str, base: SettingSpeed, per_x: bool = False
) -> Series:
    """Plot one role's speeds over `base`'s against the plan's `count`, divided by it if `per_x`."""
    members = [result for result in results if role in result.candidate.roles]
    members.sort(key=lambda result: getattr(result.candidate.plan, count))
    x = [getattr(result.candidate.plan, count) for result in members]
    y = np.array([result.relative for result in members]) / base.relative / (x if per_x else 1)
    # Both speeds were measured against the default's, so both intervals count.
    errors = {each.candidate: math.log(each.high / each.relative) for each in results}
    margins = [math.hypot(errors[each.candidate], errors[base.candidate]) for each in members]
    has_bar = np.isfinite(margins) & np.array([each is not base for each in members], bool)
    factors = np.exp(np.where(has_bar, margins, 0))
    return Series(role if members else "", x, y, y / factors, y * factors, line=len(members) > 1)


def _scaling_plots(results: Sequence[SettingSpeed]) -> list[Markup]:
    figures, notes = [], []
    from_zero = partial(line_plot, y_from_zero=True)
    if one_core := {each.candidate.plan: each for each in results}.get(candidates.ONE_CORE):
        roles = [candidates.EQUAL, candidates.CORES, candidates.JAX_DEFAULT]
        automatic = [r.candidate for r in results if candidates.AUTOMATIC in r.candidate.roles]
        if any(candidates.EQUAL not in each.roles for each in automatic):
            roles.append(candidates.AUTOMATIC)
        cores = sorted({result.candidate.plan.cores for result in results})
        plot = partial(from_zero, x_title="cores")
        lines = [_series(results, role, "cores", one_core) for role in roles]
        lines.append(Series("ideal", cores, cores, faint=True))
        figures.append(plot(lines, title="Speed-up", y_title="speed over one core's"))
        lines = [_series(results, role, "cores", one_core, per_x=True) for role in roles]
        plot = partial(plot, references={"ideal": 1.0})
        figures.append(plot(lines, title="Efficiency", y_title="speed-up per core"))
    else:
        notes.append(page.warning("One core alone was not timed, so there is no speed-up to show."))
    plot = partial(from_zero, x_scale="category", references={"train's default": 1.0})
    for role, count in ((candidates.DEVICES, "devices"), (candidates.THREADS, "threads")):
        if any(role in result.candidate.roles for result in results[1:]):
            lines = [_series(results, role, count, results[0])]
            title, y_title = f"{count.capitalize()}, on all cores", "speed over the default's"
            figures.append(plot(lines, title=title, x_title=count, y_title=y_title))
    return [*notes, page.plots(*figures)]


def _speed_cells(result: SettingSpeed, is_chosen: bool) -> dict[str, Any]:
    return {
        "Step (ms)": Cell(1000 * result.step_seconds, 1),
        "Tokens/s": Cell(result.tokens_per_second, 0),
        "Speed over default": Cell(result.relative, 3, strong=is_chosen),
        "Range": f"{result.low:.2f}–{result.high:.2f}" if 0 < result.low < result.high else None,
        "Predicted": Cell(result.predicted, 2),
        "Speed-up": Cell(result.speed_up, 2),
        "Efficiency": Cell(result.efficiency, 2),
        "Turns": result.rounds,
        "Role": ", ".join(result.candidate.roles),
    }


def _part_cells(result: SettingSpeed) -> dict[str, Any]:
    shares = result.warm_up.shares.items()
    cells = {part.replace("_", "-").capitalize(): Cell(100 * share, 1) for part, share in shares}
    return cells | {"Peak memory (GB)": Cell(result.warm_up.peak_bytes / 1e9, 2)}


def _part_plot(default: SettingSpeed) -> Markup:
    shares = {part.replace("_", "-"): share for part, share in default.warm_up.shares.items()}
    shares["communication"] = shares.pop("summing") + shares.pop("waiting")
    shares["other"] = shares.pop("other")  # This moves it to the end.
    step_ms = 1000 * default.step_seconds
    bars = {f"{part} ({share:.0%})": share * step_ms for part, share in shares.items()}
    return page.plots(bar_plot(bars, title="A step with train's default", x_title="milliseconds"))
