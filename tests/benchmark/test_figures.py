import numpy as np
import pytest

from kjbert.benchmark import figures
from kjbert.benchmark.peers.peer_job import scores
from kjbert.benchmark.turns import Measurement, ProgressLine
from kjbert.model.spec import Architecture


def record_of(*lines, start=0.0):
    """Each line is (seconds since the last, tokens) or (seconds, step validated, scores)."""
    events, clock, step = [], 0.0, 0
    for seconds, *rest in lines:
        clock += seconds
        step += len(rest) == 1
        line = {"step": step, "tokens": rest[0]}
        if len(rest) == 2:
            line = {"step": rest[0], "eval": rest[1]}
        events.append(ProgressLine(clock, start + 2 * clock, line))
    return Measurement(
        events, seconds=clock + 1, cpu_seconds=1.5 * (clock + 1), peak_bytes=2 * 10**9
    )


WARM_UP = [(10, 100), (2, 100), (2, 100)]


def numbers(steps):
    return [step.number for step in steps]


def test_warm_up_validation_and_compilation_are_left_out():
    record = record_of(
        *WARM_UP, (1, 100), (1, 100), (1, 5, {"mcc": 0.1}), (1, 100), (1, 100), (9, 100), (1, 200)
    )
    steady, stalls = figures.steady_steps(record)
    assert (numbers(steady), numbers(stalls)) == ([4, 5, 7, 9], [8])
    assert figures.rate(steady) == 125


def test_steps_beside_an_overlapped_validation_are_left_out():
    record = record_of(*WARM_UP, (1, 9), (2, 9), (2, 9), (1, 4, {}), (1, 9), (1, 9))
    assert numbers(figures.steady_steps(record)[0]) == [4, 8]


def test_batches_of_long_or_short_texts_are_not_taken_for_stalls():
    record = record_of(*WARM_UP, *[(1, 100)] * 5, (5, 500), (1, 10))
    assert figures.steady_steps(record)[1] == []


def test_needed_flops_of_bert_base():
    assert figures.needed_flops(Architecture(30522, 768, 12, 12, 3072)) == 6 * 11 * 7_077_888


def test_the_limit_is_the_faster_probe_during_the_steady_steps():
    record = record_of(*WARM_UP, *[(1, 100)] * 4, (1, 7, {"accuracy": 0.7, "mcc": 0.4}))
    record.loaded_seconds = 6
    slow = record_of(*[(0.5, 1)] * 60)
    fast_later = record_of(*[(1, 1)] * 10, *[(0.25, 1)] * 80)
    product = 2 * 2048 * 768 * 3072
    result = figures.training_figures(record, [slow, fast_later], product // 50, "mcc")
    assert result["tokens_per_second"] == 100
    assert result["matmul_gflops"] == pytest.approx(4 * product / 1e9)
    assert result["share_of_limit"] == pytest.approx(0.5)
    assert (result["first_step_seconds"], result["seconds"], result["score"]) == (10, 20, 0.4)
    assert result["loaded_to_first_step_seconds"] == 4
    assert (result["busy_cores"], result["peak_gb"], result["tokens"]) == (1.5, 2, 700)


def test_too_few_steps_give_no_rate():
    result = figures.training_figures(record_of(*WARM_UP), [], 1, None)
    assert result["tokens_per_second"] is result["share_of_limit"] is result["score"] is None


def test_training_overlap():
    lines = [*WARM_UP, *[(1, 100)] * 10]
    for delay, share in [(0, 1), (10, 1 / 3), (50, 0)]:
        records = [record_of(*lines), record_of(*lines, start=delay)]
        assert figures.training_overlap(records) == pytest.approx(share)


def test_the_peers_scores():
    logits = np.eye(2)[[1, 1, 0, 0, 1]]
    assert scores(logits, np.array([1, 0, 0, 0, 1])) == pytest.approx(
        {"accuracy": 0.8, "mcc": 4 / 6}
    )
    assert scores(np.array([[1.0], [2.0], [3.0]]), np.array([1, 3, 2])) == {"pearson": 0.5}
