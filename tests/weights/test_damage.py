"""A job's model/ that was damaged on the disk."""

import logging

import numpy as np
import pytest

import kjbert
from kjbert.errors import InputError
from tests.commands import metrics, train_here, weights


def test_a_damaged_model_is_refused_and_train_rebuilds_it(toy, tmp_path, caplog):
    flags = [*toy, "--max_steps=3", "--best_metric=loss"]
    before, scores = weights(train_here(tmp_path, *flags)), metrics(tmp_path)["eval"]
    file = tmp_path / "model" / "model.weights.h5"
    whole = file.read_bytes()
    at = whole.index(before["embeddings/word"].tobytes())
    for damaged in (whole[: len(whole) // 2], whole[:at] + bytes(4096) + whole[at + 4096 :]):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match=r"model\.weights\.h5 is damaged.*kjbert train"):
            kjbert.load(tmp_path)

    with caplog.at_level(logging.INFO, "kjbert"):
        train_here(tmp_path, *flags)
    assert "Resuming after step 3 of 3" in caplog.text
    np.testing.assert_equal(weights(tmp_path), before)
    assert metrics(tmp_path)["eval"] == scores
