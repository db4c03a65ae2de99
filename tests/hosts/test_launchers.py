"""The launch scripts, in a copy whose environment, ssh and Slurm are stand-ins. mpiexec is real."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from kjbert.runtime.planning.cores import allowed_cpus
from tests import commands
from tests.hosts.processes import HYDRA, PATIENCE, ranks_of, wait_until

AWKWARD = ["--job-dir=my runs/it's $HOME", '--label_separator=";`x` &\\\n*']

# Records its arguments, and ends as $END says: with that status, or when it is told to stop.
RECORDER = """
import json, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with open("calls", "a") as calls:
    calls.write(json.dumps(sys.argv[3:]) + "\\n")
end = os.environ.get("END", "0")
sys.exit(128 + signal.sigwait([signal.SIGTERM]) if end == "signal" else int(end))
"""
STAND_INS = {
    "ssh": """
        case " $* " in *" down "*) exit 255;; esac
        while [[ $1 = -* ]]; do [ "$1" != -o ] || shift; shift; done
        cd / && exec sh -c "${*:2}" """,
    "sbatch": """
        while [[ $1 = --* ]]; do echo "$1"; shift; done >sbatch
        cp "$1" spooled
        SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n SLURM_JOB_NUM_NODES=1 exec bash spooled "${@:2}" """,
    "srun": """while [[ $1 = --* ]]; do echo "$1"; shift; done >srun; "$@"; "$@" """,
    "scontrol": """echo "$*" >scontrol""",
}


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "kjbert's copy"
    shutil.copytree(commands.ROOT / "launch", root / "launch")
    script(root / "launch/setup.sh", "")
    script(root / ".venv/bin/python", f'exec {shlex.join([sys.executable, "-c", RECORDER])} "$@"')
    # Its helper must run here, and the stand-in for ssh must be the one that it finds.
    mpiexec = shlex.join([HYDRA[0], "-localhost", "127.0.0.1", "-launcher-exec", f"{tmp_path}/ssh"])
    script(root / ".venv/bin/mpiexec", f'exec {mpiexec} "$@"')
    script(tmp_path / "ssh", STAND_INS["ssh"])
    for name, text in STAND_INS.items():
        script(root / "bin" / name, text)
    return root


def launch(root, name, *words, **variables):
    path = f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}"
    env = commands.environment(PATH=path, PYTHON=sys.executable, **variables)
    env["KJBERT_MPIEXEC_OPTIONS"] = f"-genv END {variables.get('END', 0)}"
    return subprocess.Popen([root / "launch" / name, *words], cwd=root, env=env)


def calls(root):
    file = root / "calls"
    return sorted(map(json.loads, file.read_text().splitlines())) if file.exists() else []


BOTH = [["kjbert.train", *AWKWARD]] * 2


@pytest.mark.parametrize("status", [0, 2])
def test_ssh_keeps_arguments_and_the_status(root, status):
    assert (
        launch(root, "ssh.sh", "127.0.0.2,127.0.0.3", *AWKWARD, END=str(status)).wait(PATIENCE)
        == status
    )
    assert calls(root) == BOTH


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_ssh_passes_a_stop_on(root, number):
    launcher = launch(root, "ssh.sh", "127.0.0.2,127.0.0.3", END="signal")
    wait_until(lambda: len(calls(root)) == 2, launcher)
    launcher.send_signal(number)
    assert launcher.wait(PATIENCE) == 128 + number


def test_ssh_does_not_wait_for_a_host_that_is_down(root):
    assert launch(root, "ssh.sh", "127.0.0.2,down", END="signal").wait(PATIENCE) == 1


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(0, 0, False), (1, 0, False), (143, 0, True), (143, 100, False)],
)
def test_slurm_requeues_a_stopped_job_only(root, status, restarts, requeued):
    words = ["--comment=a b", "--", *AWKWARD]
    job = launch(root, "slurm.sh", *words, END=str(status), SLURM_RESTART_COUNT=str(restarts))
    assert job.wait(PATIENCE) == status
    assert calls(root) == BOTH and "--mpi=pmi2" in (root / "srun").read_text()
    assert {"--signal=TERM@120", "--comment=a b"} <= set((root / "sbatch").read_text().splitlines())
    assert (root / "scontrol").exists() == requeued


def test_a_task_of_a_sweep_requeues_itself_alone(root):
    array = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3", "END": "143"}
    assert launch(root, "slurm_sweep.sh", "--", *AWKWARD, **array).wait(PATIENCE) == 143
    assert calls(root)[0] == ["kjbert.sweep", *AWKWARD]
    assert (root / "scontrol").read_text() == "requeue 7_3\n"


@pytest.mark.skipif(sys.platform != "linux" or len(allowed_cpus()) < 2, reason="pins to two cores")
def test_numa_pins_a_rank_to_each_node(root, toy):
    import psutil

    script(root / ".venv/bin/python", f'exec {shlex.quote(sys.executable)} "$@"')
    cpus, job = allowed_cpus()[:2], root / "my job"
    flags = [*toy, "--num_devices=1", "--num_train_epochs=30", f"--job-dir={job}"]
    launcher = launch(root, "numa.sh", *flags, KJBERT_NUMA_NODES=f"{cpus[0]} {cpus[1]}")
    try:
        wait_until(lambda: list(job.glob("checkpoints/step-*s")), launcher)
        masks = [rank.cpu_affinity() for rank in ranks_of(psutil.Process(launcher.pid))]
    finally:
        launcher.terminate()
    assert launcher.wait(PATIENCE) == 143
    assert sorted(masks) == [cpus[:1], cpus[1:]]
