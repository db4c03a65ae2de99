"""The suite that times prediction in each precision beside onnxruntime and OpenVINO, and scores
it."""

import itertools
import logging
import signal
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from kjbert.benchmark.environment import openvino_folder
from kjbert.benchmark.scoring_timers import Timing, Way, load_model
from kjbert.benchmark.workspace import Workspace
from kjbert.config.settings import Stages
from kjbert.data.examples import Examples
from kjbert.data.load import load_job_data
from kjbert.errors import InputError
from kjbert.extras import require
from kjbert.inference.predictor import PRECISIONS
from kjbert.kernels.choice import choose_instruction_set
from kjbert.model.spec import TrainedModel
from kjbert.studies.worker import Worker
from kjbert.tasks import Task
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

PEER_PRECISIONS = ("float32", "int8")
BATCH_TOKENS = (256, 1024)
LATENCY_CALLS, CALLS_A_TURN = 40, 8
TURN_TOKENS = 1024  # for each core: enough for the largest batch


def run(workspace: Workspace) -> dict[str, Any]:
    for package in ("onnx", "onnxruntime"):
        require(package, "onnx", "--suite=onnxruntime")
    settings = workspace.settings()
    if not choose_instruction_set(settings.training.kernels, settings.training.pack):
        raise InputError("--suite=onnxruntime needs the native kernels. Leave out --kernels=xla.")
    source = open_source(settings.model)
    data = load_job_data(
        settings.data,
        Stages(train=False),
        architecture=source.architecture,
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=settings.training.seed,
    )
    task, every = data.task, data.evals["eval"]
    rows = min(workspace.rows or len(every), len(every))
    by_length = np.argsort(every.lengths, kind="stable")
    examples = every.take(by_length[_spread(len(every), rows)])
    # In the order of their lengths, as onnxruntime is fastest. All get the same rows in a round.
    count = max(1, int(examples.offsets[-1]) // (TURN_TOKENS * workspace.cores))
    cuts = np.searchsorted(examples.offsets, np.arange(1, count) * examples.offsets[-1] // count)
    rounds = [[examples.take(part)] for part in np.split(np.arange(rows), cuts) if len(part)]
    single = [examples.take(np.array([row])) for row in _spread(rows, LATENCY_CALLS)]
    turns = LATENCY_CALLS // CALLS_A_TURN
    calls = [single[turn::turns] for turn in range(turns)]

    logger.info("Writing the ONNX graphs.")
    graphs = _write_graphs(load_model(settings.model, task), workspace.folder("graphs"))
    with ExitStack() as stack:
        workers, graph_names, cores = {}, {}, workspace.cores
        for precision in PEER_PRECISIONS:
            given: tuple[Any, ...] = graphs[precision], task, cores
            worker = workspace.worker(
                name := f"ort_{precision}", "scoring_timers:OnnxTimer", *given
            )
            workers[name], graph_names[name] = stack.enter_context(worker), list(graphs[precision])
        for precision in PEER_PRECISIONS if "openvino" in workspace.programs else ():
            name, target = f"openvino_{precision}", "openvino_timer:OpenVinoTimer"
            given = graphs["float32"]["export"], precision, examples, task, cores
            worker = workspace.worker(name, target, *given, packages=openvino_folder())
            workers[name], graph_names[name] = stack.enter_context(worker), ["export"]
        for precision in PRECISIONS:
            given = settings.model, task, settings.cores, precision
            worker = workspace.worker(precision, "scoring_timers:KjbertTimer", *given)
            workers[precision] = stack.enter_context(worker)
        for worker in workers.values():
            worker.answer()
            worker.send(signal.SIGSTOP)

        logger.info("Finding the peers' fastest settings.")
        usual, ways = rounds[len(rounds) // 2], {}
        for name, own_graphs in graph_names.items():
            options = itertools.product(own_graphs, sorted({1, cores}), BATCH_TOKENS)
            ways[name] = _fastest(
                workers[name], list(itertools.starmap(Way, options)), usual, single[-1:]
            )
        logger.info("Predicting %s rows in turns.", f"{rows:,}")
        batched = _in_turns(workers, rounds, usual[0].take(np.arange(min(8, len(usual[0])))))
        for name, own_graphs in graph_names.items():
            for_one = [Way(graph, 1, BATCH_TOKENS[0]) for graph in own_graphs]
            _fastest(workers[name], for_one, calls[0], single[-1:])
        logger.info("Predicting single texts in turns.")
        alone = _in_turns(workers, calls, single[-1])

    trained = source.head_trained and source.head_fits(task)
    programs = summarize(batched, alone, rows)
    for name, own in programs.items():
        own |= {"precision": name.rpartition("_")[2]}
        own |= {"way": ways[name]._asdict()} if name in ways else {}
        if trained:
            own |= _score(task, examples, batched[name], batched["float32"])
    tokens = int(examples.offsets[-1])
    return {"baseline": "ort_float32", "programs": programs, "tokens_a_row": tokens / rows}


def summarize(
    batched: Mapping[str, Sequence[Timing]], alone: Mapping[str, Sequence[Timing]], rows: int
) -> dict[str, dict[str, Any]]:
    seconds = {name: sum(each.seconds for each in own) for name, own in batched.items()}
    int8_seconds = min(own for name, own in seconds.items() if name.endswith("_int8"))
    latency = {name: statistics.median(each.seconds for each in own) for name, own in alone.items()}
    return {
        name: {
            "rows": rows,
            "rows_per_second": rows / seconds[name],
            "speed_ratio": seconds["ort_float32"] / seconds[name],
            "int8_ratio": int8_seconds / seconds[name],
            "busy_cores": sum(each.cpu_seconds for each in own) / seconds[name],
            "latency_ms": 1000 * latency[name],
            "latency_ratio": latency[name] / latency["ort_float32"],
        }
        for name, own in batched.items()
    }


def _spread(size: int, count: int) -> np.ndarray:
    return (2 * np.arange(count) + 1) * size // (2 * count)


def _write_graphs(model: TrainedModel, folder: Path) -> dict[str, dict[str, Path]]:
    from kjbert.benchmark.fused_onnx import fused_model
    from kjbert.weights.onnx.graph import is_too_large, onnx_model

    if is_too_large(model):
        raise InputError("--suite=onnxruntime takes models of up to 2 GB. Give a smaller one.")
    graphs: dict[str, dict[str, Path]] = {"float32": {}, "int8": {}}
    for name, build in (("export", onnx_model), ("fused", fused_model)):
        for precision, own in graphs.items():
            own[name] = folder / f"{name}-{precision}.onnx"
        proto = build(model)
        graphs["float32"][name].write_bytes(proto.SerializeToString())
        _quantize(proto, graphs["int8"][name])
    return graphs


def _quantize(proto: Any, path: Path) -> None:
    """Give the encoder's dense layers int8 by onnxruntime's own quantizer. It uses `proto` up."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.quant_utils import add_pre_process_metadata

    add_pre_process_metadata(proto)  # the graph has nothing to fold, and the quantizer would warn
    kept = ("pooler/", "head/")
    quantize_dynamic(
        proto,
        path,
        op_types_to_quantize=["MatMul", "Attention"],
        nodes_to_exclude=[
            n.name for n in proto.graph.node if any(i.startswith(kept) for i in n.input)
        ],
        per_channel=True,
        reduce_range=True,  # 7 bits: with 8, sums overflow on x86 without VNNI
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _turn(worker: Worker, method: str, *arguments: object) -> Any:
    """Between its turns a worker is stopped, since onnxruntime's threads spin when idle."""
    worker.send(signal.SIGCONT)
    answer = worker.ask(method, *arguments)
    worker.send(signal.SIGSTOP)
    return answer


def _fastest(
    worker: Worker, ways: Sequence[Way], groups: list[Examples], warm_up: list[Examples]
) -> Way:
    """Choose by a knock-out, in which the slower half leaves after each round."""
    spent = dict.fromkeys(ways, 0.0)
    while len(spent) > 1:
        for way in spent:
            _turn(worker, "choose", way)
            timings = _turn(worker, "time", warm_up + groups)[len(warm_up) :]
            spent[way] += sum(each.seconds for each in timings)
        spent = {way: spent[way] for way in sorted(spent, key=spent.__getitem__)[: len(spent) // 2]}
    (best,) = spent
    _turn(worker, "choose", best)
    return best


def _in_turns(
    workers: Mapping[str, Worker], rounds: Sequence[list[Examples]], warm_up: Examples
) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in workers}
    for worker in workers.values():
        _turn(worker, "time", [warm_up])
    for groups in rounds:
        for name, worker in workers.items():
            timings[name] += _turn(worker, "time", groups)
    return timings


def _score(
    task: Task, examples: Examples, timings: Sequence[Timing], exact: Sequence[Timing]
) -> dict[str, Any]:
    def score(own: Sequence[Timing]) -> float:
        outcomes = task.outcomes(examples.truth, np.concatenate([each.logits for each in own]))
        return task.score(outcomes, examples.truth)[task.headline[0]]

    own = score(timings)
    return {"metric": task.headline[0], "score": own, "score_change": own - score(exact)}
