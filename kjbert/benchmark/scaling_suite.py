"""The suite that checks the cost model on two cores, and runs and estimates larger plans."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from kjbert.benchmark.scaling_timer import Timed, rates_of
from kjbert.benchmark.workspace import Workspace
from kjbert.config.settings import CoreSettings, HostSettings
from kjbert.distributed.rendezvous import free_port
from kjbert.errors import InputError
from kjbert.jobs.train.planning import step_work
from kjbert.kernels.choice import choose_instruction_set
from kjbert.runtime.planning.cores import allowed_cpus, best_cpus
from kjbert.runtime.planning.cost_model import (
    Rates,
    Topology,
    fastest_plan,
    step_seconds,
    typical_rates,
)
from kjbert.runtime.planning.plan import CorePlan, plan_cores
from kjbert.studies.step_timer import TimedJob, read_job
from kjbert.studies.worker import Worker

logger = logging.getLogger(__name__)

_ONE = CorePlan(1, 1, 1)
_CHECKED = ((_ONE, 1), (CorePlan(2, 2, 2), 1), (CorePlan(2, 1, 2), 1), (_ONE, 2))  # with processes
_LARGE, _NODE_CORES, _MEMORY = (8, 16, 32, 64), 8, 256 << 30
_MOST_ROUNDS, _FEW_ROUNDS = 24, 5
_WARM_UP_STEPS = 3
_TIMING_TURNS = 60  # of --turn_seconds, after which no further round is begun
_LARGER_BATCH = 8


class _Team:
    """Processes that work in step with each other."""

    def __init__(self, workers: list[Worker]) -> None:
        self._workers = workers
        for worker in workers:
            worker.answer()

    def ask(self, method: str, *arguments: object) -> Any:
        """The first one's answer."""
        for worker in self._workers:
            worker.request(method, arguments)
        first, *_ = (worker.answer() for worker in self._workers)
        return first


class _Study:
    def __init__(self, workspace: Workspace, job: TimedJob) -> None:
        self._workspace, self._job, self._cpus = workspace, job, best_cpus(allowed_cpus(), 2)
        self._work = step_work(job.architecture, job.data, job.settings.training)
        self.kept = self._work.kept

    def checks(self, teams: list[_Team]) -> tuple[list[dict[str, Any]], Rates]:
        """The plans take turns. The rates come from the kernels' own clocks on one core."""
        steps = list[list[Timed]]()
        end = time.monotonic() + _TIMING_TURNS * self._workspace.turn_seconds
        while not steps or (len(steps) < _MOST_ROUNDS and time.monotonic() < end):
            steps.append([team.ask("step", len(steps)) for team in teams])
        self.kept = teams[0].ask("kept")
        work = replace(self._work, batches=self._job.lengths(len(steps)), kept=self.kept)
        network = teams[-1].ask("summed_bytes_a_second")
        rates = rates_of(work, [each[0] for each in steps], network)
        times = np.array([[step.wall for step in each] for each in steps])
        rows = [
            asdict(plan)
            | {"processes": processes, "measured": times[:, i].mean()}
            | {"estimated": sum(step_seconds(work, rates, plan, Topology(1, processes)).values())}
            | {"speed_up": np.median(times[:, 0] / times[:, i])}
            for i, (plan, processes) in enumerate(_CHECKED)
        ]
        return rows, rates

    def on_two_cores(self, plan: CorePlan, one: _Team) -> dict[str, Any]:
        """A plan for many, in turns with one core."""
        with ExitStack() as stack:
            team = self.timer(stack, plan)
            pairs = [(one.ask("step", n), team.ask("step", n)) for n in range(_FEW_ROUNDS)]
        return asdict(plan) | {
            "work": np.median([own.cpu / base.cpu for base, own in pairs]),
            "loss_gap": max(abs(own.loss - base.loss) for base, own in pairs),
        }

    def estimates(self, rates: Rates, times: int) -> list[dict[str, Any]]:
        """For the default plan of each machine, at that many times the batch."""
        job, training = self._job, self._job.settings.training
        size = times * training.train_batch_size
        work = step_work(job.architecture, job.data, replace(training, train_batch_size=size))
        work = replace(work, kept=self.kept)
        alone, rows = sum(step_seconds(work, rates, _ONE, Topology()).values()), []
        for cores, hosts in [*((cores, 1) for cores in (2, 4, *_LARGE)), (16, 4)]:
            site = Topology(-(-cores // _NODE_CORES), hosts, hosts)
            most = plan_cores(CoreSettings(), cores, _MEMORY, 0, -(-size // hosts))
            plan = fastest_plan(work, typical_rates(training.precision), most, CoreSettings(), site)
            parts = step_seconds(work, rates, plan, site)
            seconds = sum(parts.values())
            rows.append(
                {"machine_cores": cores, "hosts": hosts, "batch": size, "plan": asdict(plan)}
                | {"parts": parts, "tokens_per_second": work.tokens / seconds}
                | {"efficiency": alone / seconds / (cores * hosts)}
            )
        return rows

    def timer(self, stack: ExitStack, plan: CorePlan, processes: int = 1) -> _Team:
        job, cores = self._job, CoreSettings(0, plan.devices, plan.threads)
        target = "scaling_timer:PlanTimer"
        team = self._team(stack, target, plan.cores, processes, lambda hosts: (job, cores, hosts))
        for number in range(_WARM_UP_STEPS):
            team.ask("step", number)
        return team

    def _team(self, stack: ExitStack, target: str, cores: int, size: int, given: Any) -> _Team:
        address, workers = f"127.0.0.1:{free_port('127.0.0.1')}", []
        for i in range(size):
            hosts = HostSettings(address, size, i) if size > 1 else HostSettings()
            cpus: Sequence[int] = self._cpus[i : i + cores]
            worker = self._workspace.worker(f"timer_{i}", target, *given(hosts), cpus=cpus)
            workers.append(stack.enter_context(worker))
        return _Team(workers)


def run(workspace: Workspace) -> dict[str, Any]:
    settings = workspace.training_job()
    if workspace.cores < 2:
        raise InputError("--suite=scaling needs two cores.")
    cores, training = replace(settings.cores, num_cores=0), settings.training
    if cores != CoreSettings() or not choose_instruction_set(training.kernels, training.pack):
        raise InputError(
            "--suite=scaling estimates the native step under the default plan. Leave out "
            "--nopack, --kernels, and the flags for devices and threads."
        )
    job = read_job(settings)
    study = _Study(workspace, job)
    with ExitStack() as stack:
        logger.info("Timing steps on one core and on two, in turns.")
        one = study.timer(stack, _ONE)
        with ExitStack() as others:
            teams = [one, *(study.timer(others, *checked) for checked in _CHECKED[1:])]
            checks, rates = study.checks(teams)
        usual, larger = study.estimates(rates, 1), study.estimates(rates, _LARGER_BATCH)
        chosen = (CorePlan(**row["plan"]) for row in usual if row["hosts"] == 1)
        plans = dict.fromkeys([CorePlan(8, 8, 8), *(p for p in chosen if p.cores in _LARGE)])
        logger.info("Running %d plans for many cores on two.", len(plans))
        large = [study.on_two_cores(plan, one) for plan in plans]
    return {
        "model": job.model,
        "kernels": "native",
        "precision": job.settings.training.precision,
        "checks": checks,
        "rates": rates._asdict(),
        "kept_shares": study.kept._asdict(),
        "plans": large,
        "estimates": usual + larger,
    }
