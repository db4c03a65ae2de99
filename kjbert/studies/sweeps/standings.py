"""Each setting's mean and spread over its seeds, and which differences exceed that spread."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kjbert.studies.sweeps.store import Record
from kjbert.studies.sweeps.trials import Comparison, Trial
from kjbert.tasks.task import higher_is_better


@dataclass(frozen=True)
class Standing:
    """One setting."""

    values: dict[str, str]
    trials: list[Trial]  # those that have finished
    records: list[Record]
    failed: int

    def samples(self, name: str) -> list[float]:
        """A validation metric, or another figure of the record, for each finished seed."""
        return [r["scores"][name] if name in r["scores"] else r[name] for r in self.records]

    def mean(self, name: str) -> float | None:
        return statistics.fmean(self.samples(name)) if self.records else None

    def spread(self, name: str) -> float | None:
        """The sample's standard deviation."""
        return statistics.stdev(self.samples(name)) if len(self.records) > 1 else None


def standings(
    comparison: Comparison, finished: Mapping[str, Record], failed: Mapping[str, Record]
) -> list[Standing]:
    found = []
    for setting, trials in comparison.rows:
        done = [trial for trial in trials if trial.name in finished]
        failures = sum(trial.name in failed for trial in trials)
        found.append(Standing(setting.values, done, [finished[t.name] for t in done], failures))
    return found


def badness(name: str, value: float) -> float:
    return value if name == "train_seconds" or not higher_is_better(name) else -value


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


def majority(rows: Sequence[Standing], metric: str) -> float | None:
    """A mean, since rows that are held out differ from seed to seed."""
    scores = [record["majority"][metric] for row in rows for record in row.records]
    return statistics.fmean(scores) if scores else None


def along(rows: Sequence[Standing], flag: str, anchor: Standing) -> list[Standing]:
    """The settings that differ from `anchor` in `flag` alone; numbers in rising order."""
    others = {name: text for name, text in anchor.values.items() if name != flag}
    line = [row for row in rows if others.items() <= row.values.items()]
    try:
        return sorted(line, key=lambda row: float(row.values[flag]))
    except ValueError:
        return line
