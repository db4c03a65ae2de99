import csv
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from kjbert.config.parse import parse_train
from kjbert.runtime.planning.cores import usable_cores
from kjbert.runtime.planning.plan import plan_cores
from kjbert.studies.step_parts import PARTS
from tests import browser, commands

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
PATIENT = ("--num_cores=2", "--time_budget=1700")


def start(toy, job, *flags):
    return subprocess.Popen(
        [sys.executable, "-m", "kjbert.tune", *toy, f"--job-dir={job}", *PATIENT, *flags],
        env=commands.environment(),
        stderr=subprocess.PIPE,
        text=True,
    )


def children(process, count):
    """Wait for that many candidates, and return them in the order of their start."""

    def workers():
        with suppress(psutil.Error):  # the guard's starter is gone in a moment
            every = psutil.Process(process.pid).children()
            return [child for child in every if "kjbert.studies.worker" in child.cmdline()]
        return []

    while len(found := workers()) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


def running(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def study(toy, tmp_path_factory):
    """In a training job's folder. The third setting's process is killed as it starts."""
    job = tmp_path_factory.mktemp("job")
    for name in ("report.html", "run.flags"):
        (job / name).write_text("the job's own")
    flags = "--max_rounds=3", "--max_settings=3", "--precision=auto", "--log_device_placement"
    with start(toy, job, *flags) as process:
        started = children(process, 3)
        started[2].kill()
        log = process.communicate(timeout=1800)[1]
    assert process.returncode == 0, log
    assert not running(started)
    with (job / "tune" / "scaling.csv").open() as file:
        return job, list(csv.DictReader(file)), log


def test_settings_do_the_same_work(study):
    default, single = study[1][:2]
    assert [(r["cores"], r["devices"], r["rounds"]) for r in (default, single)] == [
        ("2", "2", "3"),
        ("1", "1", "3"),
    ]
    assert float(default["loss"]) == pytest.approx(float(single["loss"]), rel=1e-3)
    assert float(default["speed_up"]) * float(single["relative_speed"]) == pytest.approx(1, 1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a process")
def test_settings_are_pinned_to_their_cores(study):
    assert [len(row["cpus"].split()) for row in study[1][:2]] == [2, 1]


def test_each_settings_placement_is_logged(study):
    assert study[2].count("Placement: ") == 2


def test_the_parts_are_all_found_and_add_up_to_the_step(study):
    default, single = study[1][:2]
    for row in (default, single):
        parts = [float(row[f"{part}_seconds"]) for part in PARTS]
        assert sum(parts) == pytest.approx(float(row["step_seconds"]), rel=1e-4)
    assert all(float(default[f"{part}_seconds"]) > 0 for part in PARTS if part != "summing")
    assert float(single["summing_seconds"]) == 0
    assert float(single["waiting_seconds"]) < float(default["waiting_seconds"])


def test_a_failed_setting_is_recorded_and_the_rest_go_on(study):
    _, rows, log = study
    assert "killed" in rows[2]["status"]
    assert {row["status"] for row in rows[3:]} == {"beyond --max_settings"}
    assert "Left out, beyond --max_settings" in log


def test_train_reads_the_recommended_setting_and_its_files_are_kept(study, toy):
    job, rows, _ = study
    settings = parse_train([*toy, "--job-dir=x", f"--flagfile={job / 'tune' / 'tuned.flags'}"])
    plan = plan_cores(settings.cores, 64, 1 << 34, 10**4, 16)
    (row,) = (row for row in rows if row["recommended"] == "true")
    assert (plan.cores, plan.devices) == (int(row["cores"]), int(row["devices"]))
    assert (job / "report.html").read_text() == "the job's own"


def test_the_report_in_a_browser(study):
    document = browser.load(study[0] / "tune" / "scaling.html")
    pictures = " ".join(browser.text_of(svg) for svg in document.iter("svg"))
    for word in ("Speed-up", "Efficiency", "attention", "feed-forward", "communication"):
        assert word in pictures
    assert browser.tables(document, "Result")[0][0][1].endswith(("in float32", "in int8"))
    assert len(browser.tables(document, "Settings")[0]) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(toy, tmp_path, number):
    with start(toy, tmp_path) as process:
        started = children(process, 1)
        process.send_signal(number)
        log = process.communicate(timeout=600)[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), log
    deadline = time.monotonic() + 600
    while running(started) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(started)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--time_budget=1", "--time_budget=1 seconds ran out"),
        ("--mode=eval", "does not train"),
        ("--num_cores=9999", "may use only"),
    ],
)
def test_refusals(toy, tmp_path, flag, message):
    done = commands.run("tune", *toy, f"--job-dir={tmp_path}", flag, status=2)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
