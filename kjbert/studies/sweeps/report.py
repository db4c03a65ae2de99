"""Renders a sweep's report.html and its plots."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from kjbert.reports import page
from kjbert.reports.markup import Markup, element
from kjbert.reports.plots import COLOURS, Scale, Series, line_plot, spread
from kjbert.studies.sweeps.design import describe
from kjbert.studies.sweeps.pruning import QUARTERS
from kjbert.studies.sweeps.ranking import TIME, Ranking, SettingScores, as_loss, ranked
from kjbert.studies.sweeps.store import Record
from kjbert.studies.sweeps.trials import Trial
from kjbert.wording import count

# These flags change the numbers that a step computes, but not how long it takes.
_SAME_WORK = ("learning_rate", "end_lr", "warmup_proportion", "weight_decay", "class_weights")
_LEGEND = (
    "Points are means over seeds, and bars one standard deviation either way. A difference is "
    "within the spread where two bars overlap. Training time is that of the steps alone. Trials "
    "run at different moments, so it also holds the drift of the machine's speed."
)
_SEARCH_LEGEND = (
    "A trial is stopped early if it is in the worse half after a quarter or a half of its steps. "
    "Its score is the best until then, not what it would have reached, and is not ranked. In a "
    "search all flags vary at once, so the points of a plot differ in the other flags too"
)


def render(
    rankings: Sequence[Ranking], failed: Mapping[str, Record], kept: Mapping[str, Trial]
) -> tuple[str, dict[str, str]]:
    """Return the page, and each plot by its file's name."""
    trials = {trial.name: trial for each in rankings for trial in each.comparison.trials}
    done = {trial.name for each in rankings for trial in each.best_trials()}
    state = f"{len(done)} of {len(trials)} trials have finished"
    if is_search := rankings[0].design == "adaptive":
        pruned = sum(bool(row.pruned) for each in rankings for row in each.rows)
        state += f", and {pruned} were stopped early. {_SEARCH_LEGEND}"
    blocks = [page.paragraph(f"{state}. {_LEGEND}")]
    if failed:
        lines = [[str(trials[name]), f"trials/{name}", r["error"]] for name, r in failed.items()]
        blocks.append(page.section("Failed trials", page.table(["Trial", "Folder", "Why"], lines)))
    files: dict[str, str] = {}
    for each in rankings:
        title = each.comparison.title
        if not each.order:
            blocks.append(page.section(title, page.paragraph("No trial has finished yet.")))
            continue
        parts = [page.paragraph(findings(each)), *map(page.warning, each.edge_warnings())]
        if trial := kept.get(each.comparison.group.folder):
            text = f"The best single trial ({trial}) has its model in trials/{trial.name}/model."
            parts.append(page.paragraph(text))
        for flag in each.anchor.values:
            if len(line := each.along(flag, each.anchor)) < 2:
                continue
            parts.append(element("h3", flag))
            if is_search:
                plots = {"score": _scatter(each, flag)}
            else:
                plots = _plots(each, flag, line)
                parts.append(page.paragraph(_verdicts(each, flag, line)))
            for kind, plot in plots.items():
                files[each.path(f"plots/{flag}-{kind}.svg")] = f"{plot}\n"
            parts.append(page.plots(*plots.values()))
        blocks.append(page.section(title, *parts, element("h3", "All settings"), _table(each)))
    return page.render_page("Sweep", *blocks), files


def findings(ranking: Ranking) -> str:
    """Return a few sentences about the best setting, and about how certain its lead is."""
    metric, majority, baseline = ranking.metric, ranking.majority, ranking.comparison.task.baseline
    best, *others = ranking.order
    mean, deviation, seeds = best.mean(metric), best.spread(metric), len(best.records)
    score = f"{metric} {mean:.4f}" + ("" if deviation is None else f" ± {deviation:.4f}")
    subject = f"Best: {describe(best.values)}, with" if best.values else "Mean"
    sentences = [f"{subject} {score} over {count(seeds, 'seed')}."]
    if others:
        sentences.append("That score is optimistic, since the same rows chose the setting.")
        if (unbiased := ranking.unbiased_score()) is not None:
            sentences.append(
                f"Chosen on half of the rows and scored on the rest, the best has {unbiased:.4f}."
            )
    close = [best.within_spread(other, metric) for other in others]
    if others and deviation is None:
        sentences.append("With one seed the spread is unknown, so the lead may be chance.")
    elif any(close):
        sentences.append(
            f"Other settings within the spread of it: {close.count(True)} of {len(close)}."
        )
    elif others and None not in close:
        sentences.append("Its lead over every other setting is beyond the spread.")
    assert mean is not None and majority is not None
    lead = as_loss(metric, majority) - as_loss(metric, mean)
    if lead <= 1e-12:
        sentences.append(f"It is no better than {baseline} ({majority:.4f}).")
    elif deviation is not None and lead <= deviation:
        sentences.append(f"Its lead over {baseline} ({majority:.4f}) is within the spread.")
    return " ".join(sentences)


def pruning_text(record: Record) -> str:
    """Return a phrase that says when a trial was pruned, and with what score."""
    share, score = record["quarter"] / QUARTERS, record["scores"][record["metric"]]
    return f"stopped early at {share:.0%} of its steps, with {record['metric']} {score:.4f}"


