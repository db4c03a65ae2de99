"""The step of three ranks against that of one process. The ranks run this file."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from kjbert import cli
from kjbert.distributed.group import ProcessGroup
from kjbert.distributed.launch import joined
from kjbert.training.steps import ranks
from tests.hosts.processes import run
from tests.steps import DROPPING, Run, random_examples, use_small_micro_batches

EXAMPLES = random_examples(26)  # In batches of 24, the last leaves some devices idle.
# Whether kept rows travel, and the settings. The wide model's update is divided within a weight.
CASES = {
    "rows": (True, {"gradients": "sampled"}),
    "rows without biases": (True, {"arch": replace(DROPPING, family="modernbert", hidden_size=24)}),
    "gradient": (False, {"arch": replace(DROPPING, intermediate_size=300)}),
}


def train(case, group, devices):
    sends_rows, settings = CASES[case]
    settings = {"arch": DROPPING, "max_steps": 4, "train_batch_size": 24} | settings
    with pytest.MonkeyPatch.context() as patch:
        use_small_micro_batches(patch)
        patch.setattr(ranks, "rows_are_smaller", lambda *_: sends_rows)
        training = Run(EXAMPLES, devices=devices, group=group, **settings)
    assert training.batches.make(1).batch.micro_batches > 1
    if group.size > 1:
        assert bool(training.learner.step.gradient.ops.kept_rows) == sends_rows
    return training, {"losses": training.train(), "logits": training.logits().tolist()}


def main(argv):
    with joined() as group:
        trained = {case: train(case, group, 1 + (group.rank == 1)) for case in CASES}
        results = {case: result for case, (_, result) in trained.items()}
        results["host"] = group.host(0).size

        # What is summed during the backward pass is final, and the top layer comes first.
        training, sent = trained["gradient"][0], []
        transfers, ops = type(group.transfers()), training.learner.step.gradient.ops
        with mock.patch.object(transfers, "sum", lambda _, a: sent.append((a, a.copy()))):
            training.train(1)
        parts = [(part, then) for part, then in sent if np.shares_memory(part, ops.gradient)]
        assert all((part == then).all() for part, then in parts)
        results["turns"] = [
            [np.shares_memory(part, ops.gradient_of(name)) for part, _ in parts].index(True)
            for name in ("layer_1/output/kernel", "layer_0/query/kernel")
        ]
        Path(argv[0], f"{group.rank}.json").write_text(json.dumps(results))


def test_ranks_on_two_hosts_train_as_one_process_does(tmp_path):
    devices = "--xla_force_host_platform_device_count=2"
    variables = {"MPIR_CVAR_NUM_CLIQUES": "2", "XLA_FLAGS": devices, "KERAS_BACKEND": "jax"}
    run(__name__, *[[tmp_path]] * 3, **variables)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert sorted(result["host"] for result in results) == [1, 2, 2]
    assert results[0]["turns"][0] < results[0]["turns"][1]
    for case in CASES:
        assert results[0][case] == results[1][case] == results[2][case]
        for name, expected in train(case, ProcessGroup(), 1)[1].items():
            np.testing.assert_allclose(results[0][case][name], expected, atol=1e-5, err_msg=case)


def test_the_step_on_xla_beside_a_rank_that_adds_nothing(monkeypatch):
    use_small_micro_batches(monkeypatch)
    pair, usual = ProcessGroup(), {"max_steps": 4, "train_batch_size": 24, "kernels": "xla"}
    pair.size = 2
    expected = Run(EXAMPLES, DROPPING, devices=1, **usual).train()
    losses = Run(EXAMPLES, DROPPING, devices=3, group=pair, **usual).train()
    np.testing.assert_allclose(losses, expected, atol=1e-5, rtol=0)


if __name__ == "__main__":
    cli.run(main)
