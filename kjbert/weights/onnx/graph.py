"""Writes ONNX node by node, because Keras's exporter cannot leave the length open on JAX."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save_model

from kjbert.model.context import ModelInputs
from kjbert.model.forward import ForwardPass
from kjbert.model.heads import head_of
from kjbert.model.ops import Ops
from kjbert.model.spec import TrainedModel
from kjbert.model.weights import weight_shapes
from kjbert.weights.huggingface import write_all_but_weights

INPUTS = ("input_ids", "attention_mask", "token_type_ids")  # as Hugging Face's tokenizers name them
OPSET = 20  # the first with Gelu
IR_VERSION = 9  # opset 20's own; onnxruntime refuses one newer than itself
LARGEST_SINGLE_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


class OnnxOps(Ops):
    """Collects nodes and constants. A value is the name of a [batch, tokens, features] tensor."""

    def __init__(self, hidden_size: int) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.further_outputs: list[str] = []  # of the graph, beside the task's
        self._hidden = hidden_size

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output's name. An input that is no name becomes a constant."""
        name = f"{kind}_{len(self.nodes)}"
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _constant(self, value: float | list[int]) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, "f4" if isinstance(value, float) else "i8")
        return name

    def look_up(self, rows: str, table: str, indices: str) -> str:
        return self.op("Gather", table, indices)

    def first_tokens(self, head_rows: None, rows: str, x: str) -> str:
        return self.op("Gather", x, [0], axis=1)

    def mean_tokens(self, head_rows: None, rows: str, x: str) -> str:
        return self.op("MatMul", self.op("Softmax", self.op("Squeeze", rows, [1]), axis=-1), x)

    def add(self, a: str, b: str) -> str:
        return self.op("Add", a, b)

    def transposed(self, matrix: str) -> str:
        return self.op("Transpose", matrix)

    def dense(self, rows: str, x: str, kernel: str, bias: str) -> str:
        return self.add(self.op("MatMul", x, kernel), bias)

    def tanh(self, x: str) -> str:
        return self.op("Tanh", x)

    def relu(self, x: str) -> str:
        return self.op("Relu", x)

    def gelu(self, rows: str, x: str, form: str) -> str:
        return self.op("Gelu", x, approximate="tanh" if form == "tanh" else "none")

    def add_norm(
        self, rows: str, x: str, residual: str, gamma: str, beta: str, epsilon: float, *_: Any
    ) -> str:
        return self.op("LayerNormalization", self.add(residual, x), gamma, beta, epsilon=epsilon)

    def attention(
        self, query_rows: Any, rows: str, q: str, k: str, v: str, heads: int, *_: Any
    ) -> str:
        size = self._hidden // heads

        def split(x: str, order: list[int]) -> str:
            # A 0 keeps that axis: [batch, tokens, heads, head size], then in the given order.
            return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, size]), perm=order)

        scores = self.op("MatMul", split(q, [0, 2, 1, 3]), split(k, [0, 2, 3, 1]))
        weights = self.op("Softmax", self.add(self.op("Mul", scores, size**-0.5), rows), axis=-1)
        context = self.op("MatMul", weights, split(v, [0, 2, 1, 3]))
        context = self.op("Transpose", context, perm=[0, 2, 1, 3])
        return self.op("Reshape", context, [0, 0, self._hidden])


def write_onnx(model: TrainedModel, folder: Path, ops: OnnxOps | None = None) -> None:
    """Write model.onnx into `folder`, with its config and tokenizer. `ops` builds the graph."""
    write_graph(model, folder / "model.onnx", ops)
    write_all_but_weights(model, folder)


def write_graph(model: TrainedModel, path: Path, ops: OnnxOps | None = None) -> None:
    """Write the graph to `path`, and its weights beside it if one file cannot hold them."""
    weights = path.with_name(f"{path.name}.data")
    weights.unlink(missing_ok=True)  # onnx would append to it
    proto = onnx_model(model, ops)
    save_model(proto, path, save_as_external_data=is_too_large(model), location=weights.name)


def is_too_large(model: TrainedModel) -> bool:
    """Return whether the weights exceed what a single ONNX file can hold."""
    return sum(array.nbytes for array in model.weights.values()) > LARGEST_SINGLE_FILE


def onnx_model(model: TrainedModel, ops: OnnxOps | None = None) -> Any:
    """Build the model's graph with `ops`, and return it as an `onnx.ModelProto`."""
    arch, outputs, head = model.architecture, model.task.num_outputs, head_of(model.architecture)
    ops, names = ops or OnnxOps(arch.hidden_size), weight_shapes(arch, outputs)
    logits = ForwardPass(arch, ops, {name: name for name in names}, _inputs(ops)).logits()
    results = model.task.output_names
    shape: list[str | int] = ["batch", "length", head.logit_count(arch, outputs)]
    if not head.per_token:
        logits = ops.op("Squeeze", logits, [1])
        shape.remove("length")
    if len(results) == 1:
        ops.nodes[-1].output[0] = results[0]
    else:  # Each column of the logits is an output of its own.
        shape.pop()
        for number, name in enumerate(results):
            ops.op("Gather", logits, number, axis=2)
            ops.nodes[-1].output[0] = name

    inputs = INPUTS if arch.type_vocab_size else INPUTS[:2]
    value = helper.make_tensor_value_info
    proto = helper.make_model(
        helper.make_graph(
            ops.nodes,
            arch.family,
            [value(name, TensorProto.INT64, ["batch", "length"]) for name in inputs],
            [value(name, TensorProto.FLOAT, shape) for name in results]
            + [value(name, TensorProto.FLOAT, None) for name in ops.further_outputs],
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="kjbert",
    )
    used = {name for node in ops.nodes for name in node.input}  # A tagger's pooler is unused.
    arrays = ops.constants | {name: model.weights[name] for name in names if name in used}
    for name, array in arrays.items():
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    helper.set_model_props(
        proto, {"labels": json.dumps(model.task.labels), "problem_type": model.task.problem_type}
    )
    return proto


def _inputs(ops: OnnxOps) -> ModelInputs:
    ids, mask, segments = INPUTS
    positions = ops.op("Range", 0, ops.op("Gather", ops.op("Shape", ids), 1), 1)
    padding = ops.op("Sub", 1.0, ops.op("Cast", mask, to=TensorProto.FLOAT))
    bias = ops.op("Unsqueeze", ops.op("Mul", padding, -1e9), [1, 2])  # [batch, 1, 1, length]
    return ModelInputs(ids, positions, segments, bias)
