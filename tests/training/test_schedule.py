import pytest

from kjbert.config.parse import parse_train
from kjbert.config.settings import TrainingSettings
from kjbert.training.schedule import Schedule


def schedule(examples=100, validations=1, **settings):
    return Schedule(TrainingSettings(train_batch_size=10, **settings), examples, validations)


def test_the_rate_warms_up_from_zero_and_decays_as_if_from_the_start():
    rate = schedule(learning_rate=1.0, end_lr=0.1).learning_rate
    assert [rate(step) for step in (1, 2, 3, 4, 30)] == pytest.approx([0, 1 / 3, 2 / 3, 0.91, 0.13])


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({"examples": 101}, 33),
        ({"num_train_epochs": 0.7}, 7),
        ({"num_train_epochs": 0.001}, 1),
        ({"max_steps": 45}, 45),
    ],
)
def test_total_steps(settings, total):
    assert schedule(**settings).total == total


def test_validations_and_loops_are_cut_at_each_epochs_end():
    plan = schedule(validations=3, steps_per_loop=4, max_steps=15)
    assert [step for step in range(1, 16) if plan.validates(step)] == [4, 7, 10, 14, 15]
    assert [step for step in range(1, 16) if plan.ends_loop(step)] == [4, 8, 10, 14, 15]


def test_validation_can_be_rarer_than_once_an_epoch():
    flags = ["--job-dir=j", "--init_checkpoint=m", "--task_name=rte", "--num_train_epochs=7"]
    job = parse_train([*flags, "--num_eval_per_epoch=0.3333"])
    schedule = Schedule(job.training, 320, job.validation.num_eval_per_epoch)
    assert list(filter(schedule.validates, range(1, 71))) == [30, 60, 70]
