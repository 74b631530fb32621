"""Tracing the detector into an ONNX graph from image to detections."""

import json
from typing import Any

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from detector import __version__
from detector.deploy.comparison import INNER, PER_DETECTION, Values, recorded
from detector.deploy.half import to_half
from detector.deploy.operators import OPSET, resizing, translations
from detector.deploy.program import OPEN, padded_outputs, tracing_to
from detector.model.faster_rcnn import FasterRCNN
from detector.model.mask_grids import MASK_SIZE

_IR_VERSION = 9  # that of the opset. Older runtimes refuse the exporter's own.


class _FromResized(nn.Module):
    def __init__(self, model: FasterRCNN, batch: bool) -> None:
        super().__init__()
        self.model, self.batch = model, batch

    def forward(self, images: Tensor, sizes: Tensor, original_sizes: Tensor, score_threshold: Tensor) -> Values:
        """The detections, and the inner values that the check reads."""
        with recorded(self.model) as inner:
            found = padded_outputs(self.model, images, sizes, original_sizes, score_threshold)
        if not self.batch:
            filled = (found["labels"][0] > 0).nonzero()[:, 0]
            found = {name: found[name][0].index_select(0, filled) for name in PER_DETECTION if name in found}
        return found | {INNER + name: value for name, value in inner.items()}


def to_onnx(model: FasterRCNN, dtype: torch.dtype, header: dict[str, object], batch: bool) -> onnx.ModelProto:
    """Each key of `header` goes into the metadata, as JSON."""
    result = trace(model, batch)
    graph = result.graph
    if dtype == torch.float16:
        to_half(graph)
    rows: list[Any] = ["batch", model.config.max_detections] if batch else ["detections"]
    shapes = [[*rows, 4], rows, rows, *[["batch"]] * batch, *[[*rows, MASK_SIZE, MASK_SIZE]] * model.config.masks]
    del graph.outputs[len(shapes) :]  # the inner values keep their names
    for output, shape in zip(graph.outputs, shapes):
        output.shape = ir.Shape(shape)
    threshold = graph.inputs.pop()
    threshold.const_value = ir.tensor(model.config.score_threshold, ir.DataType.FLOAT)
    graph.register_initializer(threshold)

    # The exporter's notes hold stack traces and local paths.
    proto = ir.to_proto(result)
    for part in (proto.graph, *proto.graph.node, *proto.graph.initializer, *proto.graph.output):
        part.ClearField("metadata_props")
    proto.graph.ClearField("value_info")
    proto.ir_version, proto.producer_name, proto.producer_version = _IR_VERSION, "amp-detector", __version__
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in header.items()})
    return proto


def trace(model: FasterRCNN, batch: bool) -> ir.Model:
    """In fp32, with constants folded. The threshold is an input, and the inner values are outputs."""
    count, along_batch = (2, {0: OPEN}) if batch else (1, {})
    # Only the example's shape is read.
    example = torch.empty(count, 3, 4096, 4160), *(torch.empty(count, 2).long() for _ in range(2)), torch.empty(())
    varying = along_batch | {2: OPEN, 3: OPEN}, along_batch, along_batch, None
    with tracing_to("ONNX"):
        program = torch.export.export(_FromResized(model, batch).eval(), example, dynamic_shapes=varying)
        translated: Any = torch.onnx.export(
            program,
            output_names=program.call_spec.out_spec.context,
            opset_version=OPSET,
            custom_translation_table=translations(batch),
            optimize=False,
            verbose=False,
        )
        _prepend(resizing(model.config.min_size, model.config.max_size, batch), translated.model.graph)
        optimizer.optimize(translated.model, input_size_limit=2**31, output_size_limit=2**31)
    return translated.model


def _prepend(first: ir.Graph, graph: ir.Graph) -> None:
    """Feed the first inputs of `graph` from the outputs of `first`, whose one input takes their place."""
    nodes, image, outputs = list(first), first.inputs.pop(), list(first.outputs)
    first.outputs.clear()
    first.remove(nodes)
    graph.insert_before(graph[0], nodes)
    for output in outputs:
        graph.inputs.pop(0).replace_all_uses_with(output)
    graph.inputs.insert(0, image)
