"""--freeze_layers, through the real command."""

import pytest

from kjbert.config.parse import parse_train
from kjbert.config.settings import ModelSettings
from kjbert.weights.source import open_source
from tests.commands import metrics, said_here, scores, train_here, weights
from tests.jobs.test_resume import STEPPING, assert_same_run, interrupt
from tests.toys import toy_architecture


def test_a_run_resumes_exactly_with_another_loop_and_budget(toy, tmp_path):
    flags = ["--freeze_layers=0.5", *toy, "--num_train_epochs=6", "--best_metric=loss"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert "Frozen: the embeddings and " in said_here(whole, *flags)

    interrupt(broken, [*flags, "--frozen_cache_gb=1e-5"], "SIGTERM", (STEPPING[0], 25))
    said = said_here(broken, *flags, "--freeze_layers=0", status=2)
    assert "--freeze_layers was" in said
    said = said_here(broken, *flags, "--frozen_cache_gb=0", "--use_keras_compile_fit")
    assert "Resuming after step" in said
    assert_same_run(broken, whole)

    before = open_source(ModelSettings(toy[0].partition("=")[2])).load(None, 0)
    after = weights(whole)
    for name in ("embeddings/word", "layer_0/query/kernel"):
        assert (after[name] == before[name]).all()
    assert (after["layer_2/query/kernel"] != before["layer_2/query/kernel"]).all()

    scored = tmp_path / "scored"
    train_here(scored, *toy, "--mode=eval", f"--initial_checkpoint={whole}")
    assert scores(scored) == pytest.approx(scores(whole), abs=1e-5)


@pytest.mark.parametrize(
    ("layers", "said"), [("4", "has only 3 layers"), ("1.5", "whole number"), ("-1", "at least 0")]
)
def test_layers_that_the_model_lacks_are_refused(toy, tmp_path, layers, said):
    assert said in said_here(tmp_path / "job", *toy, f"--freeze_layers={layers}", status=2)
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize(("depth", "layers"), [(1, 0), (2, 0), (4, 1), (6, 2), (12, 4), (24, 8)])
def test_the_fast_recipe_freezes_the_lowest_third_of_any_model(depth, layers):
    training = parse_train(["--flagfile=mrpc.flags", "--flagfile=fast.flags"]).training
    assert training.frozen_blocks(toy_architecture(num_hidden_layers=depth)) == 1 + layers


def test_the_fast_recipe_trains_the_job_that_comes_before_it(toy, tmp_path):
    train_here(tmp_path / "job", *toy, "--flagfile=fast.flags")

    before = open_source(ModelSettings(toy[0].partition("=")[2])).load(None, 0)
    after = weights(tmp_path / "job")
    encoder = [name for name in before if not name.startswith("head/")]
    moved = {name.split("/")[0] for name in encoder if (after[name] != before[name]).any()}
    assert moved == {"layer_1", "layer_2", "pooler"}
    assert metrics(tmp_path / "job")["train"]["steps"] == 2 * 7
