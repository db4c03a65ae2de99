"""The processes' meeting and messages, with a thread for each process."""

import signal
import socket

import pytest

from kjbert.config.parse import parse_command, parse_train, settings_from_values
from kjbert.config.settings import HostSettings
from kjbert.distributed import rendezvous
from kjbert.distributed.control import ControlChannel
from kjbert.errors import InputError, RunError
from kjbert.runtime.background import background
from kjbert.runtime.signals import Stop

JOB = ["--job-dir=/out", "--initial_checkpoint=org/bert", "--task_name=rte"]
HOSTS = ["--coordinator_address=127.0.0.1:9", "--num_processes=2", "--process_id=1"]


@pytest.fixture
def address():
    return f"127.0.0.1:{rendezvous.free_port('127.0.0.1')}"


def meetings(address, *counts_and_ids):
    return [
        background(lambda n=n, i=i: rendezvous.meet(HostSettings(address, n, i)))
        for n, i in counts_and_ids
    ]


@pytest.fixture
def three(address, monkeypatch):
    monkeypatch.setattr("kjbert.distributed.control._GRACE_SECONDS", None)  # or it could end pytest
    met = [future.result()[0] for future in meetings(address, (3, 0), (3, 1), (3, 2))]
    channels = [ControlChannel(i, lines, Stop("defer")) for i, lines in enumerate(met)]
    yield channels, met
    for channel in channels:
        channel.close(RunError("The test is over."))


def exchanges(channels):
    return [background(lambda i=i, one=one: one.exchange([i, 0.1])) for i, one in channels]


def test_all_get_every_value_in_order(three):
    for future in exchanges(enumerate(three[0])):
        assert future.result() == [[0, 0.1], [1, 0.1], [2, 0.1]]


def test_a_death_reaches_those_that_have_no_line_to_the_dead(three):
    channels, met = three
    met[2][0].socket.shutdown(socket.SHUT_RDWR)
    for future in exchanges(enumerate(channels[:2])):
        with pytest.raises(RunError, match="Process 2 has died"):
            future.result()


def test_a_refusal_of_one_is_the_refusal_of_all(three):
    channels, _ = three
    channels[2].close(InputError("train.tsv is missing."))
    for future in exchanges(enumerate(channels[:2])):
        with pytest.raises(InputError, match=r"Process 2 failed: train\.tsv is missing"):
            future.result()


def test_one_that_stopped_learns_that_the_save_failed(three):
    channels, _ = three
    stopping = background(lambda: channels[1].close(SystemExit(128 + signal.SIGTERM)))
    with pytest.raises(SystemExit, match="143"):
        channels[0].exchange(None)
    channels[0].close(RunError("The disk is full."))
    with pytest.raises(RunError, match="Process 0 failed: The disk is full"):
        stopping.result()


@pytest.mark.parametrize(
    ("processes", "message"),
    [
        ([(2, 0), (3, 1)], "--num_processes is 3 on process 1, and 2"),
        ([(3, 0), (3, 1), (3, 1)], "Two processes have --process_id=1"),
    ],
)
def test_wrong_numbers_are_refused_everywhere(address, processes, message):
    for future in meetings(address, *processes):
        with pytest.raises(InputError, match=message):
            future.result()


def test_a_missing_process_is_named(address, monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 0.01)
    with pytest.raises(RunError, match="Process 1, 2 did not join"):
        rendezvous.meet(HostSettings(address, 3, 0))
    with pytest.raises(RunError, match="Process 0 did not answer"):
        rendezvous.meet(HostSettings(address, 3, 1))


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(InputError, match="cannot listen there"):
            rendezvous.meet(HostSettings(address, 2, 0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (HOSTS[1:], "needs --coordinator_address"),
        (HOSTS[:2], "and --process_id"),
        (HOSTS[:1], "needs --num_processes"),
        ([*HOSTS, "--process_id=2"], "must be below"),
        ([*HOSTS, "--coordinator_address=node1"], "must be HOST:PORT"),
        ([*HOSTS, "--mode=eval"], "for a job that trains"),
    ],
)
def test_wrong_flags(flags, message):
    with pytest.raises(InputError, match=message):
        parse_train([*JOB, *flags])


def test_the_batch_counts_the_devices_of_all_processes():
    job = parse_train([*JOB, *HOSTS, "--num_devices=3", "--per_device_batch_size=4"])
    assert job.training.train_batch_size == 24


def test_only_the_train_command_takes_the_flags():
    with pytest.raises(InputError, match="num_processes"):
        parse_command(HOSTS[1:2], name="tune", summary="", flags=(), train_flags=True)
    with pytest.raises(InputError, match="num_processes"):
        settings_from_values({"job_dir": "out", "num_processes": 2})
