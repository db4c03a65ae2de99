"""The suite that times and scores prediction in each precision beside onnxruntime and OpenVINO."""

import itertools
import logging
import signal
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kjbert.benchmark.environment import openvino_folder
from kjbert.benchmark.harness import Harness, Timed
from kjbert.config.settings import Stages
from kjbert.data.examples import Examples
from kjbert.errors import InputError
from kjbert.extras import require
from kjbert.inference.predictor import PRECISIONS
from kjbert.kernels.choice import choose_instruction_set
from kjbert.studies.step_timer import read_data
from kjbert.studies.worker import Worker
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

_BATCH_TOKENS = (256, 1024)
_TURN_TOKENS = 1024  # for each core, which is enough for the largest batch
_LATENCY_CALLS, _LATENCY_TURNS = 40, 5


def compare(harness: Harness) -> dict[str, Any]:
    """Time each runtime from token ids to logits: on the validation rows, then on single texts."""
    for package in ("onnx", "onnxruntime"):
        require(package, "onnx", "--suite=onnxruntime")
    from kjbert.benchmark.suites.onnx_graphs import write_graphs
    from kjbert.benchmark.suites.runtime_timers import load_model

    settings, cores = replace(harness.settings(), stages=Stages(train=False)), harness.cores
    if not choose_instruction_set(settings.training.kernels, settings.training.pack):
        raise InputError("--suite=onnxruntime needs the native kernels. Leave out --kernels=xla.")
    source = open_source(settings.model)
    data = read_data(settings, source)
    task, examples = data.task, data.evals["eval"]
    rows = min(harness.rows or len(examples), len(examples))
    # The rows are sorted by length, which is how onnxruntime is fastest.
    by_length = np.argsort(examples.lengths, kind="stable")
    examples = examples.take(by_length[_evenly_spaced(len(examples), rows)])
    tokens = int(examples.offsets[-1])
    count = max(1, tokens // (_TURN_TOKENS * cores))
    cuts = np.searchsorted(examples.offsets, np.arange(1, count) * tokens // count)
    rounds = [[examples.take(part)] for part in np.split(np.arange(rows), cuts) if len(part)]
    single = [examples.take(np.array([row])) for row in _evenly_spaced(rows, _LATENCY_CALLS)]
    calls = [single[turn::_LATENCY_TURNS] for turn in range(_LATENCY_TURNS)]

    logger.info("Writing the ONNX graphs.")
    graphs = write_graphs(load_model(settings.model, task), harness.folder("graphs"))
    workers, peer_graphs = {}, {}

    def start(name: str, timer: str, *arguments: object, **options: Any) -> None:
        workers[name] = harness.worker(name, f"runtime_timers:{timer}", task, *arguments, **options)

    for precision, files in graphs.items():
        start(f"ort_{precision}", "OnnxTimer", files, cores)
        peer_graphs[f"ort_{precision}"] = list(files)
    for precision in graphs if "openvino" in (harness.programs or ()) else ():
        name, path = f"openvino_{precision}", {"PYTHONPATH": str(openvino_folder())}
        calibration = examples if precision == "int8" else None
        start(name, "OpenVinoTimer", graphs["float32"], cores, calibration, environment=path)
        peer_graphs[name] = ["export"]
    for precision in PRECISIONS:
        start(precision, "KjbertTimer", settings.model, settings.cores, precision)
    for worker in workers.values():
        worker.answer()
        worker.send(signal.SIGSTOP)

    logger.info("Finding the peers' fastest settings.")
    typical = rounds[len(rounds) // 2]
    setups = {
        name: _fastest(workers[name], (names, sorted({1, cores}), _BATCH_TOKENS), typical, single)
        for name, names in peer_graphs.items()
    }
    logger.info("Predicting %s rows in turns.", f"{rows:,}")
    batched = _in_turns(workers, rounds, typical[0].take(np.arange(min(8, len(typical[0])))))
    for name, names in peer_graphs.items():
        _fastest(workers[name], (names, [1], _BATCH_TOKENS[:1]), calls[0], single)
    logger.info("Predicting single texts in turns.")
    alone = _in_turns(workers, calls, single[-1])

    def score(name: str) -> float:
        outcomes = task.outcomes(examples.truth, np.concatenate([t.result for t in batched[name]]))
        return task.score(outcomes, examples.truth)[task.headline[0]]

    seconds = {name: sum(call.seconds for call in batched[name]) for name in workers}
    latency = {name: statistics.median(call.seconds for call in alone[name]) for name in workers}
    int8_seconds = min(seconds[name] for name in peer_graphs if name.endswith("_int8"))
    programs: dict[str, Any] = {}
    for name in workers:
        row = programs[name] = {
            "rows": rows,
            "rows_per_second": rows / seconds[name],
            "speed_ratio": seconds["ort_float32"] / seconds[name],
            "int8_ratio": int8_seconds / seconds[name],
            "busy_cores": sum(call.cpu_seconds for call in batched[name]) / seconds[name],
            "latency_ms": 1000 * latency[name],
            "latency_ratio": latency[name] / latency["ort_float32"],
            "precision": name.rpartition("_")[2],
        }
        if name in setups:
            row["way"] = dict(zip(("graph", "lanes", "batch_tokens"), setups[name], strict=True))
        if source.head_trained and source.head_fits(task):
            row |= {"metric": task.headline[0], "score": score(name)}
            row["score_change"] = score(name) - score("float32")
    return {"baseline": "ort_float32", "programs": programs, "tokens_a_row": tokens / rows}


def _evenly_spaced(size: int, count: int) -> np.ndarray:
    return (2 * np.arange(count) + 1) * size // (2 * count)


def _turn(worker: Worker, method: str, *arguments: object) -> Any:
    """A worker is stopped between its turns, because onnxruntime's threads spin when idle."""
    worker.send(signal.SIGCONT)
    answer = worker.ask(method, *arguments)
    worker.send(signal.SIGSTOP)
    return answer


def _fastest(
    worker: Worker, options: Sequence[Any], calls: list[Examples], single: list[Examples]
) -> tuple[Any, ...]:
    """Give a peer its fastest combination of `options`. Each round drops the slower half."""
    spent = dict.fromkeys(itertools.product(*options), 0.0)
    while len(spent) > 1:
        for setup in spent:
            _turn(worker, "configure", *setup)
            _warm_up, *timings = _turn(worker, "time", [single[-1], *calls])
            spent[setup] += sum(call.seconds for call in timings)
        spent = dict(sorted(spent.items(), key=lambda item: item[1])[: len(spent) // 2])
    (best,) = spent
    _turn(worker, "configure", *best)
    return best


def _in_turns(
    workers: Mapping[str, Worker], rounds: Sequence[list[Examples]], warm_up: Examples
) -> dict[str, list[Timed]]:
    timings: dict[str, list[Timed]] = {name: [] for name in workers}
    for worker in workers.values():
        _turn(worker, "time", [warm_up])
    for calls, (name, worker) in itertools.product(rounds, workers.items()):
        timings[name] += _turn(worker, "time", calls)
    return timings
