"""OpenVINO as a contestant of the suite `onnxruntime`, on kjbert's ONNX export."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import openvino

from kjbert.benchmark.scoring_timers import OnnxTimer
from kjbert.data.examples import Examples
from kjbert.inference.runners.onnx import padded_batch
from kjbert.tasks import Task

_CALIBRATION_ROWS = 64


def _in_precision(graph: Path, precision: str, calibration: Examples) -> Path:
    """Return the graph to time. For int8, NNCF first quantizes it statically, with SmoothQuant."""
    if precision == "float32":
        return graph
    import nncf

    model = openvino.Core().read_model(graph)
    rows = np.linspace(0, len(calibration) - 1, _CALIBRATION_ROWS).astype(int)[:, None]
    batches = [padded_batch(calibration, row)[0][: len(model.inputs)] for row in rows]
    kind = nncf.ModelType.TRANSFORMER
    model = nncf.quantize(model, nncf.Dataset(batches), model_type=kind, subset_size=len(batches))
    openvino.save_model(model, path := graph.with_name("openvino-int8.xml"), compress_to_fp16=False)
    return path


class OpenVinoTimer(OnnxTimer):
    def __init__(
        self, graph: Path, precision: str, calibration: Examples, task: Task, cores: int
    ) -> None:
        graphs = {"export": _in_precision(graph, precision, calibration)}
        super().__init__(graphs, task, cores, lambda path, n: _compiled(path, cores, cores // n))


_Infer = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def _compiled(path: Path, cores: int, streams: int) -> _Infer:
    options = {"INFERENCE_NUM_THREADS": cores, "NUM_STREAMS": streams}
    options |= {"INFERENCE_PRECISION_HINT": "f32"}  # type: ignore[dict-item]
    model, own = openvino.Core().compile_model(path, "CPU", options), threading.local()

    def infer(arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        own.request = getattr(own, "request", None) or model.create_infer_request()
        return own.request.infer(arrays[: len(model.inputs)]).to_tuple()

    return infer
