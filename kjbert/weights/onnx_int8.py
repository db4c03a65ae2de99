"""The ONNX export with the encoder's dense layers in int8, by onnxruntime's dynamic quantizer."""

from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from kjbert.spec import TrainedModel
from kjbert.weights.huggingface import write_all_but_weights
from kjbert.weights.onnx_graph import is_too_large, onnx_model

_EXACT = ("pooler/", "head/")  # small, and nothing after them evens their errors out


def write_onnx_int8(model: TrainedModel, folder: Path) -> None:
    quantize(onnx_model(model), folder / "model.onnx", is_too_large(model))
    write_all_but_weights(model, folder)


def quantize(proto: onnx.ModelProto, path: Path, external: bool = False) -> None:
    """This uses `proto` up. The embeddings stay float32: they would get one scale for all words."""
    add_pre_process_metadata(proto)  # the graph has nothing to fold, and the quantizer would warn
    exact = [n.name for n in proto.graph.node if any(i.startswith(_EXACT) for i in n.input)]
    quantize_dynamic(
        proto,
        path,
        op_types_to_quantize=["MatMul", "Attention"],
        nodes_to_exclude=exact,
        per_channel=True,
        reduce_range=True,  # 7 bits: with 8, sums overflow on x86 without VNNI
        use_external_data_format=external,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
