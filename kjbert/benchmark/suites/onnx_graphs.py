"""Writes the graphs that onnxruntime is timed on: kjbert's export, and one of fused operators.

onnxruntime's optimizer fuses only graphs from PyTorch or TensorFlow, which compute the whole last
layer. The graph built here has the fused operators, and computes that layer for [CLS] only.
"""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from kjbert.errors import InputError
from kjbert.model.families import family_of
from kjbert.model.spec import TrainedModel
from kjbert.weights.onnx.graph import INPUTS, OnnxOps, is_too_large, onnx_model

_DOMAIN = "com.microsoft"


def write_graphs(model: TrainedModel, folder: Path) -> dict[str, dict[str, Path]]:
    """Write both graphs in float32 and int8. Return their paths by precision, then by name."""
    if is_too_large(model):
        raise InputError("--suite=onnxruntime takes models of up to 2 GB. Give a smaller one.")
    builders = {"export": onnx_model, "fused": fused_model}
    graphs = {p: {n: folder / f"{n}-{p}.onnx" for n in builders} for p in ("float32", "int8")}
    for name, build in builders.items():
        proto = build(model)  # type: ignore[operator]
        graphs["float32"][name].write_bytes(proto.SerializeToString())
        _quantize(proto, graphs["int8"][name])
    return graphs


def _quantize(proto: Any, path: Path) -> None:
    """Write the graph with int8 dense layers, by onnxruntime's quantizer, which alters `proto`."""
    add_pre_process_metadata(proto)  # the graph has nothing to fold, and the quantizer would warn
    in_float = ("pooler/", "head/")
    quantize_dynamic(
        proto,
        path,
        op_types_to_quantize=["MatMul", "Attention"],
        nodes_to_exclude=[
            n.name for n in proto.graph.node if any(i.startswith(in_float) for i in n.input)
        ],
        per_channel=True,
        reduce_range=True,  # 7 bits: with 8, sums overflow on x86 without VNNI
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )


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
        operands = x, residual, gamma, beta, *bias
        return self.op("SkipLayerNormalization", *operands, epsilon=epsilon, domain=_DOMAIN)

    def attention(
        self, query_rows: Any, rows: str, q: str, k: str, v: str, heads: int, *more: Any
    ) -> str:
        inputs, _, kernels, biases = zip(*(self._dense[each] for each in (q, k, v)), strict=True)
        if len(set(inputs)) > 1:  # Only [CLS] has a query, so Q, K and V cannot be fused.
            return super().attention(query_rows, rows, q, k, v, heads, *more)
        for names in (kernels, biases):
            self.constants["+".join(names)] = np.hstack([self._weights[name] for name in names])
        if not self._lengths:
            counts = self.op("ReduceSum", INPUTS[1], [1], keepdims=0)
            self._lengths = self.op("Cast", counts, to=TensorProto.INT32)
        operands = inputs[0], "+".join(kernels), "+".join(biases), self._lengths
        return self.op("Attention", *operands, num_heads=heads, domain=_DOMAIN)


def fused_model(model: TrainedModel) -> Any:
    """Return the model as a graph of fused operators, without the nodes that they replace."""
    if family_of(model.architecture).has_relative_positions:  # The fused attention has none.
        return onnx_model(model)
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
