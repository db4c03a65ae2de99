import csv
import io

import numpy as np
import pytest

from kjbert import tune
from kjbert.config.parse import parse_train
from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError
from kjbert.runtime.planning.cores import allowed_cpus
from kjbert.studies.step_parts import PARTS
from kjbert.studies.step_timer import Turn, WarmUp
from kjbert.studies.tuning.candidates import choose_candidates
from kjbert.studies.tuning.figures import estimate_ratio, recommend, summarize
from kjbert.studies.tuning.report import render_report, scaling_csv, tuned_flags
from kjbert.studies.tuning.study import results_folder
from kjbert.studies.tuning.turns import NO_TIME, Timings
from tests import browser
from tests.commands import train_here
from tests.runtime.test_machine import plain

FOUND = choose_candidates(plain(2, 16), 10**6, 32, CoreSettings())
DEFAULT, SINGLE, JAX = FOUND[:3]
SHARES = dict(zip(PARTS, (0.28, 0.42, 0.02, 0.1, 0.05, 0.1, 0.03), strict=True))


def timings_of(groups, noise=0.0, rounds=8):
    """Each group gives its settings' seconds. The machine slows down by a fifth every round."""
    rng, timings, drift = np.random.default_rng(0), Timings(DEFAULT), 1.0
    for group in groups:
        for _ in range(rounds):
            drift *= 1.2
            seconds = {
                one: value * drift * np.exp(rng.normal(0, noise))
                for one, value in {DEFAULT: 1.0, **group}.items()
            }
            timings.rounds.append({one: Turn(1, 100, total) for one, total in seconds.items()})
            timings.warm_ups |= dict.fromkeys(seconds, WarmUp(1.0, 1 << 30, 0.7, (0, 1), SHARES))
    timings.left_out = {one: NO_TIME for one in FOUND if one not in timings.warm_ups}
    return timings


def test_drift_between_groups_does_not_pick_the_winner():
    results = summarize(timings_of([{SINGLE: 1.8}, {JAX: 0.8}]))
    assert [r.relative for r in results] == pytest.approx([1, 1 / 1.8, 1.25])
    assert [r.speed_up for r in results] == pytest.approx([1.8, 1, 2.25])
    assert [r.efficiency for r in results] == pytest.approx([0.9, 1, 1.125])
    chosen, verdict = recommend(results)
    assert chosen.candidate == JAX
    assert "25.0% faster" in verdict


@pytest.mark.parametrize(("seconds", "noise", "rounds"), [(0.9, 0.3, 6), (0.99, 0, 8), (0.5, 0, 1)])
def test_a_gain_within_the_noise_keeps_the_default(seconds, noise, rounds):
    results = summarize(timings_of([{JAX: seconds}], noise, rounds))
    chosen, verdict = recommend(results)
    assert results[1].relative > 1
    assert chosen.candidate == DEFAULT
    assert "within the noise" in verdict


@pytest.mark.parametrize("count", [3, 6, 20])
def test_the_interval_covers_the_truth_19_times_in_20(count):
    samples = 1.1 * np.exp(np.random.default_rng(0).normal(0, 0.1, (1000, count)))
    covered = [low < 1.1 < high for _, low, high in map(estimate_ratio, samples)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)


def test_one_stalled_turn_does_not_move_the_estimate():
    assert estimate_ratio([1.1, 1.1, 0.05, 1.1, 1.1])[0] == pytest.approx(1.1)


def test_tuned_flags_replace_the_jobs_own_and_keep_its_batch(tmp_path):
    own = ["--flagfile=rte.flags", "--num_devices=4", "--per_device_batch_size=6"]
    own.append("--intra_op_parallelism_threads=8")
    path = tmp_path / "tuned.flags"
    path.write_text(tuned_flags(SINGLE, "A reason.", parse_train(own)))
    settings = parse_train([*own, f"--flagfile={path}"])
    assert settings.cores == CoreSettings(1, 1, 0)
    assert settings.training.train_batch_size == 24


