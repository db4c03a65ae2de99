"""Runs --design=adaptive, which chooses each trial's values from the scores so far.

Each choice is stored as a numbered "proposal". The proposals and the trials' records are the
search's whole state, so any process can join or resume it.
"""

import itertools
import logging
import time
from collections.abc import Iterable
from dataclasses import replace

from kjbert.config.table import TRAIN_FLAGS
from kjbert.errors import InputError
from kjbert.studies.sweeps import space
from kjbert.studies.sweeps.design import jobs_of
from kjbert.studies.sweeps.pruning import Pruner, validating_each_quarter
from kjbert.studies.sweeps.ranking import as_loss
from kjbert.studies.sweeps.request import Request, swept
from kjbert.studies.sweeps.scheduler import Plan
from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Comparison, Trial, TrialBuilder, in_order

log = logging.getLogger(__name__)

FINALISTS = 3  # the number of best settings that are trained with the other seeds at the end
_MAX_FAILURES = 5  # A search gives up if its first trials, this many, all fail.


class _GroupSearch:
    """The search for one task and model. `checked` has trials at the ends of the space."""

    def __init__(
        self, store: Store, request: Request, checked: Comparison, builder: TrialBuilder
    ) -> None:
        self._store, self._request, self._builder = store, request, builder
        self.space, task = space.space_of(request, checked.trials[0]), checked.task
        ranges = {name for name, axis in self.space.items() if isinstance(axis, space.Interval)}
        self.comparison = replace(checked, rows=[], ranges=frozenset(ranges))
        # Some tasks' main metric says little early in training, so pruning goes by another.
        is_main = checked.metric == task.headline[0]
        self.pruner = Pruner(store, task.selection_metric if is_main else checked.metric)
        self.trials: dict[str, Trial] = {}  # each setting's trial with the first seed, by name
        self.exhausted = False  # whether no untried setting is left

    def wants_trial(self, out_of_time: bool) -> bool:
        """Return whether the search should try another setting. It always tries one."""
        count, failed = len(self.trials), sum(name in self._store.failed for name in self.trials)
        spent = count >= self._request.search_limit or (out_of_time and count > 0)
        return not (self.exhausted or spent or count == failed >= _MAX_FAILURES)

    def proposal(self, number: int) -> Record | None:
        """Choose an untried setting as the proposal `number`, or return None if none is left."""
        seed, refusal = (self._request.seeds[0].value * 100_003 + number) % 2**32, None
        outcomes = self._outcomes()
        tried = [each.values for each in outcomes]
        first = [] if tried else [space.first_values(self._request, self.space)]
        for values in itertools.chain(first, space.suggestions(self.space, outcomes, seed)):
            if values in tried:
                continue
            tried.append(values)
            try:
                (trial,) = self._trials_for(values)
            except InputError as error:  # The values are allowed singly, but not together.
                refusal = error
                continue
            if trial.name not in self.trials:
                return {"trial": trial.name, "values": values}
        if refusal and not self.trials:
            raise refusal
        log.info("%s: the search finds no setting that it has not tried.", self.comparison.title)
        self.exhausted = True
        return None

    def adopt(self, proposal: Record) -> bool:
        """Add a stored proposal if it lies in the space and still gives the trial that it names.

        So a search builds on its trials after a range was widened, but not after the data changed.
        """
        values, axes = proposal["values"], self.space
        try:
            if values.keys() != axes.keys() or any(values[n] not in axes[n] for n in axes):
                return False
            values = {name: values[name] for name in axes}
            (trial,) = self._trials_for(values)
        except (InputError, ValueError):
            return False
        if trial.name != proposal["trial"] or trial.name in self.trials:
            return False
        self.trials[trial.name] = trial
        self.comparison.rows.append((values, [trial]))
        return True

    def add_seeds(self) -> None:
        """Give the best settings a trial for each of the request's seeds."""
        rows, seeds = self.comparison.rows, len(self._request.seeds)
        scores = [(each.score, place) for place, each in enumerate(self._outcomes())]
        for _, place in sorted(pair for pair in scores if pair[0] is not None)[:FINALISTS]:
            rows[place] = rows[place][0], self._trials_for(rows[place][0], seeds)

    def _outcomes(self) -> list[space.TrialOutcome]:
        metric, outcomes = self.comparison.metric, []
        for values, (trial, *_) in self.comparison.rows:
            record = self._store.finished.get(trial.name)
            score = as_loss(metric, record["scores"][metric]) if record else None
            ended, early = self._store.has_ended(trial), self.pruner.early_scores(trial)
            outcomes.append(space.TrialOutcome(values, ended, score, early))
        return outcomes

    def _trials_for(self, values: dict[str, str], seeds: int = 1) -> list[Trial]:
        group, request = self.comparison.group, self._request
        flags = group.flags | {name: swept(TRAIN_FLAGS[name], values[name]) for name in values}
        jobs = jobs_of(replace(request, seeds=request.seeds[:seeds]), flags)
        shown, make = group.values | values, self._builder.trial
        # A trial is made twice: how often it validates depends on the steps that the recipe chose.
        return [make(validating_each_quarter(job, make(job, shown)), shown) for job in jobs]


