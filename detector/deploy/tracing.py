"""Tracing the detector into an ONNX graph from image to detections."""

import json
import warnings
from typing import Any

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from detector import __version__
from detector.batch import Batch
from detector.deploy.comparison import INNER, OUTPUTS, Values, recorded
from detector.deploy.half import to_half
from detector.deploy.operators import OPSET, TRANSLATIONS, resizing
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.model.inputs import to_original

_IR_VERSION = 9  # that of the opset. Older runtimes refuse the exporter's own.


class _OneImage(nn.Module):
    def __init__(self, model: FasterRCNN) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, sizes: Tensor, original_sizes: Tensor, score_threshold: Tensor) -> Values:
        """The detections, and the inner values that the check reads."""
        with recorded(self.model) as inner:
            found = self.model.detect(Batch(images, sizes, torch.empty(1, 0, 4), torch.empty(1, 0)), score_threshold)
        padded = to_original(found.boxes, sizes, original_sizes), found.scores, found.labels
        filled = (torch.arange(found.scores.shape[1]) < found.counts).nonzero()[:, 0]
        return {name: tensor[0].index_select(0, filled) for name, tensor in zip(OUTPUTS, padded)} | {
            INNER + name: x for name, x in inner.items()
        }


def to_onnx(model: FasterRCNN, dtype: torch.dtype, header: dict[str, object]) -> onnx.ModelProto:
    """Each key of `header` goes into the metadata, as JSON."""
    result = trace(model)
    graph = result.graph
    if dtype == torch.float16:
        to_half(graph)
    del graph.outputs[len(OUTPUTS) :]  # the inner values keep their names
    boxes, scores, labels = graph.outputs
    boxes.shape = ir.Shape(["detections", 4])
    scores.shape = labels.shape = ir.Shape(["detections"])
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


@torch.no_grad()
def trace(model: FasterRCNN) -> ir.Model:
    """In fp32, with constants folded. The threshold is an input, and the inner values are outputs."""
    # Only the example's shape is read. A large one takes the branches that hold for every size, as in `at_most`.
    example = torch.empty(1, 3, 4096, 4160), torch.empty(1, 2).long(), torch.empty(1, 2).long(), torch.empty(())
    varying = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}, None, None, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter warns about its own workings
        try:
            program = torch.export.export(_OneImage(model).eval(), example, dynamic_shapes=varying)
            translated: Any = torch.onnx.export(
                program,
                output_names=program.call_spec.out_spec.context,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
        except Exception as error:  # a part of the user's own can raise anything
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"The model cannot be traced to ONNX: {reason}\nSet format=safetensors.") from error
        result = translated.model
        _prepend(resizing(model.config.min_size, model.config.max_size), result.graph)
        optimizer.optimize(result, input_size_limit=2**31, output_size_limit=2**31)
    return result


def _prepend(first: ir.Graph, graph: ir.Graph) -> None:
    """Feed the first inputs of `graph` from the outputs of `first`, whose one input takes their place."""
    nodes, image, outputs = list(first), first.inputs.pop(), list(first.outputs)
    first.outputs.clear()
    first.remove(nodes)
    graph.insert_before(graph[0], nodes)
    for output in outputs:
        graph.inputs.pop(0).replace_all_uses_with(output)
    graph.inputs.insert(0, image)
