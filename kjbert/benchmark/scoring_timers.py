"""The contestants of the suite `onnxruntime`. Each is built in a process of its own."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kjbert.config.settings import CoreSettings, ModelSettings
from kjbert.data.examples import Examples
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners.gathering import Parts, gather, over_windows
from kjbert.model.spec import TrainedModel
from kjbert.runtime.start import start_runtime
from kjbert.tasks import Task
from kjbert.weights.source import open_source


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    logits: np.ndarray


class Way(NamedTuple):
    """To run a peer."""

    graph: str
    lanes: int  # batches at a time, each on one thread; or 1, on all threads
    batch_tokens: int


def load_model(settings: ModelSettings, task: Task) -> TrainedModel:
    source = open_source(settings)
    return TrainedModel(source.architecture.for_task(task), source.load(task, 0), task, None)


class _Timer:
    """From token ids to logits."""

    def logits(self, examples: Examples) -> np.ndarray:
        raise NotImplementedError

    def time(self, groups: list[Examples]) -> list[Timing]:
        """A call for each group."""
        timings = []
        for examples in groups:
            start, cpu = time.perf_counter(), time.process_time()
            logits = self.logits(examples)
            timings.append(Timing(time.perf_counter() - start, time.process_time() - cpu, logits))
        return timings


class KjbertTimer(_Timer):
    def __init__(
        self, settings: ModelSettings, task: Task, cores: CoreSettings, precision: str
    ) -> None:
        model = load_model(settings, task)
        plan = start_runtime(cores, model.architecture, None)
        self._predictor = Predictor(model, plan, precision=precision)

    def logits(self, examples: Examples) -> np.ndarray:
        return self._predictor.logits(examples)


class OnnxTimer(_Timer):
    def __init__(self, graphs: dict[str, Path], task: Task, cores: int, load: Any = None) -> None:
        from kjbert.inference.runners.onnx import open_session

        self._task, self._pool = task, ThreadPoolExecutor(cores)
        self._sessions = {
            (name, lanes): (load or open_session)(path, cores // lanes)
            for name, path in graphs.items()
            for lanes in {1, cores}
        }

    def choose(self, way: Way) -> None:
        self._way = way

    def logits(self, examples: Examples) -> np.ndarray:
        return gather(self._task, over_windows(self._run, self._task.window), examples)

    def _run(self, examples: Examples, indices: np.ndarray) -> Parts:
        from kjbert.inference.runners.onnx import batch_logits, split_by_length

        graph, lanes, tokens = self._way
        count = lanes * max(1, round(examples.lengths[indices].sum() / (lanes * tokens)))
        session = self._sessions[graph, lanes]
        return (self._pool.map if lanes > 1 else map)(
            lambda batch: (batch, batch_logits(session, self._task, examples, batch)),
            split_by_length(examples, indices, count),
        )
