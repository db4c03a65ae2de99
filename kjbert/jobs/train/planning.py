"""Narrows the plan that JAX started with, once the data shows how much work a step has."""

import logging

from kjbert.config.settings import CoreSettings, JobSettings
from kjbert.data.examples import JobData
from kjbert.kernels.choice import choose_arithmetic, choose_instruction_set
from kjbert.runtime.planning.machine import Machine
from kjbert.runtime.planning.plan import CorePlan
from kjbert.model.spec import Architecture
from kjbert.runtime.planning.cost_model import Rates, Site, StepWork, fastest_plan, step_seconds, usual_rates
from kjbert.wording import count

log = logging.getLogger(__name__)


class Planner:
    """The cost model, for one job on one machine."""

    def __init__(
        self, settings: JobSettings, architecture: Architecture, data: JobData, machine: Machine
    ) -> None:
        training = choose_arithmetic(settings.training)
        form = choose_instruction_set(training.kernels, training.pack)
        self._work = StepWork.of(architecture, data, training)
        self._site = Site(len(machine.nodes), settings.hosts.num_processes)
        self._rates: Rates | None = form and usual_rates(training.precision)
        self._given = settings.cores

    def seconds(self, plan: CorePlan) -> float | None:
        """Of a step. The model knows only the native kernels."""
        rates = self._rates
        return sum(step_seconds(self._work, rates, plan, self._site).values()) if rates else None

    def narrowed(self, most: CorePlan, given: CoreSettings) -> CorePlan:
        if self._rates is None:
            return most
        return fastest_plan(self._work, self._rates, most, given, self._site)

    def announce(self, most: CorePlan) -> CorePlan:
        """`narrowed`, with a line in the log if that differs."""
        if (plan := self.narrowed(most, self._given)) != most:
            log.info(
                "A step has about %s, so training takes %s: more would be no faster, by estimate.",
                *(count(round(self._work.tokens), "token"), plan),
            )
        if plan.cores < most.cores:
            log.info(
                "That leaves %s idle. A larger --train_batch_size would use more, and so would "
                "`kjbert sweep`. `kjbert tune` measures what is fastest here.",
                count(most.cores - plan.cores, "core"),
            )
        return plan
