"""Joins the rows of concurrent requests into batches, of which two run at a time.

No request waits for company: a batch is whatever came while those before it ran. Each of two
batches has half of the threads, and so one's Python runs beside the other's kernels. A request that
is alone has them all.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

# A batch is closed at either. Together they bound the wait behind a large request.
MOST_ROWS, MOST_BYTES = 256, 32 << 10


class _Piece(NamedTuple):
    rows: Sequence[Any]
    size: int
    answer: asyncio.Future[list[Any]]


def pieces(rows: Sequence[Any], size: int) -> Iterator[tuple[Sequence[Any], int]]:
    """A request of `size` bytes in parts that fill at most about a batch, with their sizes."""
    step = max(1, min(MOST_ROWS, len(rows) * MOST_BYTES // size))
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        yield piece, size * len(piece) // len(rows)


class Batcher:
    """Only the event loop's thread may call it.

    `predict` is also told whether to halve its threads, and `on_batch` the rows of each batch.
    """

    def __init__(
        self, predict: Callable[[Sequence[Any], bool], list[Any]], on_batch: Callable[[int], None]
    ) -> None:
        self._predict, self._on_batch = predict, on_batch
        self._waiting: deque[_Piece] = deque()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="predict")
        self._lanes: set[asyncio.Task[Any] | None] = set()
        self._running = 0  # batches

    def submit(self, rows: Sequence[Any], size: int) -> asyncio.Future[list[Any]]:
        loop = asyncio.get_running_loop()
        piece = _Piece(rows, size, loop.create_future())
        self._waiting.append(piece)
        if len(self._lanes) < 2:
            self._lanes.add(loop.create_task(self._drain()))
        return piece.answer

    async def _drain(self) -> None:
        while self._waiting:
            batch, rows, size = [], 0, 0
            left = 0 if self._running or len(self._lanes) < 2 else len(self._waiting) // 2
            while len(self._waiting) > left and rows < MOST_ROWS and size < MOST_BYTES:
                batch.append(piece := self._waiting.popleft())
                rows, size = rows + len(piece.rows), size + piece.size
            is_alone = len(batch) == 1 and not (self._running or self._waiting)
            self._running += 1
            await self._run(batch, not is_alone)
            self._running -= 1
        self._lanes.remove(asyncio.current_task())

    async def _run(self, batch: list[_Piece], halved: bool) -> None:
        rows = [row for piece in batch for row in piece.rows]
        self._on_batch(len(rows))
        loop = asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(self._threads, self._predict, rows, halved)
        except Exception as error:
            if len(batch) > 1:  # so that only the request at fault fails
                for piece in batch:
                    await self._run([piece], halved)
            elif not batch[0].answer.cancelled():
                batch[0].answer.set_exception(error)
            return
        start = 0
        for piece in batch:
            if not piece.answer.cancelled():
                piece.answer.set_result(results[start : start + len(piece.rows)])
            start += len(piece.rows)
