"""A run's `report.html`: the verdict and the next step first, and the training curves last."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from kjbert.data.examples import JobData
from kjbert.reports import page
from kjbert.reports.confidence import confidence_section
from kjbert.reports.markup import Markup
from kjbert.reports.mistakes import mistake_sections
from kjbert.reports.next_steps import RunFiles, next_steps
from kjbert.reports.plots import Series, bar_plot, line_plot
from kjbert.reports.summary import (
    NO_FINDINGS,
    chose_the_model,
    describe_difference,
    model_name,
    old_class_scores,
    teacher_speeds,
)
from kjbert.tasks import Task
from kjbert.tasks.task import CONFIDENCE
from kjbert.wording import count, duration, elide

_METRICS = {
    "f1": "F1",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "mcc": "MCC",
    "mse": "Mean squared error",
    "ndcg_at_10": "nDCG@10",
    "mrr_at_10": "MRR@10",
    "recall_at_10": "Recall@10",
    "map": "MAP",
}
_SPLITS = {"eval": "Validation", "eval_mismatched": "Validation, mismatched"}
_PHASES = {
    "startup": "Start-up",
    "compilation": "Compilation",
    "head": "Fitting the head",
    "steps": "Training steps",
    "waiting_for_data": "Waiting for data",
    "validation": "Validation",
    "saves": "Checkpoints",
    "export": "Export",
    "verdict": "Baseline and checks",
}
_SMOOTH_POINTS = 50


def render_report(
    metrics: dict[str, Any],
    history: Sequence[dict[str, Any]],
    flags: str,
    data: JobData,
    outcomes: np.ndarray | None,
    files: RunFiles,
) -> str:
    """Return the page for metrics.json, history.jsonl, run.flags and any validation `outcomes`."""
    task, rows = data.task, data.rows.get("eval")
    blocks = [_verdict(metrics, task)]
    if difference := metrics.get("difference"):
        blocks.append(_comparison(difference))
    training_file = data.name if data.train is not None else "train.csv"
    blocks.append(next_steps(task, metrics, files, training_file))
    if outcomes is not None:
        labels = data.evals["eval"].truth
        review = task.review(labels, outcomes)
        blocks += mistake_sections(task, labels, review, rows.texts if rows else None)
        if metrics.get("calibration"):
            blocks.append(confidence_section(metrics, review, outcomes[:, CONFIDENCE]))
    facts = [page.table([], _facts(metrics, task))]
    if "time" in metrics:
        facts.append(_time(metrics["time"]))
    facts.append(page.folded("run.flags", page.preformatted(flags)))
    blocks.append(page.section("About this run", *facts))
    if curves := _training_curves(history) + _validation_curves(history, metrics, task):
        blocks.append(page.section("Training curves", page.plots(*curves)))
    return page.render_page(_title(metrics, data, files), *blocks)


def _title(metrics: dict[str, Any], data: JobData, files: RunFiles) -> str:
    """Name the model and the data, as in "all-MiniLM-L6-v2 trained on tickets.csv"."""
    is_trained = data.train is not None
    model = model_name(metrics["model"]) if is_trained else files.model
    model = PurePosixPath(re.sub(r"@\w{40}$|/model/?$", "", model)).name or model
    path = PurePosixPath(data.name)
    # A name such as train.csv says nothing without its folder.
    is_split = re.match(r"(train|dev|val|eval|test)", path.name)
    name = str(PurePosixPath(path.parent.name, path.name)) if is_split else path.name
    return f"{elide(model, 60)} {'trained' if is_trained else 'scored'} on {elide(name, 60)}"


def _verdict(metrics: dict[str, Any], task: Task) -> Markup:
    warnings = [page.warning(finding["message"]) for finding in metrics.get("findings", ())]
    if "eval" not in metrics:
        no_scores = page.lead("This run had no validation set, so it has no scores.")
        return page.section("Verdict", no_scores, *warnings)
    name, scores = task.headline[0], metrics["eval"]
    rows = count(scores["examples"], "example")
    text = f"{_metric(name)} is {scores[name]:.3f} on {rows}"
    text += ", by cross-validation" if metrics.get("out_of_fold") else ""
    if intervals := metrics.get("intervals"):
        text += " (95% interval: {:.3f} to {:.3f})".format(*intervals[name])
    text += f". {NO_FINDINGS}" if metrics.get("findings") == [] else "."
    return page.section("Verdict", page.lead(text), *warnings, _scores(metrics, task))


def _scores(metrics: dict[str, Any], task: Task) -> Markup:
    """Return the table of the model's scores, beside those that it is compared with."""
    names = list(dict.fromkeys([*task.headline, *task.metric_names[1:], "loss"]))
    titles = {**_SPLITS, "before": "Before training", "teacher": "Teacher"}
    lexical = task.lexical_baseline
    titles |= {"baseline": lexical[0].upper() + lexical[1:], "majority": _baseline(task)}
    titles |= {"eval": "Cross-validation"} if metrics.get("out_of_fold") else {}
    titles |= {"eval": "Validation, which chose the model"} if chose_the_model(metrics) else {}
    rows: list[list[page.Value]] = []
    for key, title in titles.items():
        if scores := metrics.get(key):
            strong = names[0] if key == "eval" else None
            cells = (page.Cell(scores.get(name), 4, strong=name == strong) for name in names)
            rows.append([title, *cells])
        if key == "eval" and (ends := metrics.get("intervals")):
            rows.append(["95% interval", *("{:.3f} to {:.3f}".format(*ends[n]) for n in names)])
        if key == "eval" and (folds := metrics.get("folds")):
            spreads = ("{mean:.3f} ± {std:.3f}".format(**folds[name]) for name in names)
            rows.append(["Over the folds", *spreads])
    return page.table(["", *map(_metric, names)], rows)


