"""Each setting's mean and spread over its seeds, and which differences exceed that spread."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kjbert.config.table import TRAIN_FLAGS
from kjbert.storage import paths
from kjbert.studies.sweeps.request import NUMERIC, Request
from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Comparison, Trial
from kjbert.tasks.task import higher_is_better

TIME = "train_seconds"
_LEAST_DRIFT = 1.25  # a shared machine's speed changes by that within minutes, and often by more


@dataclass(frozen=True)
class Standing:
    """One setting."""

    values: dict[str, str]
    trials: list[Trial]  # those that have finished
    records: list[Record]
    failed: int
    pruned: Record | None  # where a search stopped it early

    def without(self, flag: str) -> dict[str, str]:
        return {name: text for name, text in self.values.items() if name != flag}

    def samples(self, name: str) -> list[float]:
        """A validation metric, or another figure of the record, for each finished seed."""
        return [r["scores"][name] if name in r["scores"] else r[name] for r in self.records]

    def mean(self, name: str) -> float | None:
        return statistics.fmean(self.samples(name)) if self.records else None

    def spread(self, name: str) -> float | None:
        """The sample's standard deviation."""
        return statistics.stdev(self.samples(name)) if len(self.records) > 1 else None


class Ranking:
    """The settings of one comparison as they stand."""

    def __init__(self, comparison: Comparison, store: Store, request: Request) -> None:
        self.comparison, self.metric, self._request = comparison, comparison.metric, request
        finished, failed = store.finished, store.failed
        self.rows = []  # in the design's order
        for setting, trials in comparison.rows:
            done = [trial for trial in trials if trial.name in finished]
            records = [finished[trial.name] for trial in done]
            failures = sum(trial.name in failed for trial in trials)
            pruned = store.pruned.get(trials[0].name)
            self.rows.append(Standing(setting.values, done, records, failures, pruned))
        self.order = ranked(self.rows, self.metric)
        if request.is_search:  # one lucky seed must not pass the means of the settings that beat it
            self.order.sort(key=lambda row: (row.failed > 0, -len(row.records)))
        # A mean, since rows that are held out differ from seed to seed.
        levels = [record["majority"][self.metric] for row in self.rows for record in row.records]
        self.majority = statistics.fmean(levels) if levels else None

    def path(self, name: str) -> str:
        """Of one of this comparison's own files."""
        return paths.join(self.comparison.group.folder, name)

    def best_trials(self) -> list[Trial]:
        """The best first. Ties go by name, so that all processes agree."""
        scored = [
            (badness(self.metric, score), trial)
            for row in self.rows
            for trial, score in zip(row.trials, row.samples(self.metric), strict=True)
        ]
        return [trial for _, trial in sorted(scored, key=lambda pair: (pair[0], pair[1].name))]

    def unbiased_score(self) -> float | None:
        """Estimate the winner's score on rows that had no part in choosing it.

        The settings are ranked on one half of the validation rows, and the best is scored on the
        other half; then the halves change places. None if a trial has no scores by half.
        """
        # In the design's order, since `order` would settle a tie by both halves.
        rows = [row for row in self.rows if len(row.records) == len(self.order[0].records)]
        if not all(record.get("halves") for row in rows for record in row.records):
            return None
        means = [
            [statistics.fmean(r["halves"][k][self.metric] for r in row.records) for k in (0, 1)]
            for row in rows
        ]
        winners = [min(means, key=lambda pair: badness(self.metric, pair[k])) for k in (0, 1)]
        return (winners[0][1] + winners[1][0]) / 2

    def rivals(self, flag: str) -> list[Standing]:
        """The settings by which a flag is judged."""
        if self._request.is_search:
            return self.rows
        return along(self.rows, flag, self.anchor)

    @property
    def anchor(self) -> Standing:
        """It holds the other flags still while one is judged."""
        return self.rows[0] if self._request.design == "one_at_a_time" else self.order[0]

    def edges(self) -> Iterator[str]:
        """A warning for each flag whose best value may lie beyond those that were tried."""
        for name in self.anchor.values if self.order else ():
            flag, rivals = TRAIN_FLAGS[name], self.rivals(name)
            tried = [r for r in rivals if r.values[name] and (r.records or r.failed or r.pruned)]
            texts = sorted({row.values[name] for row in tried})
            ids = {id(row) for row in rivals}
            order = [row for row in self.order if id(row) in ids]
            if flag.kind not in NUMERIC or flag.topic == "cores" or len(texts) < 2 or not order:
                continue
            texts.sort(key=float)
            top = order[0].mean(self.metric)
            best = {row.values[name] for row in order if row.mean(self.metric) == top}
            for end, bound, side, word in (
                (texts[0], flag.minimum, "lower", "lower"),
                (texts[-1], flag.maximum, "upper", "higher"),
            ):
                if float(end) != bound and all(self._is_near(name, v, end, texts) for v in best):
                    yield (
                        f"The best {name}, {order[0].values[name]}, lies at the {side} edge of "
                        f"those tried ({texts[0]} to {texts[-1]}). Try {word} values too."
                    )

    def _is_near(self, name: str, text: str, end: str, tried: Sequence[str]) -> bool:
        """Draws from a range seldom hit its very end, so there the outer tenth counts."""
        if not text or name not in self.comparison.ranges:
            return text == end
        scale = math.log if float(tried[0]) > 0 else float
        low, high, value, edge = (scale(float(t)) for t in (tried[0], tried[-1], text, end))
        return abs(value - edge) <= (high - low) / 10


def badness(name: str, value: float) -> float:
    return value if name == TIME or not higher_is_better(name) else -value


def ranked(rows: Sequence[Standing], name: str) -> list[Standing]:
    """The best mean first. A setting with a failed seed goes last: its mean is of survivors."""
    return sorted(
        (row for row in rows if row.records),
        key=lambda row: (row.failed > 0, badness(name, statistics.fmean(row.samples(name)))),
    )


def within_spread(one: Standing, other: Standing, name: str) -> bool | None:
    """Whether bars of one standard deviation touch. None unless both have two seeds."""
    spreads = one.spread(name), other.spread(name)
    if spreads[0] is None or spreads[1] is None:
        return None
    gap = statistics.fmean(one.samples(name)) - statistics.fmean(other.samples(name))
    return abs(gap) <= spreads[0] + spreads[1] + 1e-12


def drift(rows: Sequence[Standing]) -> float:
    """A ratio of two times that says nothing of their settings, since trials do not take turns.

    It is at least the largest between the seeds of any one setting.
    """
    times = [row.samples(TIME) for row in rows if row.records]
    return max([_LEAST_DRIFT, *(max(each) / min(each) for each in times if min(each) > 0)])


def along(rows: Sequence[Standing], flag: str, anchor: Standing) -> list[Standing]:
    """The settings that differ from `anchor` in `flag` alone; numbers in rising order."""
    others = anchor.without(flag).items()
    line = [row for row in rows if others <= row.values.items()]
    try:
        return sorted(line, key=lambda row: float(row.values[flag]))
    except ValueError:
        return line
