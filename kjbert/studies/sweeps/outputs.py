"""Writes a sweep's results so far, and deletes the models that are not to be kept."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kjbert.config import flagfile
from kjbert.config.render import render_flags
from kjbert.jobs.files.directory import EXPORTS, MODEL, REPLAY
from kjbert.studies.sweeps import report
from kjbert.studies.sweeps.design import describe
from kjbert.studies.sweeps.pruning import QUARTERS
from kjbert.studies.sweeps.ranking import Ranking, as_loss
from kjbert.studies.sweeps.request import Request
from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Comparison, Trial, in_order
from kjbert.studies.tables import csv_text

_FIGURES = ("train_loss", "steps", "train_seconds", "tokens_per_second", "seconds")
_MACHINE = ("cores", "devices", "host")

Row = dict[str, Any]


class Outputs:
    """Writes results.csv, summary.csv, best.flags, the report and its plots."""

    def __init__(self, store: Store, request: Request, comparisons: list[Comparison]) -> None:
        self._store, self._request, self._comparisons = store, request, comparisons
        self._rankings: list[Ranking] = []
        self._written: dict[str, str] = {}
        # The trials that are not looked at again for a model to delete. An earlier run may have
        # been asked to keep its models, so only an explicit --keep_models deletes those.
        self._settled = set() if request.keep_models else set(store.finished)
        self._kept: dict[str, Trial] = {}  # by the group's folder

    def write(self, final: bool = False) -> None:
        """Write the files that changed, or all if `final`: another process may have older ones."""
        store = self._store
        rankings = self._rankings = [Ranking(c, store, self._request) for c in self._comparisons]
        self._delete_models()
        page, plots = report.render(rankings, store.failed, self._kept)
        files = {
            "results.csv": csv_text(list(self._results())),
            "summary.csv": csv_text([row for each in rankings for row in self._summary(each)]),
            "report.html": page,
            **plots,
        }
        for each in rankings:
            if each.order:
                files[each.path("best.flags")] = self._best_flags(each)
            elif not self._written:
                store.folder.remove(each.path("best.flags"))  # It would be from an earlier design.
        for name, text in files.items():
            if final or self._written.get(name) != text:
                store.folder.write_bytes(name, text.encode(errors="replace"), durable=False)
        self._written = files

    def conclusions(self) -> Iterator[str]:
        """Yield log lines about the best settings, as of the last `write`."""
        for each in self._rankings:
            if each.order:
                yield f"{each.comparison.title}: {report.findings(each)}"
                yield f"  Its flags: {self._store.folder.url(each.path('best.flags'))}"
            if trial := self._kept.get(each.comparison.group.folder):
                yield f"  The best trial's model ({trial}): {self._store.job(trial).url('model')}"

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each flag whose best value lies at the edge of those tried."""
        for each in self._rankings:
            where = f"{each.comparison.title}: " if len(self._rankings) > 1 else ""
            yield from (where + text for text in each.edge_warnings())

    def _delete_models(self) -> None:
        """Keep the best single trial's model, since the best mean is not known until the end."""
        store, keep = self._store, self._request.keep_models
        for each in self._rankings if keep != "none" else ():
            if best := next((t for t in each.best_trials() if store.job(t).exists("model")), None):
                self._kept[each.comparison.group.folder] = best
        kept = {trial.name for trial in self._kept.values()}
        for trial in in_order(self._comparisons) if keep != "all" else ():
            if trial.name in store.finished and trial.name not in kept | self._settled:
                for name in (MODEL, EXPORTS, REPLAY):
                    store.job(trial).remove(name)
                self._settled.add(trial.name)

    def _results(self) -> Iterator[Row]:
        store = self._store
        metrics = {trial.name: each.metric for each in self._comparisons for trial in each.trials}
        names = {name: None for record in store.finished.values() for name in record["scores"]}
        for trial in in_order(self._comparisons):
            record, failure = store.finished.get(trial.name, {}), store.failed.get(trial.name, {})
            scores, pruned = record.get("scores", {}), store.pruned.get(trial.name, {})
            unfinished = "pruned" if pruned else "failed" if failure else "pending"
            yield {
                "trial": trial.name,
                "status": "finished" if record else unfinished,
                **trial.values,
                "seed": trial.job.training.seed,
                "metric": metrics[trial.name],
                "score": scores.get(metrics[trial.name]),
                **{name: scores.get(name) for name in sorted(names)},
                **{name: record.get(name) for name in (*_FIGURES, *_MACHINE)},
                **({"steps": pruned["step"], "seconds": pruned["seconds"]} if pruned else {}),
                **self._pruning(pruned),
                "job_dir": f"trials/{trial.name}",
                "error": failure.get("error"),
            }

    def _pruning(self, record: Record | None) -> Row:
        """A pruned trial's score gets its own columns, as it is not comparable to a final one."""
        if not self._request.is_search:
            return {}
        return {
            "pruned_at": record["quarter"] / QUARTERS if record else None,
            "pruned_metric": record["metric"] if record else None,
            "pruned_score": record["scores"][record["metric"]] if record else None,
        }

    def _best_flags(self, ranking: Ranking) -> str:
        """Return the best setting's flag file, with its best seed and a new job directory."""
        metric, best = ranking.metric, ranking.order[0]
        scores = [as_loss(metric, score) for score in best.samples(metric)]
        job = best.trials[scores.index(min(scores))].job
        place = self._store.folder.url(ranking.path("best"))
        text = render_flags(replace(job, output=replace(job.output, job_dir=place)))
        note = (
            f"The best mean {metric} on the rows that chose it, {best.mean(metric):.4f} over "
            f"{len(scores)} seed(s): {describe(best.values) or 'the only setting'}."
        )
        return text.replace(flagfile.HEADER, f"{flagfile.HEADER}\n# {' '.join(note.split())}", 1)

    def _summary(self, ranking: Ranking) -> Iterator[Row]:
        metric, order = ranking.metric, ranking.order
        for row in ranking.rows:
            scores, is_best = row.samples(metric), bool(order) and row is order[0]
            within = row.within_spread(order[0], metric) if order and not is_best else None
            line: Row = {
                **ranking.comparison.group.values,
                **row.values,
                "seeds": len(scores),
                "failed": row.failed,
                "metric": metric,
                "score_mean": row.mean(metric),
                "score_std": row.spread(metric),
                "score_min": min(scores, default=None),
                "score_max": max(scores, default=None),
                "majority": ranking.majority,
                "best": is_best,
                "unbiased_score": ranking.unbiased_score() if is_best else None,
                "within_spread_of_best": within,
                **self._pruning(row.pruned),
            }
            others = sorted(order[0].records[0]["scores"]) if order else []
            for name in ("train_seconds", "train_loss", *others):
                line |= {f"{name}_mean": row.mean(name), f"{name}_std": row.spread(name)}
            yield line
