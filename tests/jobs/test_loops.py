"""The loops from inside: validation beside training, the clock, and `fit()`."""

import threading

import pytest

import kjbert
from kjbert.training.hooks import checkpointing
from kjbert.training.keras_fit.model import Trainable
from kjbert.training.snapshots import SnapshotScorer
from kjbert.training.trainer import Trainer
from tests.commands import losses, validations, weights
from tests.steps import assert_close

PATIENCE = 600  # seconds after which a wait counts as a deadlock


@pytest.fixture
def fine_tune(toy, tmp_path):
    (tmp_path / "toy.flags").write_text("\n".join(toy))

    def run(name, **flags):
        kjbert.fine_tune(
            flagfile=str(tmp_path / "toy.flags"), job_dir=str(tmp_path / name), **flags
        )
        return tmp_path / name

    return run


def test_validation_runs_during_later_steps(fine_tune, monkeypatch):
    flags = {"num_train_epochs": 2, "eval_batch_size": 4, "best_metric": "loss"}
    serial = fine_tune("serial", overlap_eval=False, **flags)

    real_logits, real_train = SnapshotScorer.outcomes, Trainer.train
    later_step = threading.Event()

    def logits(*arguments, **options):
        assert later_step.wait(PATIENCE)
        return real_logits(*arguments, **options)

    def train(self, batch):
        record = real_train(self, batch)
        if record.step == 12:  # the first validation is of step 7
            assert self.validation.pending.step == 7
            later_step.set()
        return record

    monkeypatch.setattr(SnapshotScorer, "outcomes", logits)
    monkeypatch.setattr(Trainer, "train", train)
    overlapped = fine_tune("overlapped", **flags)
    assert later_step.is_set()
    assert list(validations(serial)) == [7, 14]
    assert validations(overlapped) == validations(serial)
    assert losses(overlapped) == losses(serial)
    assert_close(weights(overlapped), weights(serial), atol=0)


def test_a_validations_error_surfaces(fine_tune, monkeypatch):
    def broken(*_):
        raise ZeroDivisionError

    monkeypatch.setattr("kjbert.tasks.SingleLabel.score", broken)
    with pytest.raises(ZeroDivisionError):
        fine_tune("job")


def test_checkpoints_are_also_written_by_the_clock(fine_tune, monkeypatch):
    def steps(job):
        return [int(path.stem[5:]) for path in sorted(job.glob("checkpoints/step-*"))]

    assert steps(fine_tune("usual", max_steps=9, keep_checkpoints=9)) == [7, 9]
    monkeypatch.setattr(checkpointing, "LONGEST_GAP", 0.0)
    assert steps(fine_tune("hurried", max_steps=9, keep_checkpoints=3)) == [7, 8, 9]


@pytest.mark.parametrize("optimizer", ["adamw", "nadam"])
def test_fit_trains_kerass_own_variables_to_the_custom_loops_result(
    fine_tune, monkeypatch, optimizer
):
    # The export frees the variables' memory.
    monkeypatch.setattr("kjbert.training.state.TrainState.release", lambda _: None)
    models, real = [], Trainable.fit
    monkeypatch.setattr(Trainable, "fit", lambda m, *a, **k: (models.append(m), real(m, *a, **k)))
    custom = fine_tune("custom", optimizer=optimizer, max_steps=9)
    fitted = fine_tune("fit", optimizer=optimizer, max_steps=9, use_keras_compile_fit=True)
    assert_close(weights(fitted), weights(custom), atol=0)
    (model,) = models
    assert type(model.backbone).__name__ == "BertBackbone"
    pooler = model.backbone.pooled_dense.kernel
    assert (pooler.value == weights(custom)["pooler/kernel"]).all()
    assert model.optimizer.iterations.value == 9
