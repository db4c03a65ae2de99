"""The suite `train_encoder`, with a stand-in for sentence-transformers."""

import json
import shutil
import sys
from pathlib import Path

from kjbert import bench
from kjbert.benchmark import turns
from kjbert.config.parse import parse_train
from kjbert.jobs.run import run_job
from tests.benchmark.test_figures import WARM_UP, record_of
from tests.commands import run_here
from tests.search.toys import pairs, write_csv


def test_the_peer_gets_the_same_job_and_both_models_are_scored_alike(toy, tmp_path, monkeypatch):
    model, rows, seen = tmp_path / "start", pairs(40), {}
    exporting = "--mode=export_only", "--export_formats=huggingface", f"--job-dir={model}"
    run_here("train", toy[0], *exporting)
    model = model / "export" / "huggingface"

    def take_turns(contestants, turn):
        ours, peer = contestants
        assert "eval" not in run_job(parse_train(ours.command[3:]))
        seen.update(json.loads(Path(peer.command[2]).read_text()))
        seen["rows"] = json.loads(Path(seen["train"]).read_text())
        shutil.copytree(model, seen["output"])  # It has learnt nothing.
        seconds = {"kjbert": 1, "st_trainer": 3}
        return {name: record_of(*WARM_UP, *[(n, 100)] * 10) for name, n in seconds.items()}

    monkeypatch.setattr(turns, "take_turns", take_turns)
    monkeypatch.setattr(turns, "rehearse_imports", lambda peer: None)
    table = write_csv(tmp_path / "a.csv", ["query", "positive", "negative"], rows)
    job = f"--initial_checkpoint={model}", f"--train_dataset_path={table}", "--num_devices=1"
    flags = "--suite=train_encoder", f"--peers_python={sys.executable}", f"--output={tmp_path}/out"
    bench.main([*job, *flags, "--max_steps=9", "--learning_rate=1e-2"])

    assert (seen["steps"], seen["learning_rate"], seen["train_batch_size"]) == (9, 1e-2, 32)
    assert len(given := set(zip(*seen["rows"].values(), strict=True))) == 36 and given < set(rows)
    result = json.loads((tmp_path / "out").read_text())
    ours, peer = result["programs"].values()
    assert ours["speed_ratio"] == 3 and peer["score"] == result["score_before"] != ours["score"]
