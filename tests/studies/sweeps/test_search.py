"""The adaptive search, on scores that follow from a formula. test_command.py trains with it."""

import json
import math
import shutil
import statistics

import pytest

from kjbert.config.parse import parse_train
from kjbert.errors import InputError
from kjbert.studies.sweeps import search as searches
from kjbert.studies.sweeps.costs import Budget
from kjbert.studies.sweeps.outputs import Outputs
from kjbert.studies.sweeps.request import parse_request
from kjbert.studies.sweeps.store import Store
from kjbert.studies.sweeps.trials import TrialBuilder, check_groups
from kjbert.training.schedule import Schedule
from tests import browser
from tests.commands import write_toy_task
from tests.studies.sweeps.test_design import BASE, GB, checked, groups
from tests.studies.sweeps.test_outputs import table

RATES = "--sweep=learning_rate=1e-5..1e-1"


def opened(folder, *flags):
    request = parse_request([*flags, "--design=adaptive", f"--job-dir={folder}"])
    store, builder = Store(str(folder), prunes=True), TrialBuilder(request.defaults)
    store.create()
    search = searches.Search(store, request, check_groups(request, builder), builder)
    return search, Outputs(store, request, search.comparisons)


def scores(trial):
    """The best rate is 1e-4."""
    miss = abs(math.log10(trial.job.training.learning_rate) + 4) / 10
    return {"accuracy": 0.9 - miss - trial.job.training.seed / 5, "loss": 0.1 + miss}


def validate(search, trial, quarters):
    schedule = Schedule(trial.job.training, 100, trial.job.validation.num_eval_per_epoch)
    steps = [step for step in range(1, schedule.total + 1) if schedule.validates(step)]
    assert len(steps) == 4
    lines = [json.dumps({"step": step, "eval": scores(trial)}) + "\n" for step in steps[:quarters]]
    search.store.job(trial).write_text("history.jsonl", "".join(lines) + '{"step": 9, "ev')
    for part in search.groups:
        part.pruner._next_look.pop(trial.name, None)


def play(search, trial):
    for quarter in (1, 2):
        validate(search, trial, quarter)
        if record := search.to_prune([trial.name]).get(trial.name):
            return search.store.record_pruning(trial, record | {"seconds": 1})
    validate(search, trial, 4)
    record = {"scores": scores(trial), "majority": {"accuracy": 0.5, "loss": 0.7}}
    record |= {"train_seconds": 1, "train_loss": 0.1}
    search.store._write(f"state/{trial.name}.finished.json", record)


def play_out(search, most=None):
    """One trial after another; returns their names."""
    for _ in range(most or 1000):
        search.refresh()
        if all(map(search.store.has_ended, search.trials)) and not search.extend():
            break
        play(search, next(t for t in search.trials if not search.store.has_ended(t)))
    search.refresh()
    return [trial.name for trial in search.trials]


@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_it_closes_in_on_the_best_and_shows_what_it_stopped(toy, tmp_path, metric):
    search, outputs = opened(tmp_path, *toy, RATES, f"--rank_by={metric}")
    play_out(search)
    outputs.write()
    rows = table(tmp_path / "results.csv")
    misses = [abs(math.log10(float(row["learning_rate"])) + 4) for row in rows]
    assert len({*misses}) == 20 and rows[0]["learning_rate"] == "0.005"  # as given
    assert statistics.median(misses[10:]) < 0.75  # that of blind draws is 1
    best = parse_train([f"--flagfile={tmp_path / 'best.flags'}"]).training.learning_rate
    assert abs(math.log10(best) + 4) == min(misses) < 0.1 and not list(outputs.warnings())

    pruned = [(row, misses[:i], misses[i]) for i, row in enumerate(rows) if row["pruned_at"]]
    assert {row["pruned_at"] for row, _, _ in pruned} == {"0.25", "0.5"}
    for row, earlier, miss in pruned:
        assert (row["status"], row["score"], row["pruned_metric"]) == ("pruned", "", metric)
        assert int(row["steps"]) == math.ceil(21 * float(row["pruned_at"])) and miss > min(earlier)
        expected = 0.9 - miss / 10 if metric == "accuracy" else 0.1 + miss / 10
        assert float(row["pruned_score"]) == pytest.approx(expected)
    summary = table(tmp_path / "summary.csv")
    assert [bool(row["score_mean"]) for row in summary] == [not row["pruned_at"] for row in rows]
    text = browser.text_of(browser.load(tmp_path / "report.html"))
    assert f"and {len(pruned)} were stopped early" in text
    assert text.count("stopped early at ") == len(pruned)
    assert "stopped early" in (tmp_path / "plots/learning_rate-score.svg").read_text()


