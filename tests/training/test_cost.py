"""The cost model, and the plans that follow from it."""

import logging

import numpy as np
import pytest

from kjbert.config.settings import CoreSettings, TrainingSettings
from kjbert.data.examples import JobData
from kjbert.jobs.train.planning import Planner
from kjbert.model.spec import Architecture
from kjbert.runtime.planning.cost_model import (
    KeptShares,
    Rates,
    StepWork,
    Topology,
    fastest_plan,
    step_seconds,
    typical_rates,
)
from kjbert.runtime.planning.machine import Cpu, Machine
from kjbert.runtime.planning.plan import CorePlan, plan_cores
from tests.steps import STILL, TASK, random_examples

BASE, TINY = Architecture(30522, 768, 12, 12, 3072), Architecture(30522, 128, 2, 2, 512)
RATES, AUTOMATIC = typical_rates("int8"), CoreSettings()


def work_of(architecture, batch, length):
    return StepWork(
        architecture, np.full((1, batch), length), architecture.num_hidden_layers, 5000, 200
    )


def default_plan(work, cores, given=AUTOMATIC):
    most = plan_cores(given, cores, 256 << 30, 0, work.batches.size)
    site = Topology(-(-cores // 8))
    plan = fastest_plan(work, RATES, most, given, site)
    return plan, sum(step_seconds(work, RATES, plan, site).values())


def test_the_parts_of_a_step():
    """1,200 weights and 100 in the word rows, on 70 tokens, whose lengths' squares add up to
    1,900."""
    arch, kept = Architecture(50, 10, 1, 1, 40, head="tokens"), KeptShares(0.5, 0.4, 0.3)
    work = StepWork(arch, np.array([[40, 10, 10, 10]]), 1, 10, 5, "int8", kept)
    rates = Rates(matmul=6, attention=12, elements=3, memory=4, serial=2, network=5)
    assert step_seconds(work, rates, CorePlan(8, 2, 8), Topology(processes=2)) == pytest.approx(
        {
            "arithmetic": (2 * 1200 * 70 * 2 / 6 + 10 * 1900 * 8 / 12 + 20 * 70 * 1.5 / 3) / 16,
            "update": (32 * 1300 + 2 * 1200) / 4 / 4 / 2,  # The two ranks share a host.
            "serial": 0.5 + 5e-6 * 52,
            "summing": 4 * 1250 / 5,
        }
    )


@pytest.mark.parametrize("architecture", [BASE, TINY])
@pytest.mark.parametrize(("batch", "length"), [(1, 8), (32, 11), (256, 11), (32, 384)])
def test_more_cores_are_never_slower(architecture, batch, length):
    work = work_of(architecture, batch, length)
    seconds = np.array([default_plan(work, 1 << power)[1] for power in range(1, 9)])
    assert (seconds[1:] <= 1.02 * seconds[:-1]).all()


def test_devices_are_few_where_each_would_mostly_read_weights():
    few, many = (
        default_plan(work_of(BASE, batch, length), 64)[0]
        for batch, length in [(32, 11), (256, 128)]
    )
    assert few.cores == many.cores == 64 and few.devices <= 8 <= many.devices
    assert default_plan(work_of(BASE, 32, 11), 2)[0] == CorePlan(2, 2, 2)


def test_the_flags_win():
    small = work_of(TINY, 2, 8)
    assert default_plan(small, 64)[0].cores < 64
    assert default_plan(small, 64, CoreSettings(num_cores=64))[0].threads == 64
    assert default_plan(small, 64, CoreSettings(num_devices=8))[0] == CorePlan(64, 8, 64)


def test_idle_cores_are_announced(caplog):
    caplog.set_level(logging.INFO, "kjbert")
    machine = Machine(tuple(Cpu(0, n // 8, n, n) for n in range(64)), 1 << 37)
    planner = Planner(TrainingSettings(), STILL, JobData(TASK, random_examples(50)), machine, 1)
    plan = planner.announce(CorePlan(64, 8, 64), CoreSettings())
    assert f"leaves {64 - plan.cores} cores idle. A larger --train_batch_size" in caplog.text
