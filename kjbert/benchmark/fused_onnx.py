"""The model in onnxruntime's fused operators for transformers.

Its own optimizer finds them only in graphs that PyTorch or TensorFlow exported, and those compute
the whole last layer. Built here, the graph has them and still spares that work.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from kjbert.model.spec import TrainedModel
from kjbert.weights.onnx.graph import INPUTS, OnnxOps, onnx_model

_DOMAIN = "com.microsoft"


class _FusedOps(OnnxOps):
    def __init__(self, model: TrainedModel) -> None:
        super().__init__(model.architecture.hidden_size)
        self._weights = model.weights
        self._dense: dict[str, tuple[str, str, str, str]] = {}  # input, product, kernel, bias
        self._lengths = ""

    def dense(self, rows: str, x: str, kernel: str, bias: str) -> str:
        product = self.op("MatMul", x, kernel)
        self._dense[y := self.add(product, bias)] = x, product, kernel, bias
        return y

    def gelu(self, rows: str, x: str, form: str) -> str:
        _, product, _, bias = self._dense[x]
        return self.op("FastGelu" if form == "tanh" else "BiasGelu", product, bias, domain=_DOMAIN)

    def add_norm(
        self, rows: str, x: str, residual: str, gamma: str, beta: str, epsilon: float, *_: Any
    ) -> str:
        x, *bias = self._dense[x][1::2] if x in self._dense else (x,)
        given = x, residual, gamma, beta, *bias
        return self.op("SkipLayerNormalization", *given, epsilon=epsilon, domain=_DOMAIN)

    def attention(
        self, query_rows: Any, rows: str, q: str, k: str, v: str, heads: int, *_: Any
    ) -> str:
        inputs, _, kernels, biases = zip(*(self._dense[each] for each in (q, k, v)), strict=True)
        if len(set(inputs)) > 1:  # only [CLS] asks
            return super().attention(query_rows, rows, q, k, v, heads)
        for names in (kernels, biases):
            self.constants["+".join(names)] = np.hstack([self._weights[name] for name in names])
        if not self._lengths:
            counts = self.op("ReduceSum", INPUTS[1], [1], keepdims=0)
            self._lengths = self.op("Cast", counts, to=TensorProto.INT32)
        given = inputs[0], "+".join(kernels), "+".join(biases), self._lengths
        return self.op("Attention", *given, num_heads=heads, domain=_DOMAIN)


def fused_model(model: TrainedModel) -> Any:
    proto = onnx_model(model, _FusedOps(model))
    proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    needed = {"logits"}
    for number in reversed(range(len(proto.graph.node))):
        if proto.graph.node[number].output[0] in needed:
            needed.update(proto.graph.node[number].input)
        else:
            del proto.graph.node[number]
    for number in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[number].name not in needed:
            del proto.graph.initializer[number]
    return proto