def _comparison(difference: dict[str, Any]) -> Markup:
    rows: list[list[page.Value]] = [
        [
            _metric(name),
            *(page.Cell(v, 4) for v in (m["old"], m["new"], m["value"], *m["interval"])),
        ]
        for name, m in difference["metrics"].items()
    ]
    header = ["", "Old", "New", "Difference", "95% interval, from", "to"]
    return page.section(
        "Against the old model",
        page.lead(describe_difference(difference)),
        page.table(header, rows),
        page.paragraph(page.link("changes.csv"), " lists the rows that changed, the worse first."),
    )


def _facts(metrics: dict[str, Any], task: Task) -> list[tuple[str, str]]:
    facts = [("Predicts", task.description)]
    if model := metrics.get("model"):
        facts.append(("Model", model))
    if teacher := metrics.get("teacher"):
        rows = f"It scored {count(teacher['unlabelled_rows'], 'unlabelled row')}"
        parts = teacher["model"], rows, teacher_speeds(metrics)
        facts.append(("Teacher", ". ".join(filter(None, parts))))
    if scores := old_class_scores(metrics):
        facts.append(("Old classes", scores))
    if recipe := metrics.get("recipe"):
        chosen = [f"{k}={v}" for k, v in recipe.items() if k != "name" and not isinstance(v, dict)]
        facts.append(("Recipe", ", ".join([recipe["name"], *chosen])))
    if train := metrics.get("train"):
        text = f"{count(train['steps'], 'step')} on {count(train['examples'], 'example')}"
        if train.get("tokens_per_second"):
            text += f", at {train['tokens_per_second']:,.0f} tokens a second"
        facts.append(("Training", text + ("; stopped early" if train.get("stopped_early") else "")))
        if (step := metrics.get("exported_step")) is not None:
            frozen = "A linear model on the frozen encoder"
            facts.append(("Exported", f"The weights after step {step:,}" if step else frozen))
    if trained_on := metrics.get("baseline_trained_on"):
        facts.append(("Bag of words", f"Words and character n-grams of {count(trained_on, 'row')}"))
    if cores := metrics.get("cores"):
        counts = (count(cores[f"{noun}s"], noun) for noun in ("core", "device", "thread"))
        facts.append(("Processor", ", ".join(counts)))
    if time := metrics.get("time"):
        use = time.get("core_use")
        busy = "" if use is None else f"; the cores were busy for {use:.0%} of it"
        facts.append(("Time", _duration(time["total"]) + busy))
    return facts


def _training_curves(history: Sequence[dict[str, Any]]) -> list[Markup]:
    lines = [line for line in history if "loss" in line]
    if not lines:
        return []
    steps, losses, rates = (
        np.array([line.get(key) for line in lines], float)
        for key in ("step", "loss", "learning_rate")
    )
    window = min(max(len(steps) // _SMOOTH_POINTS, 5), len(steps) // 10)
    series = [Series("Each step", steps, losses, faint=window > 1)]
    if window > 1:
        starts = np.arange(0, len(steps) - window + 1, window)  # the last takes the remainder
        sizes = np.diff(starts, append=len(steps))
        x, y = (np.add.reduceat(values, starts) / sizes for values in (steps, losses))
        series.append(Series(f"Mean of {window:,} steps", x, y))
    rate = [Series("Each step", steps, rates)]
    return [
        line_plot(series, title="Training loss", x_title="Step", y_title="Loss"),
        line_plot(rate, title="Learning rate", x_title="Step", y_title="Rate", y_from_zero=True),
    ]


def _validation_curves(
    history: Sequence[dict[str, Any]], metrics: dict[str, Any], task: Task
) -> list[Markup]:
    lines = [line for line in history if "eval" in line]
    if not lines:
        return []
    steps = [line["step"] for line in lines]
    majority = metrics.get("majority") or {}

    def plot(title: str, y_title: str, names: Sequence[str]) -> Markup:
        series = [Series(_metric(n), steps, [line["eval"].get(n) for line in lines]) for n in names]
        levels = {f"{_baseline(task)} ({_metric(n)})": majority.get(n, np.nan) for n in names[:1]}
        return line_plot(series, title=title, x_title="Step", y_title=y_title, references=levels)

    return [
        plot("Validation scores", "Score", task.headline),
        plot("Validation loss", "Loss", ["loss"]),
    ]


def _time(time: dict[str, Any]) -> Markup:
    def named(seconds: dict[str, Any]) -> dict[str, float]:
        return {title: round(seconds[key], 2) for key, title in _PHASES.items() if key in seconds}

    figures = [bar_plot(named(time), title="Main thread", x_title="Seconds")]
    background = named(time.get("background") or {})
    if any(background.values()):
        title = "Meanwhile, in the background"
        figures.append(bar_plot(background, title=title, x_title="Seconds"))
    return page.folded("Where the time went", page.plots(*figures))


def _metric(name: str) -> str:
    if (parts := name.partition("_width_"))[2]:  # of a vector that is cut short
        return f"{_metric(parts[0])}, {parts[2]} wide"
    return _METRICS.get(name, name.capitalize().replace("_", " "))


def _baseline(task: Task) -> str:
    if task.searches:
        return task.baseline.capitalize()
    return f"Always {task.baseline.removesuffix(' class')}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else duration(seconds)
