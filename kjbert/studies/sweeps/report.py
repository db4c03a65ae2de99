"""Renders a sweep's report.html and its plots."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from kjbert.reports import page
from kjbert.reports.markup import Markup, element
from kjbert.reports.plots import COLOURS, Scale, Series, line_plot, spread
from kjbert.studies.sweeps.design import describe
from kjbert.studies.sweeps.pruning import QUARTERS
from kjbert.studies.sweeps.ranking import (
    TIME,
    Ranking,
    SettingScores,
    along,
    as_loss,
    drift,
    ranked,
    within_spread,
)
from kjbert.studies.sweeps.store import Record
from kjbert.studies.sweeps.trials import Trial
from kjbert.wording import count

# They change the numbers in a step, and not its work.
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
    rankings: Sequence[Ranking],
    design: str,
    failed: Mapping[str, Record],
    kept: Mapping[str, Trial],
) -> tuple[str, dict[str, str]]:
    """Return the page, and each plot by its file's name."""
    trials = {trial.name: trial for each in rankings for trial in each.comparison.trials}
    done = {trial.name for each in rankings for trial in each.best_trials()}
    state = f"{len(done)} of {len(trials)} trials have finished"
    if design == "adaptive":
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
            if len(line := each.compared_along(flag)) < 2:
                continue
            parts.append(element("h3", flag))
            if design == "adaptive":
                plots = {"score": _scatter(each, flag)}
            else:
                plots = _plots(each, flag, _lines(each.rows, flag, line, design))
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
        unbiased = ranking.unbiased_score()
        sentences.append("That score is optimistic, since the same rows chose the setting.")
        if unbiased is not None:
            sentences.append(
                f"Chosen on half of the rows and scored on the rest, the best has {unbiased:.4f}."
            )
    close = [within_spread(best, other, metric) for other in others]
    if others and deviation is None:
        sentences.append("With one seed the spread is unknown, so the lead may be chance.")
    elif any(close):
        sentences.append(
            f"Other settings within the spread of it: {close.count(True)} of {len(others)}."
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
    metric, share = record["metric"], record["quarter"] / QUARTERS
    return (
        f"stopped early at {share:.0%} of its steps, with {metric} {record['scores'][metric]:.4f}"
    )


def _verdicts(ranking: Ranking, flag: str, line: Sequence[SettingScores]) -> str:
    sentences = [f"With {held}."] if (held := describe(ranking.anchor.without(flag))) else []
    sentences.append(_verdict(line, flag, ranking.metric))
    if len(ranked(line, TIME)) > 1:
        sentences.append(_time_verdict(line, flag, drift(ranking.rows)))
    return " ".join(sentences)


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
    answers = ["drift" if row in drifted else within_spread(best, row, name) for row in compared]
    for answer, phrase in (
        ("drift", "within the machine's drift of it"),
        (True, "within the spread of it"),
        (False, f"{worse} beyond the spread"),
        (None, "too few seeds to tell"),
    ):
        if alike := [row for row, entry in zip(compared, answers, strict=True) if entry == answer]:
            parts.append(f"{phrase}: {', '.join(_label(row, flag) for row in alike)}")
    return "; ".join(parts) + "."


def _time_verdict(line: Sequence[SettingScores], flag: str, ratio: float) -> str:
    order = ranked(line, TIME)
    if flag in _SAME_WORK and len({r.get("steps") for row in line for r in row.records}) == 1:
        return "All values do the same work, so their times differ only by the machine's drift."
    bound = ratio * fmean(order[0].samples(TIME))
    return _verdict(line, flag, TIME, [row for row in order if fmean(row.samples(TIME)) <= bound])


def _label(row: SettingScores, flag: str) -> str:
    return (row.values[flag] or "not set") + (" (a seed failed)" if row.failed else "")


def _lines(
    rows: Sequence[SettingScores], flag: str, line: list[SettingScores], design: str
) -> dict[str, list[SettingScores]]:
    """A small grid is drawn whole, with a line for each value of the other flags."""
    anchors = {describe(row.without(flag)): row for row in rows}
    if design != "grid" or len(anchors) > len(COLOURS):
        return {"": line}
    return {name: along(rows, flag, anchor) for name, anchor in anchors.items()}


def _x_axis(
    rows: Iterable[SettingScores], flag: str
) -> tuple[Scale, Callable[[SettingScores], str | float]]:
    texts = {row.values[flag] for row in rows}
    scale: Scale
    try:
        numbers = [float(text) for text in texts]
        scale = "log" if min(numbers) > 0 and max(numbers) >= 8 * min(numbers) else "linear"
        scale = scale if all(map(math.isfinite, numbers)) else "category"
    except ValueError:
        scale = "category"

    def x(row: SettingScores) -> str | float:
        return (row.values[flag] or "not set") if scale == "category" else float(row.values[flag])

    return scale, x


def _scatter(ranking: Ranking, flag: str) -> Markup:
    metric, order = ranking.metric, ranking.order
    scale, x = _x_axis(ranking.rows, flag)
    series = [Series("finished", [*map(x, order)], [r.mean(metric) for r in order], line=False)]
    if early := [(x(r), r.pruned["scores"][metric]) for r in ranking.rows if r.pruned]:
        places, scores = zip(*early, strict=True)
        series.append(Series("stopped early", places, scores, line=False))
    return line_plot(
        series, title=f"{metric} by {flag}", x_title=flag, y_title=metric, x_scale=scale
    )


def _plots(
    ranking: Ranking, flag: str, lines: Mapping[str, list[SettingScores]]
) -> dict[str, Markup]:
    task, metric, majority = ranking.comparison.task, ranking.metric, ranking.majority
    scale, x = _x_axis((row for line in lines.values() for row in line), flag)

    def plot(name: str, title: str, y_title: str, references: Mapping[str, float]) -> Markup:
        series = [
            spread(key, {x(row): row.samples(name) for row in line}, line=scale != "category")
            for key, line in lines.items()
            if any(row.records for row in line)
        ]
        return line_plot(
            series,
            title=f"{task.name}: {title} by {flag}" if task.name else f"{title} by {flag}",
            x_title=flag,
            y_title=y_title,
            x_scale=scale,
            references=references,
            y_from_zero=name == TIME,
        )

    if not any(row.records for line in lines.values() for row in line):
        return {}
    constant = {} if majority is None else {task.baseline.removeprefix("the "): majority}
    return {
        "score": plot(metric, metric, metric, constant),
        "time": plot(TIME, "training time", "seconds", {}),
    }


def _table(ranking: Ranking) -> Markup:
    metric, best = ranking.metric, ranking.order[0]
    words = {True: "yes", False: "no", None: "unknown"}
    lines: list[list[page.Value]] = []
    for row in [*ranking.order, *(row for row in ranking.rows if not row.records)]:
        against = "best" if row is best else words[within_spread(best, row, metric)]
        note = against if row.records else pruning_text(row.pruned) if row.pruned else None
        lines.append(
            [
                *(text or "not set" for text in row.values.values()),
                len(row.records),
                page.Cell(row.mean(metric), 4, strong=row is best),
                page.Cell(row.spread(metric), 4),
                page.Cell(row.mean("loss"), 4),
                page.Cell(row.mean(TIME), 1),
                f"{row.failed} failed" if row.failed else note,
            ]
        )
    scores = ("Seeds", f"Mean {metric}", "Spread", "Validation loss")
    return page.table(
        [*best.values, *scores, "Training, s", "Within the spread of the best"], lines
    )