def _verdicts(ranking: Ranking, flag: str, line: Sequence[SettingScores]) -> str:
    """Say how the score and the training time change over the settings `line`, along `flag`."""
    sentences = [f"With {held}."] if (held := describe(ranking.anchor.without(flag))) else []
    sentences.append(_verdict(line, flag, ranking.metric))
    if len(order := ranked(line, TIME)) < 2:
        return " ".join(sentences)
    if flag in _SAME_WORK and len({r.get("steps") for row in line for r in row.records}) == 1:
        verdict = "All values do the same work, so their times differ only by the machine's drift."
    else:
        bound = ranking.drift() * fmean(order[0].samples(TIME))
        verdict = _verdict(line, flag, TIME, [r for r in order if fmean(r.samples(TIME)) <= bound])
    return " ".join([*sentences, verdict])


def _verdict(
    line: Sequence[SettingScores], flag: str, name: str, drifted: Sequence[SettingScores] = ()
) -> str:
    order = ranked(line, name)
    if len(order) < 2:
        return "Too few values have finished to compare."
    best = order[0]
    compared = [row for row in line if row.records and row is not best]
    word, worse = ("Fastest", "slower") if name == TIME else (f"Best {name}", "worse")
    parts = [f"{word} at {_label(best, flag)}"]
    answers = ["drift" if row in drifted else best.within_spread(row, name) for row in compared]
    for answer, phrase in (
        ("drift", "within the machine's drift of it"),
        (True, "within the spread of it"),
        (False, f"{worse} beyond the spread"),
        (None, "too few seeds to tell"),
    ):
        if alike := [row for row, entry in zip(compared, answers, strict=True) if entry == answer]:
            parts.append(f"{phrase}: {', '.join(_label(row, flag) for row in alike)}")
    return "; ".join(parts) + "."


def _label(row: SettingScores, flag: str) -> str:
    return (row.values[flag] or "not set") + (" (a seed failed)" if row.failed else "")


def _x_axis(rows: Sequence[SettingScores], flag: str) -> tuple[Scale, dict[SettingScores, Any]]:
    """Return the scale for plotting against `flag`, and each setting's place on it."""
    with suppress(ValueError):  # The values are not all numbers.
        places = {row: float(row.values[flag]) for row in rows}
        low, high = min(places.values()), max(places.values())
        if all(map(math.isfinite, places.values())):
            return ("log" if low > 0 and high >= 8 * low else "linear"), places
    return "category", {row: row.values[flag] or "not set" for row in rows}


def _scatter(ranking: Ranking, flag: str) -> Markup:
    metric, (scale, x) = ranking.metric, _x_axis(ranking.rows, flag)
    finished = [(x[row], row.mean(metric)) for row in ranking.order]
    early = [(x[row], row.pruned["scores"][metric]) for row in ranking.rows if row.pruned]
    series = [
        Series(name, [place for place, _ in points], [score for _, score in points], line=False)
        for name, points in (("finished", finished), ("stopped early", early))
        if points
    ]
    title = f"{metric} by {flag}"
    return line_plot(series, title=title, x_title=flag, y_title=metric, x_scale=scale)


def _plots(ranking: Ranking, flag: str, line: list[SettingScores]) -> dict[str, Markup]:
    """Plot the score and the training time of the settings `line` against `flag`."""
    task, metric, lines = ranking.comparison.task, ranking.metric, {"": line}
    # A small grid is drawn whole, with a line for each combination of the other flags.
    anchors = {describe(row.without(flag)): row for row in ranking.rows}
    if ranking.design == "grid" and len(anchors) <= len(COLOURS):
        lines = {name: ranking.along(flag, anchor) for name, anchor in anchors.items()}
    scale, x = _x_axis([row for rows in lines.values() for row in rows], flag)

    def plot(name: str, title: str, **options: Any) -> Markup:
        series = [
            spread(key, {x[row]: row.samples(name) for row in rows}, line=scale != "category")
            for key, rows in lines.items()
            if any(row.records for row in rows)
        ]
        title = f"{task.name}: {title} by {flag}" if task.name else f"{title} by {flag}"
        return line_plot(series, title=title, x_title=flag, x_scale=scale, **options)

    if not any(row.records for row in x):
        return {}
    baseline = {task.baseline.removeprefix("the "): ranking.majority}
    return {
        "score": plot(metric, metric, y_title=metric, references=baseline),
        "time": plot(TIME, "training time", y_title="seconds", y_from_zero=True),
    }


def _table(ranking: Ranking) -> Markup:
    metric, best = ranking.metric, ranking.order[0]
    words = {True: "yes", False: "no", None: "unknown"}
    lines = []
    for row in [*ranking.order, *(row for row in ranking.rows if not row.records)]:
        against = "best" if row is best else words[best.within_spread(row, metric)]
        note = against if row.records else pruning_text(row.pruned) if row.pruned else None
        line: list[page.Value] = [text or "not set" for text in row.values.values()]
        line += [len(row.records), page.Cell(row.mean(metric), 4, strong=row is best)]
        line += [page.Cell(row.spread(metric), 4), page.Cell(row.mean("loss"), 4)]
        line += [page.Cell(row.mean(TIME), 1), f"{row.failed} failed" if row.failed else note]
        lines.append(line)
    header = [*best.values, "Seeds", f"Mean {metric}", "Spread", "Validation loss", "Training, s"]
    return page.table([*header, "Within the spread of the best"], lines)
