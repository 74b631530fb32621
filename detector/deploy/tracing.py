"""Tracing the detector into an ONNX graph from image to detections."""

import copy
import json
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter.rules import common as rules
from torch import Tensor, nn

from detector import __version__
from detector.batch import COARSEST_STRIDE
from detector.deploy.comparison import Values, recorded
from detector.deploy.half import to_half
from detector.deploy.operators import OPSET, resizing, translations
from detector.deploy.program import OPEN, padded_outputs, tracing_to
from detector.model.faster_rcnn import FasterRCNN
from detector.portable.onnx_file import INNER

_IR_VERSION = 9  # that of the opset. Older runtimes refuse the exporter's own.


class _FromResized(nn.Module):
    def __init__(self, model: FasterRCNN, batch: bool) -> None:
        super().__init__()
        self.model, self.batch = model, batch

    def forward(self, blocks: Tensor, sizes: Tensor, original_sizes: Tensor, score_threshold: Tensor) -> Values:
        """Return the detections, and the inner values that the check reads.

        The padded images come as `blocks` [B, C, H / 32, 32, W / 32, 32]. That tells the tracer that every stride
        divides their sides, which keeps its formulas for the maps' sizes short, and so makes it much faster.
        """
        images = blocks.flatten(4).flatten(2, 3)
        model = copy.copy(self.model)
        model.reports_depths = True
        with recorded(model) as inner:
            found = padded_outputs(model, images, sizes, original_sizes, score_threshold)
        if not self.batch:
            filled = (found["labels"][0] > 0).nonzero()[:, 0]
            found = {name: column[0].index_select(0, filled) for name, column in found.items() if name != "counts"}
        if "list_depths" in found:  # the runner lays it open, to tell when a cap binds
            inner["depths"] = found.pop("list_depths")
        return found | {INNER + name: value for name, value in inner.items()}


def to_onnx(model: FasterRCNN, dtype: torch.dtype, header: dict[str, object], batch: bool) -> onnx.ModelProto:
    """Each key of `header` goes into the metadata, as JSON."""
    result = trace(model, batch)
    graph = result.graph
    if dtype == torch.float16:
        to_half(graph)
    rows: list[Any] = ["batch", model.config.max_detections] if batch else ["detections"]
    results = [output for output in graph.outputs if not str(output.name).startswith(INNER)]
    del graph.outputs[len(results) :]  # the inner values keep their names
    for output in graph.outputs:
        trailing = list(output.shape or [])[len(rows) :]
        output.shape = ir.Shape(["batch"] if output.name == "counts" else [*rows, *trailing])
    # These become constants only now, so that they keep their names. The check and the runner override them.
    for value in (np.array(model.config.score_threshold, np.float32), np.zeros(2, np.int64)):
        constant = graph.inputs.pop()
        constant.const_value = ir.tensor(value)
        graph.register_initializer(constant)

    # The exporter's notes hold stack traces and local paths.
    proto = ir.to_proto(result)
    for part in (proto.graph, *proto.graph.node, *proto.graph.initializer, *proto.graph.output):
        part.ClearField("metadata_props")
    proto.graph.ClearField("value_info")
    proto.ir_version, proto.producer_name, proto.producer_version = _IR_VERSION, "amp-detector", __version__
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in header.items()})
    return proto


def trace(model: FasterRCNN, batch: bool) -> ir.Model:
    """Trace in fp32. The resized size and the threshold are inputs, and the inner values are outputs."""
    count, along_batch = (2, {0: OPEN}) if batch else (1, {})
    channels = model.config.bands
    # Only the example's shape is read.
    blocks = torch.empty(count, channels, 128, COARSEST_STRIDE, 130, COARSEST_STRIDE)
    example = blocks, *(torch.empty(count, 2).long() for _ in range(2)), torch.empty(())
    varying = along_batch | {2: OPEN, 4: OPEN}, along_batch, along_batch, None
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
        _prepend(resizing(model.config.min_size, model.config.max_size, channels, batch), translated.model.graph)
        _simplify(translated.model)
    return translated.model


def _simplify(model: ir.Model) -> None:
    """Fold constants and norms. ONNX Script's own `optimize` also tries many rules that every runtime has too."""
    passes = ir.passes.common
    passes.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=2**31, output_size_limit=2**31)
    rewriter.RewritePass([rules.fuse_batchnorm_into_conv_rule, rules.fuse_batchnorm_into_gemm_rule])(model)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def _prepend(first: ir.Graph, graph: ir.Graph) -> None:
    """Feed the first inputs of `graph` from the outputs of `first`, whose inputs take their place."""
    nodes, inputs, outputs = list(first), list(first.inputs), list(first.outputs)
    first.inputs.clear()
    first.outputs.clear()
    first.remove(nodes)
    for value in (value for node in nodes for value in node.outputs):
        value.name = f"resize.{value.name}"  # the other graph may have that name too
    graph.insert_before(graph[0], nodes)
    for output in outputs:
        graph.inputs.pop(0).replace_all_uses_with(output)
    for value in reversed(inputs):
        graph.inputs.insert(0, value)
