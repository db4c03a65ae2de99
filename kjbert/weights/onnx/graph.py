"""Writes ONNX node by node, because Keras's exporter cannot leave the length open on JAX."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from onnx import TensorProto, helper, numpy_helper, save_model

from kjbert.model.context import ModelInputs
from kjbert.model.dropout import Dropout
from kjbert.model.forward import ForwardPass
from kjbert.model.heads import head_of
from kjbert.model.ops import NO_RELATIVE_POSITIONS, ByDistance, Ops, RelativePositions
from kjbert.model.spec import TrainedModel
from kjbert.model.weights import weight_shapes
from kjbert.weights.huggingface import write_all_but_weights

INPUTS = ("input_ids", "attention_mask", "token_type_ids")  # as Hugging Face's tokenizers name them
OPSET = 20  # the first with Gelu
IR_VERSION = 9  # opset 20's own; onnxruntime refuses one newer than itself
LARGEST_SINGLE_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph
_MASKED = -1e9  # the score of a key that is not attended to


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

    def _constant(self, value: float | list[int] | np.ndarray) -> str:
        array = np.asarray(value)
        array = array.astype("f4" if array.dtype.kind == "f" else "i8")
        content = f"{array.dtype}{array.shape}".encode() + array.tobytes()
        name = f"constant_{xxhash.xxh3_64_hexdigest(content)}"
        self.constants[name] = array  # Equal ones, such as each layer's rotations, are stored once.
        return name

    def look_up(self, rows: str, table: str, indices: str) -> str:
        return self.op("Gather", table, indices)

    def first_tokens(self, head_rows: None, rows: str, x: str) -> str:
        return self.op("Gather", x, [0], axis=1)

    def mean_tokens(self, head_rows: None, rows: str, x: str) -> str:
        return self.op("MatMul", self.op("Softmax", self.op("Squeeze", rows, [1]), axis=-1), x)

    def pool_tokens(
        self, head_rows: None, rows: str, x: str, modes: Sequence[str], firsts: None = None
    ) -> str:
        bias = self.op("Squeeze", rows, [1])  # [batch, 1, length]
        is_real = self.op("Cast", self.op("Greater", bias, -1.0), to=TensorProto.FLOAT)

        def pool(mode: str) -> str:
            if mode == "cls":
                return self.first_tokens(head_rows, rows, x)
            if mode == "max":
                masked = self.add(x, self.op("Transpose", bias, perm=[0, 2, 1]))
                return self.op("ReduceMax", masked, [1])
            weights = is_real
            if mode in ("weightedmean", "lasttoken"):
                weights = self.op("Mul", self.op("CumSum", is_real, 2), is_real)
            if mode == "lasttoken":
                weights = self.op("Hardmax", weights, axis=-1)
            total = self.op("ReduceSum", weights, [2])
            total = self.op("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total
            return self.op("Div", self.op("MatMul", weights, x), total)

        return self.op("Concat", *map(pool, modes), axis=-1)

    def map_indices(self, mapping: np.ndarray, indices: str) -> str:
        return self.op("Unsqueeze", self.op("Gather", mapping, indices), [0])  # a batch of one

    def rotate(self, x: str, positions: str, table: np.ndarray) -> str:
        size, half = table.shape[1], table.shape[1] // 2
        turns = self.op("Unsqueeze", self.op("Gather", table, positions), [1])
        heads = self.op("Reshape", x, [0, 0, self._hidden // size, size])
        cosines, sines, a, b = (
            self.op("Slice", both, [start], [start + half], [-1])
            for both in (turns, heads)
            for start in (0, half)
        )
        first = self.op("Sub", self.op("Mul", a, cosines), self.op("Mul", b, sines))
        second = self.add(self.op("Mul", b, cosines), self.op("Mul", a, sines))
        return self.op("Reshape", self.op("Concat", first, second, axis=-1), [0, 0, self._hidden])

    def add(self, a: str, b: str | None) -> str:
        return self.op("Add", a, b) if b else a  # A dense layer may have no bias.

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

    def gated_gelu(self, rows: str, gate: str, x: str, form: str) -> str:
        return self.op("Mul", self.gelu(rows, gate, form), x)

    def add_norm(
        self, rows: str, x: str, residual: str, gamma: str, beta: str, epsilon: float, *_: Any
    ) -> str:
        weights = filter(None, (gamma, beta))
        return self.op("LayerNormalization", self.add(residual, x), *weights, epsilon=epsilon)

    def attention(
        self,
        query_rows: Any,
        rows: str,
        q: str,
        k: str,
        v: str,
        heads: int,
        longest: int,
        dropout: Dropout,
        relative: RelativePositions = NO_RELATIVE_POSITIONS,
    ) -> str:
        size, mask, by_head, transposed = self._hidden // heads, rows, [0, 2, 1, 3], [0, 2, 3, 1]

        def split(x: str, order: list[int]) -> str:
            # A 0 keeps that axis: [batch, tokens, heads, head size], then in the given order.
            return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, size]), perm=order)

        def table(term: ByDistance) -> str:
            return self.op("Concat", term.behind, term.ahead, axis=1)

        def products(x: str, term: ByDistance, indices: str) -> str:
            """Return the product of each row of `x` with the term's vector at each of its
            indices."""
            with_all = self.op("MatMul", split(x, by_head), split(table(term), transposed))
            indices = self.op("Expand", indices, self.op("Shape", scores))
            return self.op("GatherElements", with_all, indices, axis=-1)

        scores = self.op("MatMul", split(q, by_head), split(k, transposed))
        if relative != NO_RELATIVE_POSITIONS:
            distances, table_rows = self._distances(rows)
        if relative.keys and relative.queries:
            by_key = products(k, relative.queries, self.op("Transpose", table_rows))
            by_query = products(q, relative.keys, table_rows)
            scores = self.add(
                scores, self.add(by_query, self.op("Transpose", by_key, perm=[0, 1, 3, 2]))
            )
        if relative.bias:
            biases = self.op("Gather", table(relative.bias), table_rows, axis=1)
            mask = self.add(mask, self.op("Transpose", biases, perm=[0, 3, 1, 2]))
        if relative.window:
            mask = self.op("Where", self.op("Greater", distances, relative.window), _MASKED, mask)
        scores = self.op("Mul", scores, (size * (3 if relative.keys else 1)) ** -0.5)
        weights = self.op("Softmax", self.add(scores, mask), axis=-1)
        context = self.op("Transpose", self.op("MatMul", weights, split(v, by_head)), perm=by_head)
        return self.op("Reshape", context, [0, 0, self._hidden])

    def _distances(self, rows: str) -> tuple[str, str]:
        """Return [queries, keys] twice: their distance, and its row in `behind` followed by
        `ahead`."""
        length = self.op("Gather", self.op("Shape", rows), 3)
        positions = self.op("Range", 0, length, 1)
        offsets = self.op("Sub", positions, self.op("Unsqueeze", positions, [1]))
        distances, is_behind = self.op("Abs", offsets), self.op("Less", offsets, 0)
        return distances, self.op("Where", is_behind, distances, self.add(distances, length))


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
    if encoder := arch.encoder:  # as in `SentenceEncoder.finish`
        logits = ops.op("LpNormalization", logits, axis=-1) if encoder.normalize else logits
        ops.op("Slice", logits, [0], [encoder.dimensions], [-1])
        shape[-1] = encoder.dimensions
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
    bias = ops.op("Unsqueeze", ops.op("Mul", padding, _MASKED), [1, 2])  # [batch, 1, 1, length]
    return ModelInputs(ids, positions, segments, bias)
