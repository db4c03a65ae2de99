"""How ranks start and end together. The ranks run this file, and load no model."""

import atexit
import os
import signal
import time

import numpy as np
import psutil
import pytest

from kjbert import cli
from kjbert.config.parse import parse_train
from kjbert.distributed.launch import joined
from kjbert.errors import InputError
from tests.hosts.processes import GFORKER, run

JOB = ["--job-dir=job", "--initial_checkpoint=model", "--task_name=rte"]


def main(argv):
    (event,) = argv
    if event == "die" and os.fork():  # The launcher notices nothing, and so acts as srun does.
        time.sleep(600)
    if event == "linger":  # This runs after MPI has shut down.
        atexit.register(lambda: time.sleep(0.5) or print("The last rank is alive."))
    with joined() as group:
        if event == "far":  # As on another host, only its silence shows that a rank is gone.
            from kjbert.distributed import supervisor

            supervisor.is_alive, supervisor.SILENT_SECONDS = lambda _: None, 2
        group.exchange(None)
        if event == "listen":
            ports = psutil.Process().net_connections()
            print("at", *(c.laddr.ip for c in ports if c.status == "LISTEN"), flush=True)
        elif event == "bug":
            raise KeyError("a bug")
        elif event == "input":
            raise InputError("Bad input.")
        elif event == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif event == "busy":
            time.sleep(600)
        group.sum(np.zeros(1 << 20))


def test_a_job_on_one_machine_listens_on_loopback_only():
    output = run(__name__, ["listen"], ["listen"], launcher=GFORKER)
    assert set(output.replace("at", "").split()) <= {"127.0.0.1"}


def test_the_first_rank_to_exit_does_not_kill_the_others():
    assert run(__name__, ["sum"], ["linger"]) == "The last rank is alive.\n"


@pytest.mark.parametrize(
    ("event", "status", "message"), [("input", 2, "Bad input."), ("bug", 1, "KeyError: 'a bug'")]
)
def test_one_failure_ends_all_with_one_message(event, status, message):
    output = run(__name__, ["busy"], ["sum"], [event], status=status)
    assert output.count("error: ") == 1 and f"{message} (This is from rank 2" in output


@pytest.mark.parametrize(
    ("events", "dead"), [(["die", "sum", "busy"], 0), (["far", "busy", "die"], 2)]
)
def test_a_death_ends_the_others_with_one_message(events, dead):
    output = run(__name__, *([event] for event in events), status=None)
    assert output.count("error: ") == 1 and f"error: Rank {dead} on " in output


def test_tasks_that_each_believe_to_be_alone_are_refused():
    from tests import commands  # The ranks need not wait for it.

    done = commands.run(
        "train",
        *JOB,
        env={"SLURM_STEP_NUM_TASKS": "2", "FI_TCP_IFACE": "lo", "FI_PROVIDER": "tcp"},
        status=2,
    )
    assert "rank 0 of 1" in done.stderr and "--mpi=pmi2" in done.stderr


def test_a_wrong_flag_is_reported_once():
    output = run("kjbert.train", [*JOB, "--sede=1"], [*JOB, "--sede=1"], status=2)
    assert output.count("error: ") == 1


def test_the_batch_counts_the_devices_of_all_ranks():
    flags = [*JOB, "--per_device_batch_size=4", "--num_devices=2"]
    assert parse_train(flags, ranks=3).training.train_batch_size == 24
    assert parse_train([*flags, "--num_folds=2"], ranks=3).training.train_batch_size == 8


def test_the_deleted_flags_are_ignored_in_a_file_and_refused_on_the_command_line(tmp_path, caplog):
    old = ["--coordinator_address=node1:29500", "--num_processes=2", "--process_id=1"]
    (tmp_path / "old.flags").write_text("\n".join(old))
    assert parse_train([*JOB, f"--flagfile={tmp_path}/old.flags"]) == parse_train(JOB)
    assert "no longer have any effect" in caplog.text
    with pytest.raises(InputError, match="mpiexec -n N"):
        parse_train([*JOB, *old])


if __name__ == "__main__":
    cli.run(main)
