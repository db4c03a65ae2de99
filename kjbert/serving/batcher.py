"""Joins concurrent requests into batches, and schedules them on the model.

Small requests are joined into batches, of which two run at a time. No request waits for a batch to
fill: a batch is whatever arrived while the earlier ones ran. Each of the two has half of the
threads, so that one's Python code overlaps the other's kernels. A lone request has all the threads.

A large request never delays those batches. Its work is divided into steps, which take turns with
the steps of other large requests on two separate threads.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from kjbert.inference.predictor import Scheduler
from kjbert.serving.options import QUEUED_BODIES

BATCH_ROWS, BATCH_BYTES = 256, 32 << 10  # a batch is full at either limit
SMALL_BYTES = 8 << 10  # a request with a larger body, or with more rows than a batch, is large

Answer = asyncio.Future[list[Any]]


class BatchedModel(Protocol):
    """Computes a result for each row of a batch."""

    def predict(self, rows: Sequence[Any], halved: bool) -> list[Any]:
        """Return the result of each row. With `halved`, use only half of the threads."""

    def predict_in_steps(self, rows: Sequence[Any], schedule: Scheduler) -> list[Any]:
        """Return the same as `predict`, with the work divided into steps that `schedule` runs."""


class _QueuedRequest(NamedTuple):
    rows: Sequence[Any]
    size: int
    answer: Answer


class Batcher:
    """Runs a model for concurrent requests. Only the event loop's thread may call it.

    `on_batch` is called with the number of rows in each batch, and in each large request.
    """

    def __init__(self, model: BatchedModel, on_batch: Callable[[int], None]) -> None:
        self._model, self._on_batch = model, on_batch
        self._waiting: deque[_QueuedRequest] = deque()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="predict")
        self._workers: set[asyncio.Task[Any] | None] = set()
        self._running = 0  # the number of batches that the model is working on
        self._large: set[Answer] = set()
        # Each large request has a thread that only waits for its steps, one after another.
        self._large_threads = ThreadPoolExecutor(QUEUED_BODIES, thread_name_prefix="request")
        self._step_threads = ThreadPoolExecutor(2, thread_name_prefix="step")

    def submit(self, rows: Sequence[Any], size: int) -> Answer:
        """Queue the rows of a body of `size` bytes. Cancelling the future drops their work."""
        if size > SMALL_BYTES or len(rows) > BATCH_ROWS:
            return self._submit_large(rows)
        loop = asyncio.get_running_loop()
        request = _QueuedRequest(rows, size, loop.create_future())
        self._waiting.append(request)
        if len(self._workers) < 2:
            self._workers.add(loop.create_task(self._drain()))
        return request.answer

    def _submit_large(self, rows: Sequence[Any]) -> Answer:
        dropped = threading.Event()

        def run(step: Callable[[bool], Any]) -> Any:
            if dropped.is_set():
                raise CancelledError
            return step(bool(self._running) or len(self._large) > 1)

        def schedule(step: Callable[[bool], Any]) -> Any:
            return self._step_threads.submit(run, step).result()

        def on_done(answer: Answer) -> None:
            dropped.set()
            self._large.remove(answer)

        self._on_batch(len(rows))
        answer = asyncio.get_running_loop().run_in_executor(
            self._large_threads, self._model.predict_in_steps, rows, schedule
        )
        self._large.add(answer)
        answer.add_done_callback(on_done)
        return answer

    async def _drain(self) -> None:
        while self._waiting:
            batch, rows, size = [], 0, 0
            # If both workers are free, leave half of the requests to the other one.
            reserved = 0 if self._running or len(self._workers) < 2 else len(self._waiting) // 2
            while len(self._waiting) > reserved and rows < BATCH_ROWS and size < BATCH_BYTES:
                if not (request := self._waiting.popleft()).answer.cancelled():
                    batch.append(request)
                    rows, size = rows + len(request.rows), size + request.size
            if batch:
                is_alone = len(batch) == 1 and not (self._running or self._waiting or self._large)
                self._running += 1
                await self._run(batch, not is_alone)
                self._running -= 1
        self._workers.remove(asyncio.current_task())

    async def _run(self, batch: list[_QueuedRequest], halved: bool) -> None:
        rows = [row for request in batch for row in request.rows]
        self._on_batch(len(rows))
        loop = asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(self._threads, self._model.predict, rows, halved)
        except Exception as error:
            if len(batch) > 1:  # so that only the request at fault fails
                for request in batch:
                    await self._run([request], halved)
            elif not batch[0].answer.cancelled():
                batch[0].answer.set_exception(error)
            return
        start = 0
        for request in batch:
            if not request.answer.cancelled():
                request.answer.set_result(results[start : start + len(request.rows)])
            start += len(request.rows)
