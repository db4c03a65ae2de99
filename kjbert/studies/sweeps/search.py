"""--design=adaptive: each trial's values follow from the scores so far.

The proposals and the trials' records are its whole state, so any process can take it up.
"""

import itertools
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kjbert.config.table import TRAIN_FLAGS
from kjbert.errors import InputError
from kjbert.studies.sweeps.design import Setting, jobs_of
from kjbert.studies.sweeps.pruning import Pruner, validating_each_quarter
from kjbert.studies.sweeps.ranking import as_loss
from kjbert.studies.sweeps.request import MAX_SEARCH_TRIALS, Request, swept
from kjbert.studies.sweeps.scheduler import Plan
from kjbert.studies.sweeps.space import (
    Interval,
    Space,
    TrialOutcome,
    Values,
    first_values,
    space_of,
    suggestions,
)
from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Comparison, Trial, TrialBuilder, in_order

log = logging.getLogger(__name__)

FINALISTS = 3  # settings that get the further seeds
_MAX_FAILURES = 5  # a search gives up when this many trials have failed, and no others exist

Row = tuple[Setting, list[Trial]]


@dataclass
class _GroupSearch:
    """The search for one task and model."""

    comparison: Comparison  # its rows grow
    space: Space
    pruner: Pruner
    trials: dict[str, Trial] = field(default_factory=dict)  # with the first seed
    exhausted: bool = False


