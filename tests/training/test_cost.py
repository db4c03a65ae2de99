"""The cost model, and the plans that follow from it."""

import logging

import numpy as np
import pytest

from kjbert.config.settings import CoreSettings, JobSettings
from kjbert.data.examples import JobData
from kjbert.jobs.planning import Planner
from kjbert.runtime.machine import Cpu, Machine
from kjbert.runtime.plan import CorePlan, plan_cores
from kjbert.spec import Architecture
from kjbert.training.cost import Rates, Site, Work, fastest_plan, step_seconds, usual_rates
from tests.steps import STILL, TASK, random_examples

BASE, TINY = Architecture(30522, 768, 12, 12, 3072), Architecture(30522, 128, 2, 2, 512)
RATES, AUTOMATIC = usual_rates("float32"), CoreSettings()


def work_of(architecture, batch, length):
    return Work(
        architecture, np.full((1, batch), length), architecture.num_hidden_layers, 5000, 200
    )


def default_plan(work, cores, given=AUTOMATIC):
    most = plan_cores(given, cores, 256 << 30, 10**8, work.batches.size)
    site = Site(-(-cores // 8))
    plan = fastest_plan(work, RATES, most, given, site)
    return plan, sum(step_seconds(work, RATES, plan, site).values())


def test_the_parts_of_a_step():
    """1,200 weights, and 100 in the word rows. The busiest of four devices has 40 tokens."""
    arch = Architecture(50, 10, 1, 1, 40, head="tokens")
    work = Work(arch, np.array([[40, 10, 10, 10]]), 1, word_rows=10, batch_words=5)
    rates = Rates(matmul=6, weights=2, attention=12, elements=3, memory=4, ring=5)
    assert step_seconds(work, rates, CorePlan(8, 2, 8), Site(processes=2)) == pytest.approx(
        {
            "arithmetic": (40 * 1200 + 10 * 40**2 + 40 * 60 / 3) / 4,
            "weights": (2 * 1200 / 2 + 11 * 1300) / 4,
            "waking": 5e-6 * 48,
            "summing": 5 * 1250 + 4 * 1250 / 5,
        }
    )


@pytest.mark.parametrize("architecture", [BASE, TINY])
@pytest.mark.parametrize(("batch", "length"), [(1, 8), (32, 11), (256, 11), (32, 384)])
def test_more_cores_are_never_slower(architecture, batch, length):
    work = work_of(architecture, batch, length)
    seconds = np.array([default_plan(work, 1 << power)[1] for power in range(1, 9)])
    assert (seconds[1:] <= 1.02 * seconds[:-1]).all()


def test_short_steps_get_few_devices_and_long_ones_many():
    assert default_plan(work_of(BASE, 32, 11), 64)[0] == CorePlan(64, 2, 64)
    assert default_plan(work_of(TINY, 256, 128), 64)[0].devices >= 8
    assert default_plan(work_of(BASE, 32, 11), 2)[0] == CorePlan(2, 2, 2)


def test_the_flags_win():
    small = work_of(TINY, 2, 8)
    assert default_plan(small, 64)[0].cores < 64
    assert default_plan(small, 64, CoreSettings(num_cores=64))[0].threads == 64
    assert default_plan(small, 64, CoreSettings(num_devices=8))[0] == CorePlan(64, 8, 64)


def test_idle_cores_are_announced(caplog):
    caplog.set_level(logging.INFO, "kjbert")
    machine = Machine(tuple(Cpu(0, n // 8, n, n) for n in range(64)), 1 << 37)
    planner = Planner(JobSettings(), STILL, JobData(TASK, random_examples(50)), machine)
    plan = planner.announce(CorePlan(64, 8, 64))
    assert f"leaves {64 - plan.cores} cores idle. A larger --train_batch_size" in caplog.text
