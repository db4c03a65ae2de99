"""The trials that a sweep is to run, as its scheduler sees them."""

from collections.abc import Iterable

from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Comparison, Trial, in_order


class Plan:
    """All trials are known from the start, and each runs to its end. `Search` is the other kind."""

    is_open = False  # whether more trials may come

    def __init__(self, store: Store, comparisons: list[Comparison]) -> None:
        self.store, self.comparisons, self.trials = store, comparisons, in_order(comparisons)

    @property
    def size(self) -> int | None:
        """The number of trials in the end, where that is known."""
        return len(self.trials)

    def metric(self, trial: Trial) -> str:
        return next(
            each.metric
            for each in self.comparisons
            if any(trial.name == own.name for own in each.trials)
        )

    def refresh(self) -> None:
        """Learn what other processes have done."""
        self.store.refresh(self.trials)

    def extend(self) -> bool:
        """There is room for another trial. Return whether `trials` has grown."""
        return False

    def behind(self, names: Iterable[str]) -> dict[str, Record]:
        """Which of these running trials are to be stopped early, each with its record."""
        return {}

    def close(self) -> None:
        """Store what a later run needs."""
