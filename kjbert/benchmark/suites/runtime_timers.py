"""The contestants of --suite=onnxruntime. Each is built in a worker process of its own."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kjbert.benchmark.harness import Timed, timed
from kjbert.config.settings import CoreSettings, ModelSettings
from kjbert.data.examples import Examples
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners import onnx
from kjbert.inference.runners.gathering import Parts, gather, over_windows
from kjbert.model.spec import TrainedModel
from kjbert.runtime.start import start_runtime
from kjbert.tasks import Task
from kjbert.weights.source import open_source

_CALIBRATION_ROWS = 64


def load_model(settings: ModelSettings, task: Task) -> TrainedModel:
    """Load the job's initial checkpoint with a head for `task`."""
    source = open_source(settings)
    return TrainedModel(source.architecture.for_task(task), source.load(task, 0), task, None)


class _LogitsTimer:
    _logits: Callable[[Examples], np.ndarray]

    def time(self, calls: list[Examples]) -> list[Timed]:
        """Time one call for each item of `calls`. Its result is the logits."""
        return [timed(self._logits, examples) for examples in calls]


class KjbertTimer(_LogitsTimer):
    """Times kjbert's own predictor in one precision."""

    def __init__(
        self, task: Task, model: ModelSettings, cores: CoreSettings, precision: str
    ) -> None:
        loaded = load_model(model, task)
        plan = start_runtime(cores, loaded.architecture, None)
        self._logits = Predictor(loaded, plan, precision=precision).logits


class OnnxTimer(_LogitsTimer):
    """Times onnxruntime on one of several graphs."""

    def __init__(self, task: Task, graphs: dict[str, Path], cores: int) -> None:
        self._task, self._pool = task, ThreadPoolExecutor(cores)
        self._logits = lambda examples: gather(task, over_windows(self._run, task.window), examples)
        self._sessions = {
            (name, streams): self._open(path, cores, streams)
            for name, path in graphs.items()
            for streams in {1, cores}
        }

    def configure(self, graph: str, streams: int, batch_tokens: int) -> None:
        """Choose the graph, how many batches run at a time, and the size of a batch."""
        self._session = self._sessions[graph, streams]
        self._streams, self._batch_tokens = streams, batch_tokens

    def _open(self, path: Path, cores: int, streams: int) -> onnx.Session:
        return onnx.open_session(path, cores // streams)

    def _run(self, examples: Examples, indices: np.ndarray) -> Parts:
        streams, tokens = self._streams, examples.lengths[indices].sum()
        count = streams * max(1, round(tokens / (streams * self._batch_tokens)))
        return (self._pool.map if streams > 1 else map)(
            lambda batch: (batch, onnx.batch_logits(self._session, self._task, examples, batch)),
            onnx.split_by_length(examples, indices, count),
        )


class OpenVinoTimer(OnnxTimer):
    """Times OpenVINO on kjbert's export. Given `calibration` rows, NNCF first makes it int8."""

    def __init__(
        self, task: Task, graphs: dict[str, Path], cores: int, calibration: Examples | None
    ) -> None:
        import openvino

        self._core, path = openvino.Core(), graphs["export"]
        if calibration is not None:
            import nncf

            model = self._core.read_model(path)
            rows = np.linspace(0, len(calibration) - 1, _CALIBRATION_ROWS).astype(int)[:, None]
            data = nncf.Dataset(
                [onnx.padded_batch(calibration, r)[0][: len(model.inputs)] for r in rows]
            )
            kind = nncf.ModelType.TRANSFORMER  # It turns on SmoothQuant.
            model = nncf.quantize(model, data, model_type=kind, subset_size=len(rows))
            path = path.with_name("openvino-int8.xml")
            openvino.save_model(model, path, compress_to_fp16=False)
        super().__init__(task, {"export": path}, cores)

    def _open(self, path: Path, cores: int, streams: int) -> onnx.Session:
        options = dict(
            INFERENCE_NUM_THREADS=cores, NUM_STREAMS=streams, INFERENCE_PRECISION_HINT="f32"
        )
        model, local = self._core.compile_model(path, "CPU", options), threading.local()

        def infer(arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
            local.request = getattr(local, "request", None) or model.create_infer_request()
            return local.request.infer(arrays[: len(model.inputs)]).to_tuple()

        return infer