class Search(Plan):
    """A plan that proposes each new trial from the scores so far, and prunes bad trials."""

    def __init__(
        self, store: Store, request: Request, checked: list[Comparison], builder: TrialBuilder
    ) -> None:
        """`checked` holds each value of each flag, or the ends of its range."""
        self._request, self._builder, self.is_open = request, builder, True
        self._max_trials = request.max_trials or MAX_SEARCH_TRIALS
        self._parts = []
        for each in checked:
            trial, task = each.trials[0], each.task
            # The task knows if its leading metric says little before the end.
            early = task.selection_metric if each.metric == task.headline[0] else each.metric
            space = space_of(request, trial.job, trial.inputs)
            ranges = frozenset(name for name in space if isinstance(space[name], Interval))
            comparison = replace(each, rows=[], ranges=ranges)
            self._parts.append(_GroupSearch(comparison, space, Pruner(store, early)))
        super().__init__(store, [part.comparison for part in self._parts])
        self.spaces = [part.space for part in self._parts]
        self._seen: set[int] = set()
        self._latest: tuple[int, Record] | None = None  # of the proposals that are this search's
        self._began = time.monotonic()
        self.refresh()

    @property
    def size(self) -> int | None:
        if not self.is_open:
            return len(self.trials)
        if self._request.max_minutes:
            return None
        further = min(FINALISTS, self._max_trials) * (len(self._request.seeds) - 1)
        return sum(max(self._max_trials, len(part.trials)) + further for part in self._parts)

    @property
    def seconds(self) -> float:
        """The time for which any process has run the search, including earlier runs."""
        return time.monotonic() - self._began

    def refresh(self) -> None:
        for number, proposal in self.store.proposals(self._seen):
            self._seen.add(number)
            if proposal and any([self._adopt(part, proposal) for part in self._parts]):
                self._latest = number, proposal
                self._began = min(self._began, time.monotonic() - proposal["seconds"])
        self.trials = in_order(self.comparisons)
        super().refresh()
        if (
            self.is_open
            and not self._open_searches()
            and all(map(self.store.has_ended, self.trials))
        ):
            self.is_open = False
            for part in self._parts:
                self._add_seeds(part)
            self.refresh()

    def extend(self) -> bool:
        known = len(self.trials)
        # One process proposes at a time, so that none repeats another or overdraws the budget.
        if self._open_searches() and (claim := self.store.claim_proposals()):
            try:
                self.refresh()
                while (parts := self._open_searches()) and not self._propose(parts[0]):
                    parts[0].exhausted = True
            finally:
                claim.__exit__()
            self.refresh()
        return len(self.trials) > known

    def to_prune(self, names: Iterable[str]) -> dict[str, Record]:
        selected: dict[str, Record] = {}
        for part in self._parts:
            selected |= part.pruner.to_prune(list(part.trials.values()))
        return {name: selected[name] for name in names if name in selected}

    def close(self) -> None:
        if self._latest:
            number, proposal = self._latest
            self.store.propose(number, proposal | {"seconds": self.seconds})

    def _open_searches(self) -> list[_GroupSearch]:
        """Return the searches that may have another trial, those with the fewest first."""
        limit, store = self._request.max_minutes, self.store
        late = limit is not None and self.seconds >= 60 * limit

        def wants(part: _GroupSearch) -> bool:
            failed = sum(name in store.failed for name in part.trials)
            hopeless = failed >= _MAX_FAILURES and failed == len(part.trials)
            spent = len(part.trials) >= self._max_trials or (late and bool(part.trials))
            return not (part.exhausted or hopeless or spent)

        return sorted(filter(wants, self._parts), key=lambda part: len(part.trials))

    def _propose(self, part: _GroupSearch) -> bool:
        """Store a proposal for a new trial. Return False if no untried setting is left."""
        number, refusal = max(self._seen, default=0) + 1, None
        seed = (self._request.seeds[0].value * 100_003 + number) % 2**32
        outcomes = [self._outcome(part, row) for row in part.comparison.rows]
        tried = [each.values for each in outcomes]
        first = [] if tried else [first_values(self._request, part.space)]
        for values in itertools.chain(first, suggestions(part.space, outcomes, seed)):
            if values in tried:
                continue
            tried.append(values)
            try:
                _, (trial,) = self._row(part, values)
            except InputError as error:  # values that are allowed, but not together
                refusal = error
                continue
            if trial.name not in part.trials:
                proposal = {"trial": trial.name, "values": values, "seconds": self.seconds}
                self.store.propose(number, proposal)
                return True
        if refusal and not part.trials:
            raise refusal
        log.info("%s: the search finds no setting that it has not tried.", part.comparison.title)
        return False

    def _outcome(self, part: _GroupSearch, row: Row) -> TrialOutcome:
        (setting, (trial, *_)), metric = row, part.comparison.metric
        record = self.store.finished.get(trial.name)
        score = as_loss(metric, record["scores"][metric]) if record else None
        ended = self.store.has_ended(trial)
        return TrialOutcome(setting.values, ended, score, part.pruner.early_scores(trial))

    def _adopt(self, part: _GroupSearch, proposal: Record) -> bool:
        """It is this part's if it lies in the space and gives the same trial under these flags.

        So a search builds on its trials after a range was widened, but not after the data changed.
        """
        values, space = proposal["values"], part.space
        try:
            if values.keys() != space.keys() or any(values[n] not in space[n] for n in space):
                return False
            setting, (trial,) = self._row(part, {name: values[name] for name in space})
        except (InputError, ValueError):
            return False
        if trial.name != proposal["trial"] or trial.name in part.trials:
            return False
        part.trials[trial.name] = trial
        part.comparison.rows.append((setting, [trial]))
        return True

    def _row(self, part: _GroupSearch, values: Values, seeds: int = 1) -> Row:
        group, request = part.comparison.group, self._request
        flags = group.flags | {name: swept(TRAIN_FLAGS[name], values[name]) for name in values}
        jobs = jobs_of(replace(request, seeds=request.seeds[:seeds]), flags)
        shown, make = group.values | values, self._builder.trial
        trials = [make(validating_each_quarter(job, make(job, shown)), shown) for job in jobs]
        return Setting(values, jobs), trials

    def _add_seeds(self, part: _GroupSearch) -> None:
        rows = part.comparison.rows
        scores = [(self._outcome(part, row).score, place) for place, row in enumerate(rows)]
        for _, place in sorted(pair for pair in scores if pair[0] is not None)[:FINALISTS]:
            rows[place] = self._row(part, rows[place][0].values, len(self._request.seeds))
