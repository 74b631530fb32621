"""Turning the layers of a traced fp32 graph into fp16. Norms are folded by then, so weights are rounded once."""

import torch
from onnxscript import ir

from detector.deploy.stored_weights import rounded

_FP16, _FP32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
_LAYERS = {"Conv", "ConvTranspose", "DeformConv", "Gemm", "MatMul"}
# These are fp16 on the way to a layer. Geometry reaches a layer only through RoiAlign, so it stays fp32.
_ARITHMETIC = {"Add", "Mul", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "MaxPool"}
_LAYOUT = {"Concat", "Split", "Slice", "Reshape", "Transpose", "Resize"}


def to_half(graph: ir.Graph) -> None:
    """Each fp16 node gets a cast on all its sides. The casts between two such nodes are then left out."""
    halves: dict[ir.Value, ir.Value] = {}  # the fp16 twin of an fp32 value
    for node in _half_nodes(graph):
        for place, value in enumerate(node.inputs):
            if value is not None and value.dtype == _FP32 and (node.op_type != "Resize" or place == 0):
                if value not in halves:
                    halves[value] = _narrowed(graph, value, node)
                node.replace_input_with(place, halves[value])
        for output in node.outputs:
            wide = ir.val(output.name, _FP32)
            output.replace_all_uses_with(wide, replace_graph_outputs=True)
            output.name, output.dtype = f"fp16.{wide.name}", _FP16
            node.append(ir.node("Cast", [output], {"to": _FP32}, outputs=[wide]))
            halves[wide] = output
    ir.passes.common.RemoveUnusedNodesPass()(ir.Model(graph, ir_version=9))


def _half_nodes(graph: ir.Graph) -> list[ir.Node]:
    chosen: set[ir.Node] = set()
    for node in reversed(graph):
        on_the_way = node.outputs[0].dtype == _FP32 and not chosen.isdisjoint(node.successors())
        if node.op_type in _LAYERS or (node.op_type in _ARITHMETIC | _LAYOUT and on_the_way):
            chosen.add(node)
    return [node for node in graph if node in chosen]


def _narrowed(graph: ir.Graph, value: ir.Value, first_user: ir.Node) -> ir.Value:
    half = ir.val(f"fp16.{value.name}", _FP16)
    if value.const_value is None:
        first_user.prepend(ir.node("Cast", [value], {"to": _FP16}, outputs=[half]))
    else:
        weights = torch.tensor(value.const_value.numpy())
        half.const_value = ir.tensor(rounded(str(value.name), weights, torch.float16).numpy())
        graph.register_initializer(half)
    return half
