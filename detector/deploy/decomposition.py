"""Bringing a traced program into the operators that have ONNX translations, without tracing it again.

The exporter does that with `run_decompositions`, which runs the whole program through the tracer once more and takes
as long as the first time. A detector has only a few nodes that need it, so they are replaced one by one.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

import detector.ops  # noqa: F401 (it registers ours)

aten = torch.ops.aten
Decompositions = Mapping[Any, Callable[..., Any]]
_OUT_OF_PLACE = {
    aten.relu_.default: aten.relu.default,
    aten.add_.Tensor: aten.add.Tensor,
    aten.index_put_.default: aten.index_put.default,
}
# Their results share no memory with their inputs. Not every operator's schema is right about that.
_FRESH = {
    *_OUT_OF_PLACE.values(),
    aten.conv2d.default,
    aten.group_norm.default,
    aten.batch_norm.default,
    aten.max_pool2d.default,
    aten.clone.default,
    aten.new_zeros.default,
    torch.ops.detector.deform_conv2d.default,
}


def decompose(program: ExportedProgram, table: Decompositions) -> ExportedProgram:
    """Do what `program.run_decompositions(table)` does. It may change `program`."""
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in graph.nodes:
        if node.target in _OUT_OF_PLACE and _is_sole_user_of_its_memory(node):
            node.target = _OUT_OF_PLACE[node.target]
    graph.eliminate_dead_code()
    if any(map(_needs_tracing, graph.nodes)):
        program.graph_module.recompile()
        return ExportedProgram.run_decompositions(program, dict(table))
    for node in [node for node in graph.nodes if node.target in table or _is_always_decomposed(node)]:
        _replace(node, table)
    graph.eliminate_dead_code()
    return program


def _is_sole_user_of_its_memory(node: Any) -> bool:
    """Return whether nothing else can see what this in-place node writes."""
    written = node.args[0]
    readers = [user for user in written.users if user.target != aten.sym_size.int]
    return readers == [node] and written.target in _FRESH


def _needs_tracing(node: fx.Node) -> bool:
    """Return whether the node writes in place, or holds a graph of its own, as a part of the user's may."""
    writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return writes or node.op == "get_attr"


def _is_always_decomposed(node: fx.Node) -> bool:
    """Return whether the operator is made of others and may return a view, as `to` is. No table lists those."""
    operator = node.target
    if not isinstance(operator, torch._ops.OpOverload) or not operator._can_decompose():
        return False
    return operator.is_view or torch.Tag.maybe_aliasing_or_mutating in operator.tags


def _replace(node: Any, table: Decompositions) -> None:
    """Put the node's decomposition before it. What it gave becomes an alias, since outputs must keep their names."""
    inputs = node.all_input_nodes

    def call(*values: Tensor) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values)).__getitem__)
        return node.target(*args, **kwargs)

    examples = [one.meta["val"] for one in inputs]
    fake_mode: Any = torch._guards.detect_fake_mode(node.meta["val"])
    with fake_mode:
        steps = make_fx(call, table)(*examples).graph
    for step in steps.nodes:
        step.meta["nn_module_stack"] = node.meta["nn_module_stack"]  # the exporter names its nodes by that
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(steps, dict(zip(steps.find_nodes(op="placeholder"), inputs)))
    is_single = isinstance(result, fx.Node)
    replacements = {node: result} if is_single else {item: result[item.args[1]] for item in node.users}
    for old, new in replacements.items():
        old.target, old.args, old.kwargs = aten.alias.default, (new,), {}
