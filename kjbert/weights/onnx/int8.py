"""The ONNX export with most of the encoder's dense layers in int8.

A few of BERT's activations are huge, and one scale for them rounds all the others to almost
nothing. Three things prevent that. The layers after GELU, where they are largest, stay float32.
Each token has a scale of its own. And features that are always large are scaled down, while their
weights are scaled up to match, as in SmoothQuant (Xiao et al., 2023).
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from onnx import TensorProto

from kjbert.model.spec import TrainedModel
from kjbert.weights.onnx.comparison import float_outputs, random_rows
from kjbert.weights.onnx.graph import OnnxOps, write_onnx

# With larger weights, the sum of two products overflows 16 bits on x86 without VNNI.
_LARGEST_WEIGHT, _LARGEST_ACTIVATION = 64, 127
_ZERO_POINT = "zero_point"  # of the activations, which are unsigned: onnxruntime's fast case
_TINY = 1e-12  # in place of a scale of 0
_CALIBRATION_ROWS = 16


def write_onnx_int8(model: TrainedModel, folder: Path) -> None:
    """Write model.onnx with int8 dense layers into `folder`, with its config and tokenizer."""
    write_onnx(model, folder, _Int8Ops(model, _smoothing_factors(model, folder)))


def _smoothing_factors(model: TrainedModel, folder: Path) -> dict[str, np.ndarray]:
    """Return, for each kernel to quantize, the divisor of each of its input features.

    It is the square root of the feature's largest magnitude, so that the activations and the
    weights share the range between them.
    """
    ops = _CalibrationOps(model.architecture.hidden_size)
    rows = random_rows(model, _CALIBRATION_ROWS, seed=1)  # `relative_error` uses other rows.
    outputs = float_outputs(model, rows, folder, 1, ops)
    largest = {
        kernel: np.max([outputs[name] for name in names], axis=(0, 1))
        for kernel, names in ops.maxima.items()
    }
    # A feature that was almost silent on these rows may not be on others.
    return {k: np.sqrt(np.maximum(v, np.median(v) / 4 + _TINY)) for k, v in largest.items()}


class _CalibrationOps(OnnxOps):
    """Builds the float32 graph, with an output for the largest input features of each kernel."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size)
        self.maxima: dict[str, list[str]] = defaultdict(list)  # ALBERT's layers share a kernel

    def dense(self, rows: str, x: str, kernel: str, bias: str) -> str:
        # The pooler and the head stay float32 too: nothing after them evens errors out.
        if kernel.startswith("layer_") and not kernel.endswith("/output/kernel"):
            largest = self.op("ReduceMax", self.op("Abs", x), [0, 1])
            self.maxima[kernel].append(largest)
            self.further_outputs.append(largest)
        return super().dense(rows, x, kernel, bias)


class _Int8Ops(OnnxOps):
    """Quantizes each kernel that has smoothing `factors` by column, and its input by token."""

    def __init__(self, model: TrainedModel, factors: dict[str, np.ndarray]) -> None:
        super().__init__(model.architecture.hidden_size)
        self._weights, self._factors = model.weights, factors
        self._inputs: dict[tuple[str, bytes], tuple[str, str]] = {}
        self.constants[_ZERO_POINT] = np.array(_LARGEST_ACTIVATION + 1, np.uint8)

    def dense(self, rows: str, x: str, kernel: str, bias: str) -> str:
        if kernel not in self._factors:
            return super().dense(rows, x, kernel, bias)
        key = x, self._factors[kernel].tobytes()  # query, key and value share their input
        if key not in self._inputs:
            self._inputs[key] = self._quantize_input(x, kernel)
        integers, largest = self._inputs[key]
        weights, scales = self._quantize_kernel(kernel)
        sums = self.op("MatMulInteger", integers, weights, _ZERO_POINT)
        scaled = self.op("Mul", self.op("Cast", sums, to=TensorProto.FLOAT), scales)
        return self.add(self.op("Mul", scaled, largest), bias)

    def _quantize_input(self, x: str, kernel: str) -> tuple[str, str]:
        """Return `x` smoothed as uint8, and each token's largest magnitude [batch, tokens, 1]."""
        self.constants[f"{kernel}/smoothing"] = (1 / self._factors[kernel]).astype(np.float32)
        x = self.op("Mul", x, f"{kernel}/smoothing")
        largest = self.op("Max", self.op("ReduceMax", self.op("Abs", x), [-1]), _TINY)
        unit = self.op("Div", x, largest)
        return self.op("QuantizeLinear", unit, 1 / _LARGEST_ACTIVATION, _ZERO_POINT), largest

    def _quantize_kernel(self, kernel: str) -> tuple[str, str]:
        """Return the names of the kernel as int8, and of each column's factor for its sums."""
        weights = self._weights[kernel] * self._factors[kernel][:, None]
        scales = np.maximum(np.abs(weights).max(0), _TINY) / _LARGEST_WEIGHT
        self.constants[f"{kernel}/int8"] = np.rint(weights / scales).astype(np.int8)
        self.constants[f"{kernel}/scales"] = (scales / _LARGEST_ACTIVATION).astype(np.float32)
        return f"{kernel}/int8", f"{kernel}/scales"