def test_a_resumed_search_goes_the_same_way_and_can_be_widened(toy, tmp_path):
    flags = [*toy, RATES, "--sweep=optimizer=adamw,adamax", "--max_trials=7"]
    whole = play_out(opened(tmp_path / "whole", *flags)[0])
    assert play_out(opened(tmp_path / "cut", *flags)[0], most=5) == whole[:5]
    assert play_out(opened(tmp_path / "cut", *flags)[0]) == whole and len(whole) == 7

    wider, _ = opened(tmp_path / "cut", *flags, "--sweep=learning_rate=1e-6..1", "--max_trials=8")
    assert play_out(wider)[:-1] == whole
    assert opened(tmp_path / "cut", *flags, "--warmup_proportion=0.3")[0].trials == []
    grid = Store(str(tmp_path / "cut"))  # which would run the pruned ones to their ends
    grid.refresh(wider.trials)
    assert wider.store.pruned and sum(map(grid.has_ended, wider.trials)) == len(grid.finished)

    (tmp_path / "whole/state/search/7.json").write_text('{"format_version": 2, "values": 3}')
    assert len(play_out(opened(tmp_path / "whole", *flags)[0])) == 7


def test_processes_share_the_budget_and_each_others_scores(toy, tmp_path):
    one, other = (opened(tmp_path, *toy, RATES, "--max_trials=3")[0] for _ in range(2))
    claim = other.store.claim("search")
    assert not one.extend() and one.is_open
    claim.__exit__()
    assert [each.extend() for each in (one, other, one, other, one)] == [True] * 4 + [False]
    names = [trial.name for trial in one.trials]
    assert len(names) == 3 and [trial.name for trial in other.trials] == names
    for trial in one.trials:
        validate(one, trial, 1)
    worst = max(one.trials, key=lambda trial: scores(trial)["loss"])
    assert list(other.to_prune(names)) == [worst.name]
    validate(other, worst, 3)  # too late to be worth it
    assert not other.to_prune(names)


def test_the_time_counts_earlier_runs(toy, tmp_path):
    flags = (*toy, RATES, "--max_minutes=10")
    search, _ = opened(tmp_path, *flags)
    play_out(search, most=1)
    search._began -= 400
    search.close()
    search, _ = opened(tmp_path, *flags)
    assert len(play_out(search, most=1)) == 2
    search._began -= 200
    assert len(play_out(search)) == 2 and not search.is_open
    search.close()
    assert not opened(tmp_path, *flags)[0].is_open


def test_each_task_has_a_search_and_its_best_get_more_seeds(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(searches, "FINALISTS", 1)
    one = write_toy_task(tmp_path / "one")
    other = shutil.copytree(one, tmp_path / "other")
    (other / "dev.tsv").write_text((one / "train.tsv").read_text())
    flags = (f"--sweep=data_dir={one},{other}", "--sweep=learning_rate=1e-4,2e-4,4e-4")
    search, outputs = opened(tmp_path / "out", *toy, *flags, "--num_seeds=2")
    assert len(play_out(search)) == 2 * (3 + 1) and not search.is_open  # no setting is left
    outputs.write()
    # Its second seed is poor, and yet no single seed passes it.
    best = [row for row in table(tmp_path / "out/summary.csv") if row["best"] == "true"]
    assert [(row["learning_rate"], row["seeds"]) for row in best] == [("0.0001", "2")] * 2
    assert ["lower edge" in text for text in outputs.warnings()] == [True, True]


def test_it_gives_up_where_every_trial_fails(toy, tmp_path):
    search, _ = opened(tmp_path, *toy, RATES)
    while search.extend():
        search.store.record_failure(search.trials[-1], "No.")
    assert len(search.trials) == 5


def test_values_that_do_not_go_together_are_passed_over(toy, tmp_path):
    flags = ("--sweep=learning_rate=1e-2,1e-4", "--sweep=end_lr=0,1e-3")
    search, _ = opened(tmp_path, *toy, *flags)
    play_out(search)
    tried = {(t.job.training.learning_rate, t.job.training.end_lr) for t in search.trials}
    assert tried == {(1e-2, 0), (1e-2, 1e-3), (1e-4, 0)}


@pytest.mark.parametrize(
    ("flags", "space"),
    [
        ([], ["0.00025..0.005 (log scale)", "8, 16, 32", "11, 22, 44"]),
        (["--num_train_epochs=3"], ["0.00025..0.005 (log scale)", "8, 16, 32", "3, 11, 22, 44"]),
        (["--max_steps=8", "--learning_rate=1e-3"], ["0.00025..0.004 (log scale)", "8, 16, 32"]),
    ],
)
def test_the_default_space_is_around_the_recipe(toy, tmp_path, flags, space):
    search, _ = opened(tmp_path, *toy, *flags)
    assert [str(axis) for axis in search.groups[0].space.values()] == space
    assert len(play_out(search, most=2)) == 2


def test_half_of_the_trials_wait_for_the_others(toy):
    request, trials = checked(*toy, "--design=adaptive", "--max_trials=16")
    assert Budget(request, trials, 64, 256 * GB, 256 * GB).costs[trials[0].name].cores == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--design=grid", RATES], "is a range. Add --design=adaptive"),
        (["--design=grid", "--num_seeds=2", "--max_minutes=3"], "budget of a search"),
        (["--sweep=learning_rate=1e-3..1e-4"], "lower end first"),
        (["--sweep=learning_rate=1e-4...1"], "not a range"),
        (["--sweep=learning_rate=0..1"], "above 0"),
        (["--sweep=train_batch_size=8..x"], "a whole number"),
        (["--sweep=seed=1..9"], "takes no range"),
        ([RATES, "--end_lr=1e-3"], "above the peak"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        groups(*BASE, "--design=adaptive", *flags)
