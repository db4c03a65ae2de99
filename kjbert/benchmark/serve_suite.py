"""The suite that times `kjbert.serve` under concurrent clients, beside `predict` on a file."""

import json
import logging
import re
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from kjbert.benchmark import inputs
from kjbert.benchmark.contestant import failure
from kjbert.benchmark.serve_load import Load, request
from kjbert.benchmark.turns import run_alone
from kjbert.benchmark.workspace import Workspace
from kjbert.config.settings import CoreSettings
from kjbert.inference.files.predict import PredictRequest, predict_file
from kjbert.inference.predictor import Predictor
from kjbert.runtime.children import Child

logger = logging.getLogger(__name__)

CLIENTS, ROUNDS, ROWS = 32, 10, 100_000
SIZES = (1, 4, 16)  # instances a request


class FilePredictor:
    """`kjbert predict` without its start-up."""

    def __init__(self, model: str, source: str, output: str) -> None:
        self._predictor = Predictor.load(model, CoreSettings())
        self._request = PredictRequest(source, output, overwrite=True)

    def run(self) -> tuple[float, float]:
        """Its seconds, and those of the CPUs."""
        start, cpu = time.perf_counter(), time.process_time()
        predict_file(self._predictor, self._request)
        return time.perf_counter() - start, time.process_time() - cpu


def run(workspace: Workspace) -> dict[str, Any]:
    """In each round every contestant gets the same rows, while the others are idle."""
    data, model = workspace.settings().data, str(workspace.job_dir("model"))
    count = -(-(workspace.rows or ROWS) // ROUNDS)
    rows = list(inputs.repeated(inputs.glue_rows(data, "test"), count))
    folder, total = workspace.folder("rows"), count * ROUNDS
    source = inputs.write_glue(folder / "test.tsv", inputs.glue_task(data), "test", rows)
    output = folder / "predictions.jsonl"
    texts = [texts if len(texts) == 2 else texts[0] for texts, _ in rows]
    loads = {n: Load([request(texts[i : i + n]) for i in range(0, count, n)]) for n in SIZES}
    logger.info("Training the model, untimed, in a scratch folder and not in --job-dir.")
    run_alone(workspace.train("model", "--export_formats=none"))

    with ExitStack() as stack:
        server, port = _start_server(workspace, model, stack)
        arguments = "serve_suite:FilePredictor", model, str(source), str(output)
        worker = stack.enter_context(workspace.worker("predict", *arguments))
        worker.answer()
        # Untimed: it compiles, and both fill their tokenizers' caches.
        worker.ask("run")
        Load(loads[max(SIZES)].requests).run(port, CLIENTS)
        logger.info("Predicting %s rows in each of %d rounds.", f"{count:,}", ROUNDS)
        times, server_cpu, memory = np.zeros(2), dict.fromkeys(SIZES, 0.0), []
        for _ in range(ROUNDS):
            times += worker.ask("run")
            for size, load in loads.items():
                before = sum(server.cpu_times()[:2])
                load.run(port, CLIENTS)
                server_cpu[size] += sum(server.cpu_times()[:2]) - before
            memory.append(server.memory_info().rss)

    rate, lines = total / times[0], _lines(output)
    programs = {"predict": {"rows": total, "rows_per_second": rate, "cpu_seconds": times[1]}}
    for size, load in loads.items():
        programs[f"serve_{size}"] = {
            "rows": total,
            "rows_per_second": total / load.seconds,
            "speed_ratio": total / load.seconds / rate,
            "cpu_seconds": server_cpu[size],
            "clients_cpu_seconds": load.cpu_seconds,
            "requests": load.sent,
            "failed_requests": load.failed,
            "unequal_answers": unequal_answers(load, size, lines),
            "request_median_ms": 1000 * float(np.median(load.latencies)),
            "request_p99_ms": 1000 * float(np.percentile(load.latencies, 99)),
        }
    return {
        "baseline": "predict",
        "programs": programs,
        "clients": CLIENTS,
        "server_bytes": memory,
        "server_mb": memory[-1] / 1e6,
        "server_growth_mb": (memory[-1] - memory[0]) / 1e6,
    }


def unequal_answers(load: Load, size: int, lines: list[dict[str, Any]]) -> int:
    """The requests whose predictions differ from `predict`'s in any digit."""
    return sum(
        times
        for (index, body), times in load.answers.items()
        if json.loads(body)["predictions"] != lines[index * size : (index + 1) * size]
    )


def _start_server(workspace: Workspace, model: str, stack: ExitStack) -> tuple[psutil.Process, int]:
    program = workspace.kjbert("serve", "kjbert.serve", f"--model={model}", "--port=0")
    variables = dict(program.environment or {})
    variables.pop("KJBERT_SERVE_TOKEN", None)
    log = stack.enter_context(program.log.open("a+b"))
    child = stack.enter_context(Child(program.command, log, environment=variables))
    while not (found := re.search(r"Serving at http://[\d.]+:(\d+)/", child.output())):
        if child.poll() is not None:
            raise failure(child, "The server")
        time.sleep(0.1)
    return psutil.Process(child.pid), int(found[1])


def _lines(path: Path) -> list[dict[str, Any]]:
    """Without the ids, which the file has and the requests lack."""
    lines = map(json.loads, path.read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "id"} for line in lines]
