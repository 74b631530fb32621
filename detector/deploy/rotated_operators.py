"""The IoU and NMS of rotated boxes in standard ONNX operators, which has neither. NMS is a Loop over the kept boxes."""

from collections.abc import Callable
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnxscript import ir

from detector.portable.rotated import rotated_iou

Emit = Callable[..., ir.Value]  # adds a node to a graph, from its type, its inputs and its attributes


class _Traced:
    """A graph's value on which Python's operators add nodes, so that `rotated_iou` writes itself into the graph."""

    def __init__(self, emit: Emit, value: ir.Value) -> None:
        self.emit, self.value = emit, value

    def apply(self, kind: str, *others: Any, **attributes: Any) -> "_Traced":
        inputs = (one.value if isinstance(one, _Traced) else _constant(self.emit, one) for one in others)
        return _Traced(self.emit, self.emit(kind, self.value, *inputs, **attributes))

    def __getitem__(self, index: tuple[Any, int]) -> "_Traced":
        return self.apply("Gather", np.int64(index[-1]), axis=-1)

    __add__, __sub__ = partialmethod(apply, "Add"), partialmethod(apply, "Sub")
    __mul__ = __rmul__ = partialmethod(apply, "Mul")
    __truediv__, __gt__ = partialmethod(apply, "Div"), partialmethod(apply, "Greater")
    __neg__, __abs__ = partialmethod(apply, "Neg"), partialmethod(apply, "Abs")


def _applying(kind: str) -> Callable[..., _Traced]:
    return lambda first, *others: first.apply(kind, *others)


_KINDS = {"minimum": "Min", "maximum": "Max", "where": "Where", "cos": "Cos", "sin": "Sin"}
_LIBRARY = SimpleNamespace(**{name: _applying(kind) for name, kind in _KINDS.items()})


def box_iou_rotated(op: Any, boxes: ir.Value, others: ir.Value) -> ir.Value:
    def emit(kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return getattr(op, kind)(*inputs, **attributes)

    rows, columns = _Traced(emit, op.Unsqueeze(boxes, [-2])), _Traced(emit, op.Unsqueeze(others, [-3]))
    return rotated_iou(rows, columns, _LIBRARY).value


def rotated_nms(op: Any, boxes: ir.Value, scores: ir.Value, threshold: float, limit: int) -> ir.Value:
    """Return the positive, distinct `scores` [S, N] of boxes [S, N, 5] with -1 for those that are kept."""
    kinds: Any = (ir.DataType.INT64, []), (ir.DataType.BOOL, []), (ir.DataType.FLOAT, [None, None])
    inputs = [ir.val(f"rotated_nms.{name}", *kind) for name, kind in zip(("round", "goes_on", "scores"), kinds)]
    body = ir.Graph(inputs, [], nodes=[], name="rotated_nms")

    def emit(kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        body.append(ir.node(kind, inputs, attributes, outputs=[value := ir.val(f"rotated_nms.{len(body)}")]))
        return value

    # A round keeps the best candidate of each list, and sets the scores of those that it suppresses to 0.
    left, candidates = _Traced(emit, inputs[2]), _Traced(emit, boxes)
    best = candidates.apply("GatherND", left.apply("ArgMax", axis=1), batch_dims=1).apply("Unsqueeze", np.array([1]))
    after = (rotated_iou(best, candidates, _LIBRARY) > threshold).apply("Where", 0.0, left)
    after = left.apply("Equal", left.apply("ReduceMax", np.array([1]))).apply("Where", -1.0, after)
    after = (left > 0).apply("Where", after, left)
    for output, (dtype, shape) in zip([after.apply("ReduceMax", keepdims=0) > 0, after], kinds[1:]):
        output.value.dtype, output.value.shape = dtype, ir.Shape(shape)
        body.outputs.append(output.value)
    marked = op.Loop(op.Constant(value_int=limit), op.Constant(value=ir.tensor(np.array(True))), scores, body=body)
    marked.producer().replace_input_with(2, scores)  # PyTorch's exporter lists the first two inputs twice
    marked.producer().resize_inputs(3)
    return marked


def _constant(emit: Emit, value: Any) -> ir.Value:
    dtype = np.int64 if isinstance(value, np.ndarray | np.integer) else np.float32
    return emit("Constant", value=ir.tensor(np.array(value, dtype)))
