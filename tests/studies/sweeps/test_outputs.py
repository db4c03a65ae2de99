"""The results, from records with known scores."""

import csv
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from kjbert.config.parse import parse_train
from kjbert.studies.sweeps.outputs import Outputs
from kjbert.studies.sweeps.request import parse_request
from kjbert.studies.sweeps.store import Store
from kjbert.studies.sweeps.trials import TrialBuilder, check_groups, in_order
from tests import browser
from tests.commands import write_toy_task

# The best trial is of the first rate, and the best mean of the second.
SCORES = {1e-3: (0.6, 0.7, 0.95), 2e-3: (0.8, 0.82, 0.84), 4e-2: (0.5, 0.51, 0.52)}


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(folder, *flags, rates="1e-3,2e-3,4e-2"):
    request = parse_request(
        [*flags, f"--sweep=learning_rate={rates}", "--num_seeds=3", f"--job-dir={folder}"]
    )
    comparisons, store = check_groups(request, TrialBuilder(request.defaults)), Store(str(folder))
    store.create()
    outputs = Outputs(store, request, comparisons)
    for trial in in_order(comparisons):
        rate, seed = trial.job.training.learning_rate, trial.job.training.seed
        store.job(trial).write_text("model/config.json", "{}")
        store.finished[trial.name] = {
            "scores": {"accuracy": SCORES[rate][seed], "loss": 1 - SCORES[rate][seed]},
            "majority": {"accuracy": 0.55, "loss": 0.7},
            "train_seconds": 10.0 + seed,
            "train_loss": 0.1,
        }
    return store, outputs


def models(folder):
    rows = table(folder / "results.csv")
    return [row["score"] for row in rows if (folder / row["job_dir"] / "model").exists()]


def test_means_spreads_and_the_best(toy, tmp_path):
    write(tmp_path, *toy)[1].write()
    rows = table(tmp_path / "summary.csv")
    assert [float(row["score_mean"]) for row in rows] == pytest.approx([0.75, 0.82, 0.51])
    assert [float(row["score_std"]) for row in rows] == pytest.approx([0.0325**0.5, 0.02, 0.01])
    assert [row["within_spread_of_best"] for row in rows] == ["true", "", "false"]
    best = parse_train([f"--flagfile={tmp_path / 'best.flags'}"])
    assert (best.training.learning_rate, best.training.seed, best.cores.num_cores) == (2e-3, 2, 0)
    assert models(tmp_path) == ["0.95"]
    for kind in ("score", "time"):
        assert ElementTree.parse(tmp_path / f"plots/learning_rate-{kind}.svg").getroot().tag == (
            "{http://www.w3.org/2000/svg}svg"
        )

    text = browser.text_of(browser.load(tmp_path / "report.html"))
    assert "within the spread of it: 0.001; worse beyond the spread: 0.04." in text
    assert "majority class" in text


def test_the_best_setting_is_also_scored_on_rows_that_did_not_choose_it(toy, tmp_path):
    store, outputs = write(tmp_path, *toy)
    # The first rate wins on the first half, and the second on the other.
    halves = {1e-3: (0.9, 0.6), 2e-3: (0.8, 0.84), 4e-2: (0.5, 0.5)}
    for trial in in_order(outputs._comparisons):
        both = halves[trial.job.training.learning_rate]
        store.finished[trial.name]["halves"] = [{"accuracy": score} for score in both]
    outputs.write()
    (best,) = (row for row in table(tmp_path / "summary.csv") if row["unbiased_score"])
    assert best["best"] == "true" and float(best["unbiased_score"]) == pytest.approx(0.7)
    assert "scored on the rest, the best has 0.7000" in next(outputs.conclusions())


@pytest.mark.parametrize(("keep", "count"), [("all", 9), ("none", 0)])
def test_a_loss_is_best_when_lowest(toy, tmp_path, keep, count):
    write(tmp_path, *toy, "--rank_by=loss", f"--keep_models={keep}")[1].write()
    assert [row["best"] for row in table(tmp_path / "summary.csv")] == ["false", "true", "false"]
    assert len(models(tmp_path)) == count


def test_a_rerun_deletes_no_model_that_an_earlier_run_kept(toy, tmp_path):
    store, first = write(tmp_path, *toy, "--keep_models=all")
    for flag, count in ((None, 9), ("best", 1)):
        Outputs(store, replace(first._request, keep_models=flag), first._comparisons).write()
        assert len(models(tmp_path)) == count


def test_a_setting_with_a_failed_seed_does_not_win(toy, tmp_path):
    store, outputs = write(tmp_path, *toy)
    name = next(n for n, record in store.finished.items() if record["scores"]["accuracy"] == 0.6)
    del store.finished[name]
    store.failed[name] = {"error": "=<script>"}
    outputs.write()
    assert [row["best"] for row in table(tmp_path / "summary.csv")] == ["false", "true", "false"]
    assert table(tmp_path / "results.csv")[0]["error"] == "'=<script>"
    assert "<script>" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("design", ["grid", "one_at_a_time"])
@pytest.mark.parametrize(
    ("rates", "edge"), [("4e-2,1e-3,2e-3", None), ("1e-3,2e-3", "upper"), ("4e-2,2e-3", "lower")]
)
def test_a_best_value_at_the_edge_is_warned_of(toy, tmp_path, design, rates, edge):
    # All batch sizes score alike, so none of them is the best.
    flags = (f"--design={design}", "--learning_rate=2e-3", "--sweep=train_batch_size=16,32")
    _, outputs = write(tmp_path, *toy, *flags, rates=rates)
    outputs.write()
    warnings, page = list(outputs.warnings()), (tmp_path / "report.html").read_text()
    assert len(warnings) == page.count("edge of those tried") == bool(edge)
    assert all(f"learning_rate, 0.002, lies at the {edge} edge" in text for text in warnings)


def test_tasks_are_kept_apart(toy, tmp_path):
    one, other = write_toy_task(tmp_path / "one"), write_toy_task(tmp_path / "other", train=90)
    out = tmp_path / "out"
    write(out, *toy, f"--sweep=data_dir={one},{other}")[1].write()
    for task in (one, other):
        assert parse_train([f"--flagfile={out / task.name}/best.flags"]).data.data_dir == str(task)
    assert models(out) == ["0.95", "0.95"] and not (out / "best.flags").exists()


@pytest.mark.parametrize(
    ("slow_seed", "verdict"),
    [
        (0, "Fastest at 16; within the machine's drift of it: 8; slower beyond the spread: 4."),
        (12, "Fastest at 16; within the machine's drift of it: 4, 8."),
    ],
)
def test_drift_is_not_called_a_difference_in_time(toy, tmp_path, slow_seed, verdict):
    store, outputs = write(tmp_path, *toy, "--sweep=train_batch_size=4,8,16")
    for trial in in_order(outputs._comparisons):
        job = trial.job.training
        seconds = {4: 20, 8: 11.5, 16: 10}[job.train_batch_size] + job.seed / 100
        if job.learning_rate == 4e-2:  # these ran while the machine was slow
            seconds = 1.5 * seconds + slow_seed * job.seed
        store.finished[trial.name]["train_seconds"] = seconds
    outputs.write()
    text = browser.text_of(browser.load(tmp_path / "report.html"))
    assert verdict in text and "times differ only by the machine's drift" in text
    assert text.count("slower beyond") == verdict.count("slower beyond")
