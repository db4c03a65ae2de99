"""A run's `report.html`: its scores, its curves, its mistakes and its time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.data.examples import Examples
from kjbert.reports import page
from kjbert.reports.markup import Markup
from kjbert.reports.mistakes import mistake_sections
from kjbert.reports.plots import Series, bar_plot, line_plot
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
    "steps": "Training steps",
    "waiting_for_data": "Waiting for data",
    "validation": "Validation",
    "saves": "Checkpoints",
    "export": "Export",
}
_SMOOTH_POINTS = 50


def render_report(
    *,
    metrics: dict[str, Any],
    history: Sequence[dict[str, Any]],
    task: Task,
    examples: Examples | None,
    logits: np.ndarray | None,
    texts: Sequence[tuple[str, ...]] | None,
    flags: str,
) -> str:
    """Return the page, given what `metrics.json`, `history.jsonl` and `run.flags` hold.

    `logits` are the exported model's on the validation `examples`, whose `texts` may be unknown.
    """
    blocks = [_summary(metrics, task)]
    if curves := _training_curves(history) + _validation_curves(history, metrics, task):
        blocks.append(page.section("Curves", page.plots(*curves)))
    if examples is not None and examples.labels is not None and logits is not None:
        blocks += mistake_sections(task, examples.labels, logits, texts)
    if "time" in metrics:
        blocks.append(_time(metrics["time"]))
    blocks.append(page.section("Flags", page.folded("run.flags", page.preformatted(flags))))
    return page.render_page(f"kjbert run: {task.name}" if task.name else "kjbert run", *blocks)


def _summary(metrics: dict[str, Any], task: Task) -> Markup:
    blocks = [page.warning(sentence) for sentence in metrics.get("warnings", ())]
    if "eval" in metrics:
        names = list(dict.fromkeys([*task.headline, *task.metric_names[1:], "loss"]))
        rows: list[list[page.Value]] = []
        for key, title in {**_SPLITS, "majority": _baseline(task)}.items():
            if scores := metrics.get(key):
                strong = names[0] if key == "eval" else None
                cells = (page.Cell(scores.get(name), 4, strong=name == strong) for name in names)
                rows.append([title, *cells, scores.get("examples")])
        blocks.append(page.table(["", *map(_metric, names), "Examples"], rows))
    else:
        blocks.append(page.paragraph("This run had no validation set, so it has no scores."))
    return page.section("Summary", *blocks, page.table([], _facts(metrics, task)))


def _facts(metrics: dict[str, Any], task: Task) -> list[tuple[str, str]]:
    facts = [("Predicts", task.description)]
    if model := metrics.get("model"):
        facts.append(("Model", model))
    if train := metrics.get("train"):
        text = f"{count(train['steps'], 'step')} on {count(train['examples'], 'example')}"
        if train.get("tokens_per_second"):
            text += f", at {train['tokens_per_second']:,.0f} tokens a second"
        facts.append(("Training", text + ("; stopped early" if train.get("stopped_early") else "")))
        if metrics.get("exported_step") is not None:
            facts.append(("Exported", f"The weights after step {metrics['exported_step']:,}"))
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
        figures.append(
            bar_plot(background, title="Meanwhile, in the background", x_title="Seconds")
        )
    return page.section("Where the time went", page.paragraph(f"{text}."), page.plots(*figures))


def _metric(name: str) -> str:
    return _METRICS.get(name, name.capitalize())


def _baseline(task: Task) -> str:
    return f"Always {task.baseline.removesuffix(' class')}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else duration(seconds)
