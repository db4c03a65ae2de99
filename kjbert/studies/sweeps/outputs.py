"""Writes the results as they stand, and deletes the models that are not wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kjbert.config import flagfile
from kjbert.config.render import render_flags
from kjbert.storage import paths
from kjbert.studies.sweeps import report
from kjbert.studies.sweeps.design import describe
from kjbert.studies.sweeps.request import Request
from kjbert.studies.sweeps.standings import (
    Standing,
    badness,
    majority,
    ranked,
    standings,
    within_spread,
)
from kjbert.studies.sweeps.store import Store
from kjbert.studies.sweeps.trials import Comparison, Trial, in_order
from kjbert.studies.tables import csv_text

_FIGURES = ("train_loss", "steps", "train_seconds", "tokens_per_second", "seconds")
_MACHINE = ("cores", "devices", "host")

Row = dict[str, Any]


class Outputs:
    def __init__(self, store: Store, request: Request, comparisons: list[Comparison]) -> None:
        self._store, self._request, self._comparisons = store, request, comparisons
        self._written: dict[str, str] = {}
        self._emptied: set[str] = set()
        self._kept: dict[str, Trial] = {}  # by the group's folder

    def write(self, final: bool = False) -> None:
        """The `final` time every file is written: another process may have left older results."""
        store = self._store
        self._prune()
        groups = [
            (each, standings(each, store.finished, store.failed)) for each in self._comparisons
        ]
        page, plots = report.render(groups, self._request.design, store.failed, self._kept)
        files = {
            "results.csv": csv_text(list(self._results())),
            "summary.csv": csv_text([row for each, rows in groups for row in _summary(each, rows)]),
            "report.html": page,
            **plots,
        }
        for each, rows in groups:
            name = paths.join(each.group.folder, "best.flags")
            if order := ranked(rows, each.metric):
                files[name] = self._best_flags(each, order[0])
            elif not self._written:
                store.folder.remove(name)  # an earlier design's
        for name, text in files.items():
            if final or self._written.get(name) != text:
                store.folder.write_bytes(name, text.encode(errors="replace"), durable=False)
        self._written = files

    def conclusions(self) -> Iterator[str]:
        for each in self._comparisons:
            rows = standings(each, self._store.finished, self._store.failed)
            if ranked(rows, each.metric):
                yield f"{each.title}: {' '.join(report.findings(each, rows))}"
                best = paths.join(each.group.folder, "best.flags")
                yield f"  Its flags: {self._store.folder.url(best)}"
            if trial := self._kept.get(each.group.folder):
                yield f"  The best trial's model ({trial}): {self._store.job(trial).url('model')}"

    def _prune(self) -> None:
        """Keep the best single trial's model: the best mean may yet pass to any setting."""
        store, keep = self._store, self._request.keep_models
        for each in self._comparisons if keep != "none" else ():
            done = [trial for trial in each.trials if trial.name in store.finished]
            scores = {t.name: store.finished[t.name]["scores"][each.metric] for t in done}
            # Ties go by name, so that all processes keep the same one.
            done.sort(key=lambda trial: (badness(each.metric, scores[trial.name]), trial.name))
            if best := next((t for t in done if store.job(t).exists("model")), None):
                self._kept[each.group.folder] = best
        kept = {trial.name for trial in self._kept.values()}
        for trial in in_order(self._comparisons) if keep != "all" else ():
            if trial.name in store.finished and trial.name not in kept | self._emptied:
                store.job(trial).remove("model")
                store.job(trial).remove("export")
                self._emptied.add(trial.name)

    def _results(self) -> Iterator[Row]:
        store = self._store
        metrics = {trial.name: each.metric for each in self._comparisons for trial in each.trials}
        names = {name: None for record in store.finished.values() for name in record["scores"]}
        for trial in in_order(self._comparisons):
            record, failure = store.finished.get(trial.name, {}), store.failed.get(trial.name, {})
            scores = record.get("scores", {})
            yield {
                "trial": trial.name,
                "status": "finished" if record else "failed" if failure else "pending",
                **trial.values,
                "seed": trial.job.training.seed,
                "metric": metrics[trial.name],
                "score": scores.get(metrics[trial.name]),
                **{name: scores.get(name) for name in sorted(names)},
                **{name: record.get(name) for name in (*_FIGURES, *_MACHINE)},
                "job_dir": f"trials/{trial.name}",
                "error": failure.get("error"),
            }

    def _best_flags(self, comparison: Comparison, best: Standing) -> str:
        """With the setting's best seed, and a job directory of its own beside the file."""
        scores = [badness(comparison.metric, score) for score in best.samples(comparison.metric)]
        job = best.trials[scores.index(min(scores))].job
        place = self._store.folder.url(paths.join(comparison.group.folder, "best"))
        text = render_flags(replace(job, output=replace(job.output, job_dir=place)))
        note = (
            f"The best mean {comparison.metric}, {best.mean(comparison.metric):.4f} over "
            f"{len(scores)} seed(s): {describe(best.values) or 'the only setting'}."
        )
        return text.replace(flagfile.HEADER, f"{flagfile.HEADER}\n# {' '.join(note.split())}", 1)


def _summary(comparison: Comparison, rows: Sequence[Standing]) -> Iterator[Row]:
    metric, order = comparison.metric, ranked(rows, comparison.metric)
    for row in rows:
        scores, is_best = row.samples(metric), bool(order) and row is order[0]
        within = within_spread(row, order[0], metric) if order and not is_best else None
        line: Row = {
            **comparison.group.values,
            **row.values,
            "seeds": len(scores),
            "failed": row.failed,
            "metric": metric,
            "score_mean": row.mean(metric),
            "score_std": row.spread(metric),
            "score_min": min(scores, default=None),
            "score_max": max(scores, default=None),
            "majority": majority(rows, metric),
            "best": is_best,
            "within_spread_of_best": within,
        }
        others = sorted(order[0].records[0]["scores"]) if order else []
        for name in ("train_seconds", "train_loss", *others):
            line |= {f"{name}_mean": row.mean(name), f"{name}_std": row.spread(name)}
        yield line
