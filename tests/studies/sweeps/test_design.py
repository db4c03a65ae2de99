"""From flags to trials, their cores and their estimates. Nothing trains here."""

import shutil

import pytest

from kjbert.distributed.group import ProcessGroup
from kjbert.errors import InputError
from kjbert.studies.sweeps.costs import Budget
from kjbert.studies.sweeps.design import expand
from kjbert.studies.sweeps.request import parse_request
from kjbert.studies.sweeps.study import run_sweep
from kjbert.studies.sweeps.trials import TrialBuilder, check_groups, in_order
from tests.commands import write_toy_task

BASE = ["--initial_checkpoint=m", "--task_name=rte", "--job-dir=out"]
GB = 1 << 30


def groups(*flags):
    return expand(parse_request(flags))


def checked(*flags):
    request = parse_request([*flags, "--job-dir=out"])
    return request, in_order(check_groups(request, TrialBuilder(request.defaults)))


def test_the_study_has_the_published_design():
    found = groups("--flagfile=study.flags")
    assert [group.folder for group in found] == ["cola", "sst2", "mrpc", "rte", "wnli"]
    assert [len(group.settings) for group in found] == [1 + 5 + 7 + 4 + 3] * 5
    centre = found[0].settings[0]
    assert list(centre.values.values()) == ["32", "2e-05", "3", "adam"]
    assert [job.training.seed for job in centre.jobs] == [0, 1, 2, 3, 4]
    assert {s.jobs[0].training.weight_decay for s in found[0].settings} == {0}


@pytest.mark.parametrize("task", ["--sweep=task_name=wnli", "--task_name=wnli"])
def test_later_flags_override_the_study(task):
    (group,) = groups(
        *("--flagfile=study.flags", "--init_checkpoint=tiny", "--learning_rate=3e-4", task),
        *("--sweep=learning_rate=1e-4,0.0003", "--sweep=train_batch_size=", "--num_seeds=2"),
    )
    jobs = [job for setting in group.settings for job in setting.jobs]
    assert group.folder == "" and len(jobs) == 2 * (1 + 1 + 4 + 3)
    assert {(job.data.task_name, job.model.initial_checkpoint) for job in jobs} == {
        ("wnli", "tiny")
    }
    assert [job.training.learning_rate for job in jobs].count(3e-4) == len(jobs) - 2


def test_a_grid_crosses_all_and_takes_aliases():
    found = groups(
        *("--job-dir=out", "--data_dir=glue", "--sweep=task_name=RTE,SST-2"),
        *("--sweep=init_checkpoint=a/m,b/m", "--sweep=optimizer_type=adamw,adam,Adam"),
        *("--sweep=pack=true,false", "--sweep=seed=7,9"),
    )
    assert [group.folder for group in found] == ["rte_m", "rte_m-2", "sst2_m", "sst2_m-2"]
    trainings = [job.training for setting in found[0].settings for job in setting.jobs]
    assert [(t.weight_decay, t.pack, t.seed) for t in trainings] == [
        (decay, pack, seed) for decay in (0.01, 0) for pack in (True, False) for seed in (7, 9)
    ]


def test_a_swept_flag_overrides_its_rival():
    flags = ("--train_batch_size=32", "--num_devices=2", "--sweep=per_device_batch_size=4,8")
    (group,) = groups(*BASE, *flags)
    assert [s.jobs[0].training.train_batch_size for s in group.settings] == [8, 16]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to vary"),
        (["--sweep=learning_rat=1"], "Did you mean learning_rate"),
        (["--sweep=learning_rate"], "names no values"),
        (["--sweep=learning_rate=1e-5,-1"], "'-1' is not allowed"),
        (["--sweep=job_dir=a,b"], "cannot be swept"),
        (["--num_seeds=2", "--mode=eval"], "trains and validates"),
        (["--num_seeds=2", "--overwrite"], "does not apply to a sweep"),
        (["--sweep=end_lr=0,1"], "above the peak"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        groups(*BASE, *flags)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--sweep=max_seq_length=16,4096", "With max_seq_length=4096: .*positions"),
        ("--sweep=best_metric=loss,pearson", "not a metric"),
        ("--rank_by=pearson", "not a metric"),
        ("--cores_per_trial=9999", "has only"),
    ],
)
def test_every_trial_is_checked_before_anything_is_written(toy, tmp_path, flag, message):
    with pytest.raises(InputError, match=message):
        run_sweep(
            parse_request([*toy, "--num_seeds=2", flag, f"--job-dir={tmp_path / 'out'}"]),
            ProcessGroup(),
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("sweep.json", '{"format_version": 99}', "newer"), ("report.html", "mine", "not a sweep's")],
)
def test_another_directory_is_left_alone(toy, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        run_sweep(parse_request([*toy, "--num_seeds=2", f"--job-dir={tmp_path}"]), ProcessGroup())
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_first_seeds_go_first_and_equal_trials_run_once(toy):
    flags = ("--sweep=learning_rate=1e-3,2e-3", "--sweep=num_train_epochs=1,2", "--max_steps=3")
    _, trials = checked(*toy, *flags, "--num_seeds=2")
    assert [(t.job.training.seed, t.job.training.learning_rate) for t in trials] == [
        *((0, 1e-3), (0, 2e-3), (1, 1e-3), (1, 2e-3))
    ]


def test_a_trial_is_named_by_content(toy, tmp_path):
    def name(folder):
        return checked(*toy, "--num_seeds=1", f"--data_dir={folder}")[1][0].name

    first = name(write_toy_task(tmp_path / "a"))
    assert name(shutil.copytree(tmp_path / "a", tmp_path / "b")) == first
    assert name(write_toy_task(tmp_path / "a", train=99)) != first


@pytest.mark.parametrize(
    ("seeds", "memory", "width"), [(100, 256 * GB, 1), (8, 256 * GB, 8), (100, 4 * GB, 16)]
)
def test_trials_widen_where_cores_would_be_idle(toy, seeds, memory, width):
    request, trials = checked(*toy, f"--num_seeds={seeds}")
    costs = Budget(request, trials, 64, memory, memory).costs
    assert {cost.cores for cost in costs.values()} == {width}


def test_the_estimate_follows_finished_trials(toy):
    request, trials = checked(*toy, "--num_seeds=5")
    budget = Budget(request, trials, 2, 64 * GB, 64 * GB)
    finished = {trials[0].name: {"seconds": 100, "cores": 1}}
    spent = dict.fromkeys((trial.name for trial in trials[1:]), 0.0) | {trials[1].name: 40}
    assert budget.seconds_left(finished, spent) == pytest.approx(180)
