"""Writing an ONNX graph as Python expressions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

OPSET = 19  # the first with DeformConv
_TYPES = {
    torch.uint8: onnx.TensorProto.UINT8,
    torch.int64: onnx.TensorProto.INT64,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float64: onnx.TensorProto.DOUBLE,
}
# The dtype and shape of each input or output, by name. A text in a shape is a size that varies.
Signature = Mapping[str, tuple[torch.dtype, Sequence[int | str]]]


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. ONNX never promotes, so both sides of an operator have one dtype."""

    graph: "Graph"
    name: str

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        """Of integers, without the remainder."""
        return self.op("Div", other)

    def op(self, kind: str, /, *inputs: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *inputs, **attributes)

    def to(self, dtype: torch.dtype) -> "Value":
        return self.op("Cast", to=_TYPES[dtype])

    def take(self, index: Any, axis: int = 0) -> "Value":
        return self.op("Gather", index, axis=axis)

    def slice(self, start: int, stop: int = 2**63 - 1, axis: int = -1) -> "Value":
        return self.op("Slice", [start], [stop], [axis])

    def reshape(self, *shape: int) -> "Value":
        """A 0 keeps that size."""
        return self.op("Reshape", shape)

    def named(self, name: str) -> "Value":
        self.graph.nodes.append(helper.make_node("Identity", [self.name], [name], name))
        return Value(self.graph, name)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Start the names of the nodes made inside with `name`, for graph viewers and profilers."""
        outer, self._scope = self._scope, f"{self._scope}{name}/"
        yield
        self._scope = outer

    def constant(self, data: Any, name: str | None = None) -> Value:
        """Python's floats become fp32 and its integers int64."""
        tensor = data.detach() if isinstance(data, Tensor) else torch.tensor(data)
        self.constants.append(numpy_helper.from_array(tensor.numpy(), name or f"constant_{len(self.constants)}"))
        return Value(self, self.constants[-1].name)

    def op(self, kind: str, /, *inputs: Any, **attributes: Any) -> Value:
        return self.op_with_outputs(1, kind, *inputs, **attributes)[0]

    def op_with_outputs(self, count: int, kind: str, /, *inputs: Any, **attributes: Any) -> list[Value]:
        """An input is a `Value`, a constant, or None to leave an optional one out."""
        names = ["" if x is None else x.name if isinstance(x, Value) else self.constant(x).name for x in inputs]
        name = f"{self._scope}{kind}_{len(self.nodes)}"
        outputs = [f"{name}.{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, names, outputs, name, **attributes))
        return [Value(self, output) for output in outputs]

    def to_model(self, inputs: Signature, outputs: Signature, **fields: Any) -> onnx.ModelProto:
        declared = [
            [helper.make_tensor_value_info(name, _TYPES[dtype], shape) for name, (dtype, shape) in signature.items()]
            for signature in (inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, "detector", declared[0], declared[1], self.constants)
        # The default would be the installed package's own IR version, which older runtimes refuse.
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)], **fields)
