from dataclasses import replace

import pytest

from kjbert.config.settings import CoreSettings
from kjbert.runtime.planning.plan import CorePlan, plan_cores
from kjbert.studies.tuning import candidates as c
from kjbert.studies.tuning import turns
from tests.runtime.test_machine import plain

BASE, GB = 110_000_000, 10**9
ROUNDS = turns.PLANNED_ROUNDS
LARGE = plain(64, 256)
ONE_CORE = CorePlan(1, 1, 1)


def choose(machine=LARGE, **given):
    return c.choose_candidates(machine, BASE, 32, CoreSettings(**given))


def with_role(role, found):
    return sorted(
        (one.plan.cores, one.plan.devices, one.plan.threads) for one in found if role in one.roles
    )


def costs_of(found):
    return turns.Costs(found[0].plan, BASE, start_seconds=30, step_seconds=0.3, peak_bytes=7 * GB)


def test_each_count_is_varied_with_the_others_fixed_on_64_cores():
    found = choose()
    default = plan_cores(CoreSettings(), 64, LARGE.memory, BASE, 32)
    devices, threads, counts = default.devices, default.threads, [1, 2, 4, 8, 16, 32, 64]
    assert [one.plan for one in found[:3]] == [default, ONE_CORE, CorePlan(64, 1, 64)]
    assert with_role(c.EQUAL, found) == [(n, n, n) for n in counts]
    assert with_role(c.CORES, found) == [(n, devices, threads) for n in counts]
    assert with_role(c.DEVICES, found) == [(64, n, threads) for n in counts[:-1]]
    assert with_role(c.THREADS, found) == [(64, devices, n) for n in [*counts, 128] if n >= devices]


@pytest.mark.parametrize("cores", [1, 2, 3, 6, 64, 96])
def test_flags_lead_train_to_the_plan_and_no_plan_comes_twice(cores):
    machine = plain(cores, 64)
    found = choose(machine)
    assert len({one.plan for one in found}) == len(found)
    for one in found:
        assert plan_cores(one.flags, cores, machine.memory, BASE, 32) == one.plan


def test_jax_ignores_a_quota_and_the_users_flags_are_a_candidate():
    found = choose(replace(LARGE, quota=4), num_devices=3)
    assert with_role(c.JAX_DEFAULT, found) == [(4, 1, 64)]
    assert with_role(c.GIVEN, found[:4]) == [(4, 3, 4)]


@pytest.mark.parametrize("memory", [16 * GB, 40 * GB, 220 * GB])
@pytest.mark.parametrize("seconds", [10, 120, 255, 3600])
def test_groups_keep_to_the_time_and_the_memory(seconds, memory):
    found = choose()
    costs = costs_of(found)
    groups, left_out = turns.fit_to_budget(found[1:], costs, seconds, memory, ROUNDS)
    assert sum(costs.seconds(group, ROUNDS) for group in groups) <= seconds
    for group in groups:
        assert costs.peak_bytes + sum(costs.memory(one.plan) for one in group) <= memory
    placed = [one for group in groups for one in group]
    assert sorted([*placed, *left_out], key=found.index) == found[1:]


def test_five_minutes_on_64_cores_reach_every_series():
    found = choose()
    groups, left_out = turns.fit_to_budget(found[1:], costs_of(found), 255, 220 * GB, ROUNDS)
    timed = [one for group in groups for one in group]
    assert timed[:6] == found[1:7]
    for role in (c.EQUAL, c.CORES, c.DEVICES, c.THREADS):
        assert len(with_role(role, [found[0], *timed])) >= 3
    assert set(left_out.values()) == {turns.NO_TIME}


def test_little_memory_makes_more_groups_and_leaves_out_only_what_cannot_fit():
    found = choose()
    groups, left_out = turns.fit_to_budget(found[1:], costs_of(found), 1e5, 30 * GB, ROUNDS)
    assert len(groups) > 3
    assert {one.plan.devices for one in left_out} == {32, 64}
    assert set(left_out.values()) == {turns.NO_MEMORY}


def test_a_quick_step_is_repeated_in_a_turn():
    costs = turns.Costs(ONE_CORE, BASE, 10, 3.0, GB)
    assert costs.steps_per_turn == 1
    assert replace(costs, step_seconds=0.01).steps_per_turn == 50