class Search(Plan):
    """A plan that proposes each new trial from the scores so far, and prunes bad trials."""

    def __init__(
        self, store: Store, request: Request, checked: list[Comparison], builder: TrialBuilder
    ) -> None:
        self._request, self.is_open = request, True
        self.groups = [_GroupSearch(store, request, each, builder) for each in checked]
        super().__init__(store, [group.comparison for group in self.groups])
        self._numbers_read: set[int] = set()
        self._latest: tuple[int, Record] | None = None  # the last proposal that was adopted
        self._began = time.monotonic()
        self.refresh()

    @property
    def size(self) -> int | None:
        request, limit = self._request, self._request.search_limit
        if not self.is_open:
            return len(self.trials)
        further = min(FINALISTS, limit) * (len(request.seeds) - 1)
        size = sum(max(limit, len(group.trials)) + further for group in self.groups)
        return None if request.max_minutes else size

    @property
    def seconds(self) -> float:
        """The time for which any process has run the search, including earlier runs."""
        return time.monotonic() - self._began

    def refresh(self) -> None:
        for number, proposal in self.store.proposals(self._numbers_read):
            self._numbers_read.add(number)
            # Every group is offered the proposal, so this is a list and not a generator.
            if proposal and any([group.adopt(proposal) for group in self.groups]):
                self._latest = number, proposal
                self._began = min(self._began, time.monotonic() - proposal["seconds"])
        self.trials = in_order(self.comparisons)
        super().refresh()
        if self.is_open and not self._open_groups() and all(map(self.store.has_ended, self.trials)):
            self.is_open = False
            for group in self.groups:
                group.add_seeds()
            self.refresh()

    def extend(self) -> bool:
        known = len(self.trials)
        # One process proposes at a time, so that none repeats another or overdraws the budget.
        if self._open_groups() and (claim := self.store.claim("search")):
            try:
                self.refresh()
                number = max(self._numbers_read, default=0) + 1
                for group in self._open_groups():
                    if proposal := group.proposal(number):
                        self.store.propose(number, proposal | {"seconds": self.seconds})
                        break
            finally:
                claim.__exit__()
            self.refresh()
        return len(self.trials) > known

    def to_prune(self, names: Iterable[str]) -> dict[str, Record]:
        selected: dict[str, Record] = {}
        for group in self.groups:
            selected |= group.pruner.to_prune(list(group.trials.values()))
        return {name: selected[name] for name in names if name in selected}

    def close(self) -> None:
        if self._latest:  # The last proposal also records the time that has been used.
            number, proposal = self._latest
            self.store.propose(number, proposal | {"seconds": self.seconds})

    def _open_groups(self) -> list[_GroupSearch]:
        """Return the searches that want another trial, those with the fewest trials first."""
        limit = self._request.max_minutes
        out_of_time = limit is not None and self.seconds >= 60 * limit
        groups = [group for group in self.groups if group.wants_trial(out_of_time)]
        return sorted(groups, key=lambda group: len(group.trials))
