"""Counting what a training step dispatches, saves for backward and reads back from the device."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# On the CPU these dispatch nothing, and on a GPU they wait for it.
_COPIES_TO_HOST = (Tensor.tolist, Tensor.numpy, Tensor.cpu)
_INDEXING = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)


@dataclass
class Counts:
    ops: int = 0
    host_reads: Counter[str] = field(default_factory=Counter)


def count_ops(work: Callable[[], object]) -> Counts:
    """A host read is an op whose result, or its shape, is a value on the device. Counts the same on any device."""
    counts = Counts()

    class Dispatched(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts.ops += not op.is_view
            if reads_values(op, args):
                counts.host_reads[str(op)] += 1
            return op(*args, **(kwargs or {}))

    class Called(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in _COPIES_TO_HOST:
                counts.host_reads[function.__name__] += 1
            return function(*args, **(kwargs or {}))

    with Called(), Dispatched():
        work()
    return counts


def reads_values(op: Any, args: Any) -> bool:
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tagged = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    return bool(tagged) or op.name() == "torchvision::nms"


def saved_bytes(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """What autograd holds for backward. Each storage counts once, and those of `weights` do not."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so no address is reused
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    held_anyway = {tensor.untyped_storage().data_ptr() for tensor in weights}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in held_anyway)
