"""The launches of a training step on a GPU and the bytes that they move, counted on any machine.

The step runs its CUDA code on the host, and all arithmetic is skipped. An op counts as one launch, except as
`_launches` says; the libraries add helpers of their own, as in top-k. Bytes are those of every operand and result.
"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.scenes import CLASSES, make_scenes
from benchmarks.sides import padded
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.ops import dispatch
from detector.ops.backend import cuda, launch
from detector.training.graphed_step import GraphedStepper

CPU = torch.device("cpu")
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "scalar_tensor"}
_TWO_PASSES = {
    "constant_pad_nd",
    "slice_backward",
    "select_backward",
    "nll_loss_backward",
    "scatter_add",
    "scatter_reduce",
}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_full", "new_ones", "rand_like", "randn_like"}


@dataclass
class Tally:
    launches: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, launches: int, operands: Any) -> None:
        self.launches[name] += launches
        tensors = [one for one in tree_leaves(operands) if isinstance(one, Tensor)]
        self.bytes[name] += sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in tensors)


class _WithoutArithmetic(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "detector":  # count what is inside
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if op.is_view or name in _FREE or op.namespace == "profiler" or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            result = kwargs.get("out", args[0]) if op._schema.returns else None
        else:
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda one: _like(one, "meta"), (args, kwargs))
            shapes = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            result = tree_map_only(Tensor, lambda one: _like(one, "cpu", channels_last="convolution" in name), shapes)
        read = () if name in _SHAPE_ONLY or name in ("zero_", "fill_") else args[name == "copy_" :]
        self.tally.add(name, _launches(name, args), (read, args[0] if result is None else result))
        return result


def _like(tensor: Tensor, device: str, channels_last: bool = False) -> Tensor:
    if channels_last and tensor.dim() == 4:  # as cuDNN answers channels-last operands
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device, memory_format=torch.channels_last)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _launches(name: str, args: Any) -> int:
    if name == "convolution":
        return 1 if args[2] is None else 2  # PyTorch adds the bias after cuDNN
    if name == "convolution_backward":
        return sum(args[-1])
    if "foreach" in name or "_fused_" in name:  # one takes 320 chunks, and at least 36 tensors
        chunks = sum(math.ceil(tensor.numel() / 65536) for tensor in args[0])
        return max(math.ceil(chunks / 320), math.ceil(len(args[0]) / 36))
    return 2 if name in _TWO_PASSES else 1


@contextmanager
def _as_on_a_gpu(tally: Tally) -> Iterator[None]:
    def asked_by_us() -> bool:
        return sys._getframe(2).f_globals["__name__"].startswith(("detector.ops", "detector.model"))

    def count(op: str, fields: dict[str, Any]) -> bytes:
        tally.add(f"our {op}", 1, fields)
        return b""

    with ExitStack() as patches:
        for owner, name, replacement in [
            (Tensor, "is_cuda", property(lambda _: asked_by_us())),
            (Tensor, "is_cpu", property(lambda _: not asked_by_us())),
            (dispatch, "missing_reason", lambda *_: None),
            (launch, "pack_arguments", count),
            (cuda, "launch", lambda *_: None),
        ]:
            patches.enter_context(patch.object(owner, name, replacement))
        patches.enter_context(_WithoutArithmetic(tally))
        yield


def count_step(model: ModelConfig, size: tuple[int, int]) -> Tally:
    """The default optimiser's step in fp16 on two images, as a graph would hold it."""
    stepper = GraphedStepper(FasterRCNN(model, CLASSES), RunConfig(), CPU, recorder=None)
    batch = padded(make_scenes(2, size, objects=10), CPU)
    for _ in range(2):  # the first also makes the anchors and the optimiser's state
        tally = Tally()
        with _as_on_a_gpu(tally):
            stepper.step([batch], 0.0)
    return tally


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ops", type=int, default=0, help="also list so many ops of each model, by launches")
    options = parser.parse_args(arguments)
    frozen: dict[str, Any] = {"norm": "frozen_bn", "frozen_stages": 2}
    models = {
        "R50-FPN": ModelConfig(dcn_stages=(), **frozen),
        "R50-FPN with DCNv2": ModelConfig(**frozen),
        "R50-FPN v2 with DCNv2": ModelConfig(version=2, head_norm="frozen_bn", **frozen),
    }
    print("| a step on 2 x 800x1344 | launches | GB moved |\n| --- | ---: | ---: |")
    for name, model in models.items():
        tally = count_step(model, (800, 1333))
        print(f"| {name} | {tally.launches.total():,} | {tally.bytes.total() / 1e9:.1f} |")
        for op, count in tally.launches.most_common(options.ops):
            print(f"| - {op} | {count:,} | {tally.bytes[op] / 1e9:.2f} |")


if __name__ == "__main__":
    main()