def test_the_table_splits_the_step_and_lists_what_was_left_out():
    timings = timings_of([{SINGLE: 1.8}])
    results = summarize(timings)
    rows = list(csv.DictReader(io.StringIO(scaling_csv(results, results[0], timings))))
    assert [row["status"] for row in rows] == ["timed"] * 2 + [NO_TIME] * (len(FOUND) - 2)
    step = float(rows[0]["step_seconds"])
    assert float(rows[0]["feed_forward_seconds"]) == pytest.approx(0.42 * step, rel=1e-4)
    assert float(rows[0]["attention_seconds"]) == pytest.approx(0.28 * step, rel=1e-4)
    assert float(rows[1]["attention_seconds"]) == pytest.approx(0.28 * 1.8 * step, rel=1e-4)
    assert ",".join(rows[0]) == (
        "cores,devices,threads,roles,status,recommended,rounds,step_seconds,"
        "tokens_per_second,relative_speed,relative_low,relative_high,speed_up,efficiency,"
        "attention_seconds,feed_forward_seconds,embeddings_seconds,"
        "optimizer_seconds,summing_seconds,waiting_seconds,other_seconds,peak_bytes,loss,cpus,"
        "format_version,predicted_relative_speed"
    )


@pytest.mark.parametrize("group", [{}, {JAX: 0.9}, {SINGLE: 2.0}])
def test_a_study_cut_short_has_a_report_and_names_stay_text(group):
    timings = timings_of([group], rounds=1)
    page = render_report(summarize(timings), timings, {"Model": "<b>x</b>"}, "")
    document = browser.parse(page)
    assert browser.tables(document, "Result") == [[["Model", "<b>x</b>"]]]
    assert len(browser.tables(document, "Left out")[0]) == len(FOUND) - len(group)
    assert ("no speed-up to show" in page) == (SINGLE not in group)


@pytest.mark.parametrize(
    ("names", "own_folder", "inside"),
    [
        ([], True, False),
        ([], False, True),
        (["scaling.csv", "scaling.html"], True, False),
        (["scaling.csv", "report.html"], True, False),  # as tune 0.1 left it
        (["scaling.csv", "report.html", "run.flags"], True, True),
        ([".lock-1"], True, True),
    ],
)
def test_results_keep_out_of_a_jobs_way(tmp_path, names, own_folder, inside):
    for name in names:
        (tmp_path / name).touch()
    expected = tmp_path / "tune" if inside else tmp_path
    assert results_folder(str(tmp_path), own_folder).path == str(expected)


def test_a_job_in_the_inner_folder_is_refused(tmp_path):
    (tmp_path / "tune" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="another --job-dir"):
        results_folder(str(tmp_path), False)


def test_train_takes_the_folder_of_a_study_and_keeps_its_files(toy, tmp_path):
    timings = timings_of([{DEFAULT: 1.0}], rounds=1)
    page = render_report(summarize(timings), timings, {}, "")
    files = {"scaling.csv": "cores\n", "tuned.flags": "--seed=1\n"}
    for name, text in {**files, "scaling.html": page}.items():
        (tmp_path / name).write_text(text)
    assert results_folder(str(tmp_path), True).path == str(tmp_path)
    train_here(tmp_path, *toy, "--max_steps=1", f"--flagfile={tmp_path / 'tuned.flags'}")
    for name, text in {**files, "scaling.html": page}.items():
        assert (tmp_path / name).read_text() == text
    assert "accuracy" in (tmp_path / "report.html").read_text()
    assert results_folder(str(tmp_path), True).path == str(tmp_path / "tune")


@pytest.mark.parametrize(("percent", "warned"), [(5, False), (60, True)])
def test_a_busy_machine_gets_a_warning(toy, tmp_path, monkeypatch, caplog, percent, warned):
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [percent] * 4096)
    monkeypatch.setattr("kjbert.studies.tuning.study.usable_cores", lambda: len(allowed_cpus()))
    with pytest.raises(InputError, match="ran out before anything was timed"):
        tune.main([*toy, f"--job-dir={tmp_path}", "--time_budget=0.001"])
    assert ("The machine is busy" in caplog.text) == warned
