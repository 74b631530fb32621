"""Turning the layers of an fp32 graph into int8, with ONNX Runtime's quantiser."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto
from onnxruntime import quantization

_LAYERS = {"Conv", "Gemm", "MatMul"}
_FP32_LAYERS = {"DeformConv", "ConvTranspose"}  # ONNX Runtime has no int8 kernels for these
_BETWEEN_LAYERS = {"Add", "Relu", "MaxPool", "Resize"}
_TAKE_GEOMETRY = {"RoiAlign", "DeformConv"}  # their further inputs are boxes, offsets and modulation


class _Inputs(quantization.CalibrationDataReader):
    def __init__(self, inputs: Iterator[dict[str, np.ndarray]]) -> None:
        self._inputs = inputs

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def to_int8(content: bytes, calibration_inputs: Iterator[dict[str, np.ndarray]]) -> bytes:
    """Return the file with QuantizeLinear and DequantizeLinear around its layers, which runtimes fuse into them."""
    model = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(content))
    _relu_before_pooling(model.graph)
    nodes = _nodes_to_quantize(model.graph)
    with tempfile.TemporaryDirectory() as folder, _silent_root_logger():
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            _Inputs(calibration_inputs),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            # Weights of 7 bits: without VNNI, x86 adds pairs of products in 16 bits, which 8 would overflow.
            reduce_range=True,
            # The mean of the images' ranges, so that one image's outlier does not coarsen the steps for all.
            extra_options={"CalibMovingAverage": True},
        )
        result = onnx.load(target)
    result.graph.ClearField("value_info")
    for field in ("opset_import", "metadata_props"):  # the quantiser adds its own
        result.ClearField(field)
        getattr(result, field).extend(getattr(model, field))
    result.producer_name, result.producer_version = model.producer_name, model.producer_version
    return result.SerializeToString()


def _nodes_to_quantize(graph: GraphProto) -> list[NodeProto]:
    """Choose the layers that feed another layer, and what lies between two such.

    The last layer of each head stays fp32: 256 steps are too few for scores, box deltas and a DCN's offsets.
    """
    features, constants = _features(graph), {one.name for one in graph.initializer}
    chosen = []
    quantized: set[str] = set()
    for node in graph.node:
        inputs = [name for name in node.input if name in features]
        is_layer = node.op_type in _LAYERS and node.input[1] in constants
        follows_layers = node.op_type in _BETWEEN_LAYERS and quantized.issuperset(inputs)
        if node.output[0] in features and (is_layer or follows_layers):
            chosen.append(node)
            quantized.add(node.output[0])
    return chosen


def _features(graph: GraphProto) -> set[str]:
    """Return the names of the values that reach a layer's input other than as geometry."""
    floats = {one.name for one in graph.value_info if one.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    features = set()
    for node in reversed(graph.node):
        if node.op_type in _LAYERS | _FP32_LAYERS:
            features.add(node.input[0])
        if not features.isdisjoint(node.output):
            features |= floats.intersection(node.input[:1] if node.op_type in _TAKE_GEOMETRY else node.input)
    return features


def _relu_before_pooling(graph: GraphProto) -> None:
    """Swap the stem's MaxPool and ReLU. Right after the convolution the ReLU is free, and halves the range."""
    for pool in [node for node in graph.node if node.op_type == "MaxPool"]:
        users = [node for node in graph.node if pool.output[0] in node.input]
        if [node.op_type for node in users] == ["Relu"]:
            [relu] = users
            pool.op_type, relu.op_type = "Relu", "MaxPool"
            relu.attribute.extend(pool.attribute)
            pool.ClearField("attribute")
            [declared] = [one for one in graph.value_info if one.name == pool.output[0]]
            declared.type.tensor_type.ClearField("shape")


@contextmanager
def _silent_root_logger() -> Iterator[None]:
    """The quantiser gives advice through the root logger, which would also set that up for the whole program."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
