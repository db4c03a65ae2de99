"""The suite that times `kjbert serve` under concurrent clients, beside `predict` on a file."""

import json
import logging
import math
import re
import selectors
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

from kjbert.benchmark import datasets, turns
from kjbert.benchmark.harness import Harness, timed
from kjbert.config.settings import CoreSettings
from kjbert.errors import RunError
from kjbert.inference.files.predict import PredictRequest, predict_file
from kjbert.inference.predictor import Predictor

logger = logging.getLogger(__name__)

_CLIENTS, _ROUNDS, _ROWS, _TIMEOUT_SECONDS = 32, 10, 100_000, 600
_SIZES = (1, 4, 16)  # instances in a request
_LENGTH = re.compile(rb"content-length: (\d+)")


def serve(harness: Harness) -> dict[str, Any]:
    """Give `predict` and the server the same rows in each round, while the other is idle."""
    data, count = harness.settings().data, math.ceil((harness.rows or _ROWS) / _ROUNDS)
    rows, total = datasets.glue_rows(data, "test", count), count * _ROUNDS
    source = datasets.write_glue(harness.scratch / "test.tsv", data, "test", rows)
    texts = [texts if len(texts) == 2 else texts[0] for texts, _ in rows]
    loads = {n: Load([request(texts[i : i + n]) for i in range(0, count, n)]) for n in _SIZES}
    model, output = str(harness.trained_model("none")), harness.scratch / "predictions.jsonl"
    server, port = _start_server(harness, model)
    worker = harness.worker("predict", "serving:PredictTimer", model, source, str(output))
    worker.answer()
    # One untimed round fills the tokenizers' caches.
    worker.ask("run")
    Load(loads[max(_SIZES)].requests).run(port, _CLIENTS)

    logger.info("Predicting %s rows in each of %d rounds.", f"{count:,}", _ROUNDS)
    times, server_cpu, memory = np.zeros(2), dict.fromkeys(_SIZES, 0.0), []
    for _ in range(_ROUNDS):
        times += worker.ask("run")
        for size, load in loads.items():
            before = sum(server.cpu_times()[:2])
            load.run(port, _CLIENTS)
            server_cpu[size] += sum(server.cpu_times()[:2]) - before
        memory.append(server.memory_info().rss)

    rate, lines = total / times[0], list(map(json.loads, output.read_text().splitlines()))
    for line in lines:
        line.pop("id", None)  # The file has ids, and the requests have none.
    programs = {"predict": {"rows": total, "rows_per_second": rate, "cpu_seconds": times[1]}}
    for size, load in loads.items():
        programs[f"serve_{size}"] = {
            "rows": total,
            "rows_per_second": total / load.seconds,
            "speed_ratio": total / load.seconds / rate,
            "cpu_seconds": server_cpu[size],
            "clients_cpu_seconds": load.cpu_seconds,
            "requests": len(load.latencies),
            "failed_requests": len(load.latencies) - load.answers.total(),
            "unequal_answers": load.unequal_answers(size, lines),
            "request_median_ms": 1000 * float(np.median(load.latencies)),
            "request_p99_ms": 1000 * float(np.percentile(load.latencies, 99)),
        }
    return {
        "baseline": "predict",
        "programs": programs,
        "clients": _CLIENTS,
        "server_bytes": memory,
        "server_mb": memory[-1] / 1e6,
        "server_growth_mb": (memory[-1] - memory[0]) / 1e6,
    }


def _start_server(harness: Harness, model: str) -> tuple[psutil.Process, int]:
    server = harness.module("serve", "kjbert.serve", f"--model={model}", "--port=0")
    child = harness.stack.enter_context(turns.ContestantProcess(server)).start()
    while not (address := re.search(r"Serving at http://[\d.]+:(\d+)/", child.output())):
        if child.poll() is not None:
            raise turns.failure(child, "The server")
        time.sleep(0.1)
    return psutil.Process(child.pid), int(address[1])


class PredictTimer:
    """Runs `kjbert predict` without its start-up, in a worker process."""

    def __init__(self, model: str, source: str, output: str) -> None:
        self._predictor = Predictor.load(model, CoreSettings())
        self._request = PredictRequest(source, output, overwrite=True)

    def run(self) -> tuple[float, float]:
        """Predict the file once, and return the wall-clock seconds and the CPU seconds."""
        return timed(predict_file, self._predictor, self._request)[:2]


def request(instances: Sequence[Any]) -> bytes:
    """Return the HTTP request for the predictions of `instances`."""
    body = json.dumps({"instances": instances}).encode()
    head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass
class Load:
    """Ready-made requests, and what the clients saw in all runs of them.

    The clients share the server's cores, so they use bare sockets and parse no answer while timed.
    """

    requests: Sequence[bytes]
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    # The answers with status 200, counted by the request's index and the body.
    answers: Counter[tuple[int, bytes]] = field(default_factory=Counter)

    def run(self, port: int, clients: int) -> None:
        """Send each request once to the local `port`, over `clients` connections."""
        waiting = enumerate(self.requests)
        with selectors.DefaultSelector() as selector, ExitStack() as stack:
            for _ in range(min(clients, len(self.requests))):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client = self._client(connection, waiting)
                selector.register(connection, selectors.EVENT_READ, client)
            seconds, cpu_seconds, _ = timed(_run_clients, selector)
        self.seconds += seconds
        self.cpu_seconds += cpu_seconds

    def unequal_answers(self, size: int, lines: Sequence[Any]) -> int:
        """Count the answers, of `size` instances each, that differ from `lines` in any digit."""
        return sum(
            times
            for (index, body), times in self.answers.items()
            if json.loads(body)["predictions"] != lines[index * size : (index + 1) * size]
        )

    def _client(self, connection: socket.socket, waiting: Iterator[Any]) -> Iterator[bool]:
        """Send one request after another. Yield whenever there is a need to wait for data."""
        for index, message in waiting:
            start, received, body, length = time.perf_counter(), b"", b"", None
            connection.sendall(message)
            while not (body and length and len(body) == int(length[1])):
                yield True
                if not (data := connection.recv(1 << 16)):
                    raise RunError("The server closed a connection without an answer.")
                received += data
                head, _, body = received.partition(b"\r\n\r\n")
                length = _LENGTH.search(head)
            self.latencies.append(time.perf_counter() - start)
            if received.startswith(b"HTTP/1.1 200"):
                self.answers[index, body] += 1


def _run_clients(selector: selectors.BaseSelector) -> None:
    ready = list(selector.get_map().values())
    while ready:
        for key in ready:
            if not next(key.data, False):  # The client has found no request left to send.
                selector.unregister(key.fileobj)
        if not selector.get_map():
            return
        ready = [key for key, _ in selector.select(_TIMEOUT_SECONDS)]
    raise RunError(f"The server gave no answer for {_TIMEOUT_SECONDS} s.")
