"""A run's `report.html`: its scores, its curves, its mistakes and its time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.data.examples import JobData
from kjbert.reports import page
from kjbert.reports.markup import Markup
from kjbert.reports.mistakes import mistake_sections
from kjbert.reports.plots import Series, bar_plot, line_plot
from kjbert.reports.summary import NO_FINDINGS, chose_the_model, old_class_scores, teacher_speeds
from kjbert.tasks import Task
from kjbert.wording import count, duration

_METRICS = {
    "f1": "F1",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "mcc": "MCC",
    "mse": "Mean squared error",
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
) -> str:
    """Return the page for metrics.json, history.jsonl, run.flags and any validation `outcomes`."""
    task, rows = data.task, data.rows.get("eval")
    blocks = [_summary(metrics, task)]
    if curves := _training_curves(history) + _validation_curves(history, metrics, task):
        blocks.append(page.section("Curves", page.plots(*curves)))
    if outcomes is not None:
        labels = data.evals["eval"].truth
        blocks += mistake_sections(task, labels, outcomes, rows.texts if rows else None)
    if metrics.get("calibration"):
        blocks.append(_calibration(metrics))
    if "time" in metrics:
        blocks.append(_time(metrics["time"]))
    blocks.append(page.section("Flags", page.folded("run.flags", page.preformatted(flags))))
    return page.render_page(f"kjbert run: {task.name}" if task.name else "kjbert run", *blocks)


def _summary(metrics: dict[str, Any], task: Task) -> Markup:
    blocks = [page.warning(finding["message"]) for finding in metrics.get("findings", ())]
    if "eval" in metrics:
        if metrics.get("findings") == []:
            blocks.append(page.paragraph(NO_FINDINGS))
        names = list(dict.fromkeys([*task.headline, *task.metric_names[1:], "loss"]))
        rows: list[list[page.Value]] = []
        titles = {**_SPLITS, "teacher": "Teacher", "baseline": "Bag of words"}
        titles["majority"] = _baseline(task)
        titles |= {"eval": "Cross-validation"} if metrics.get("out_of_fold") else {}
        titles |= {"eval": "Validation, which chose the model"} if chose_the_model(metrics) else {}
        for key, title in titles.items():
            if scores := metrics.get(key):
                strong = names[0] if key == "eval" else None
                cells = (page.Cell(scores.get(name), 4, strong=name == strong) for name in names)
                rows.append([title, *cells, scores.get("examples")])
            if key == "eval":
                rows += _spreads(metrics, names)
        blocks.append(page.table(["", *map(_metric, names), "Examples"], rows))
    else:
        blocks.append(page.paragraph("This run had no validation set, so it has no scores."))
    return page.section("Summary", *blocks, page.table([], _facts(metrics, task)))


def _spreads(metrics: dict[str, Any], names: Sequence[str]) -> list[list[page.Value]]:
    rows: list[list[page.Value]] = []
    if ends := metrics.get("intervals"):
        for side, title in enumerate(("95% interval, from", "95% interval, to")):
            rows.append([title, *(page.Cell(ends[name][side], 4) for name in names), None])
    if folds := metrics.get("folds"):
        for part, title in (("mean", "Folds, mean"), ("std", "Folds, standard deviation")):
            rows.append([title, *(page.Cell(folds[name][part], 4) for name in names), None])
    return rows


def _calibration(metrics: dict[str, Any]) -> Markup:
    text = (
        f"Confidence and accuracy are {metrics['eval']['calibration_error']:.1%} apart on average "
        "(the expected calibration error). Trusting only the confident answers gives:"
    )
    rows = [[page.Cell(value, 3) for value in row.values()] for row in metrics["calibration"]]
    headings = ["Confidence at least", "Share of rows", "Accuracy on them"]
    if "entities" in metrics["eval"]:
        text = "With --min_confidence, only the entities of at least that confidence are kept:"
        headings[1:] = "Share of predicted entities", "Precision on them"
    table = page.table(headings, rows)
    return page.section("Confidence", page.paragraph(text), table)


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
        if metrics.get("exported_step") is not None:
            facts.append(("Exported", f"The weights after step {metrics['exported_step']:,}"))
    if trained_on := metrics.get("baseline_trained_on"):
        facts.append(("Bag of words", f"Words and character n-grams of {count(trained_on, 'row')}"))
    if cores := metrics.get("cores"):
        counts = (count(cores[f"{noun}s"], noun) for noun in ("core", "device", "thread"))
        facts.append(("Processor", ", ".join(counts)))
    if time := metrics.get("time"):
        facts.append(("Time", _duration(time["total"])))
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

    text = f"The run took {_duration(time['total'])}"
    if time.get("core_use") is not None:
        text += f", and its cores were busy for {time['core_use']:.0%} of that"
    figures = [bar_plot(named(time), title="Main thread", x_title="Seconds")]
    background = named(time.get("background") or {})
    if any(background.values()):
        title = "Meanwhile, in the background"
        figures.append(bar_plot(background, title=title, x_title="Seconds"))
    return page.section("Where the time went", page.paragraph(f"{text}."), page.plots(*figures))


def _metric(name: str) -> str:
    return _METRICS.get(name, name.capitalize().replace("_", " "))


def _baseline(task: Task) -> str:
    return f"Always {task.baseline.removesuffix(' class')}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else duration(seconds)
