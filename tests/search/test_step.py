"""In-batch negatives span the whole batch, however it is divided. The ranks run this file."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from kjbert import cli
from kjbert.data.packing import lay_out
from kjbert.distributed.launch import joined
from kjbert.tasks.search.losses import batch_loss
from kjbert.tasks.sentence_encoder import POOLING_MODES, Dense
from kjbert.training.steps.optimizers import BETA_1
from kjbert.training.steps.xla import PackedEncoder
from tests.hosts.processes import run
from tests.search.steps import EncoderRun
from tests.search.toys import load, pairs, write_csv
from tests.steps import DROPPING, assert_close, use_small_micro_batches

DEFAULT = {"precision": "int8", "gradients": "sampled"}


def triplets(path):
    return load(path, "--validation_fraction=0", "--embedding_sizes=8", arch=DROPPING)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "train.csv"
    return write_csv(path, ["query", "positive", "negative"], pairs(26))  # The last batch has 2.


@pytest.fixture(scope="module")
def whole_batch(table):
    """The first step's loss and gradient with dropout, by one pass of JAX over all its texts."""
    data = triplets(table)
    training = EncoderRun(data, 1)
    texts = np.sort(training.batches.indices(1))
    tile, _ = lay_out(data.training_examples, texts, seed=0, step=1)
    encoder = PackedEncoder(DROPPING.for_task(data.task), "float32", 40)
    vectors, backward = jax.vjp(jax.jit(lambda w: encoder.logits(w, tile, True)), training.initial)
    loss, d_vectors = batch_loss(np.asarray(vectors), training.batches.pairs(1), (21, 8))
    return loss, backward(d_vectors)[0]


@pytest.mark.parametrize(
    ("kernels", "divides"), [("native", False), ("native", True), ("xla", True)]
)
def test_the_step_has_the_gradient_of_the_whole_batch(
    table, whole_batch, kernels, divides, monkeypatch
):
    if divides:
        use_small_micro_batches(monkeypatch)
    training = EncoderRun(triplets(table), 3, kernels=kernels, max_grad_norm=0.0)
    assert (training.batches.make(1).batch.micro_batches > 2) == divides
    (loss,), arrays, (expected_loss, expected) = training.train(1), training.arrays(), whole_batch
    gradient = {
        n: arrays[f"first_moment/{n}"] / (1 - BETA_1) for n in training.state.values.weights
    }
    expected = expected | {"embeddings/word": expected["embeddings/word"][arrays["trained_words"]]}
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert np.abs(gradient["layer_0/query/kernel"]).max() > 0.01
    assert_close(gradient, {name: expected[name] for name in gradient}, atol=5e-5)


def test_the_gradient_passes_through_every_pooling_and_dense_module(table):
    dense = Dense(9, "gelu", False, True), Dense(9, residual=True)
    prompts = ("query", "is a: "), ("document", "the ")
    modules = {"poolings": POOLING_MODES, "dense": dense, "prompts": prompts}
    data = load(table, "--validation_fraction=0", arch=DROPPING, include_prompt=False, **modules)
    assert set(data.training_examples.prompt_lengths) == {4, 2}
    training = EncoderRun(data, 2, max_grad_norm=0.0)
    tile, _ = lay_out(data.training_examples, np.sort(training.batches.indices(1)), seed=0, step=1)
    encoder = PackedEncoder(DROPPING.for_task(data.task), "float32", 40)
    vectors, backward = jax.vjp(jax.jit(lambda w: encoder.logits(w, tile, True)), training.initial)
    (expected,) = backward(batch_loss(np.asarray(vectors), training.batches.pairs(1), (9,))[1])
    training.train(1)
    for name in ("dense_0_residual/kernel", "dense_0/kernel", "dense_1/bias", "layer_0/key/kernel"):
        gradient = training.arrays()[f"first_moment/{name}"] / (1 - BETA_1)
        assert np.abs(gradient).max() > 1e-3
        np.testing.assert_allclose(gradient, expected[name], atol=5e-5)


def test_the_devices_change_no_bit(table, monkeypatch):
    use_small_micro_batches(monkeypatch)
    runs = [EncoderRun(triplets(table), devices, **DEFAULT) for devices in (1, 3)]
    np.testing.assert_equal(*((each.train(), each.weights()) for each in runs))


def test_a_large_batch_has_micro_batches_no_larger_than_a_usual_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("kjbert.training.batches.micro_batch_tokens", lambda _: 5000)
    data = triplets(write_csv(tmp_path / "t.csv", ["query", "positive", "negative"], pairs(1024)))
    usual, large = (EncoderRun(data, 1, train_batch_size=n).batches.layout for n in (32, 1024))
    assert usual.micro_batches == 1 and large.micro_batches > 20
    assert all(a < 1.4 * b for a, b in zip(large.whole, usual.whole, strict=True))


def losses_of(table, **options):
    with pytest.MonkeyPatch.context() as patch:
        use_small_micro_batches(patch)
        return EncoderRun(triplets(table), 1, gradients="sampled", **options).train()


def main(argv):
    with joined() as group:
        Path(argv[1], f"{group.rank}.json").write_text(json.dumps(losses_of(argv[0], group=group)))


def test_two_ranks_train_as_one_process_does(table, tmp_path):
    run(__name__, *[[table, tmp_path]] * 2, KERAS_BACKEND="jax")
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    np.testing.assert_allclose(first, losses_of(table), atol=1e-4)


if __name__ == "__main__":
    cli.run(main)
