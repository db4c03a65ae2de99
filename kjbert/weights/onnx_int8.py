"""The ONNX export with the encoder's dense layers in int8.

onnxruntime's dynamic quantizer gives a whole batch's activations one scale. BERT has a few huge
values after GELU, at tokens such as [SEP], so that scale rounds all the other tokens to almost
nothing. Here each token has a scale of its own, which also makes a row independent of its batch.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from kjbert.spec import TrainedModel
from kjbert.weights.onnx_graph import OnnxOps, write_onnx

# With larger weights, the sum of two products overflows 16 bits on x86 without VNNI.
_LARGEST_WEIGHT, _LARGEST_ACTIVATION = 64, 127
_ZERO_POINT = "zero_point"  # of the activations, which are unsigned: onnxruntime's fast case
_TINY = 1e-12  # in place of a scale of 0


class Int8Ops(OnnxOps):
    """Quantizes the weights of the encoder's layers by column, and their inputs by token.

    The embeddings, the pooler and the head stay float32: nothing after them evens errors out.
    """

    def __init__(self, model: TrainedModel) -> None:
        super().__init__(model.architecture.hidden_size)
        self._weights = model.weights
        self._quantized: dict[str, tuple[str, str]] = {}  # query, key and value share an input
        self.constants[_ZERO_POINT] = np.array(_LARGEST_ACTIVATION + 1, np.uint8)

    def dense(self, rows: str, x: str, kernel: str, bias: str) -> str:
        if not kernel.startswith("layer_"):
            return super().dense(rows, x, kernel, bias)
        if x not in self._quantized:
            self._quantized[x] = self._quantize_tokens(x)
        integers, largest = self._quantized[x]
        weights, scales = self._quantize_kernel(kernel)
        sums = self.op("MatMulInteger", integers, weights, _ZERO_POINT)
        scaled = self.op("Mul", self.op("Cast", sums, to=TensorProto.FLOAT), scales)
        return self.add(self.op("Mul", scaled, largest), bias)

    def _quantize_tokens(self, x: str) -> tuple[str, str]:
        """Return `x` as uint8, and each token's largest magnitude as [batch, tokens, 1]."""
        largest = self.op("Max", self.op("ReduceMax", self.op("Abs", x), [-1]), _TINY)
        unit = self.op("Div", x, largest)
        return self.op("QuantizeLinear", unit, 1 / _LARGEST_ACTIVATION, _ZERO_POINT), largest

    def _quantize_kernel(self, kernel: str) -> tuple[str, str]:
        """Return the names of the kernel as int8, and of each column's factor for its sums."""
        names, weights = (f"{kernel}/int8", f"{kernel}/scales"), self._weights[kernel]
        scales = np.maximum(np.abs(weights).max(0), _TINY) / _LARGEST_WEIGHT
        self.constants[names[0]] = np.rint(weights / scales).astype(np.int8)
        self.constants[names[1]] = (scales / _LARGEST_ACTIVATION).astype(np.float32)
        return names


def write_onnx_int8(model: TrainedModel, folder: Path) -> None:
    """Write model.onnx with int8 dense layers into `folder`, with its config and tokenizer."""
    write_onnx(model, folder, Int8Ops(model))
