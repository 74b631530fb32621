"""GroupNorm on channels-last maps. On CUDA, PyTorch's own copies every map and gradient to NCHW and back."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detector.ops.backend.cuda import BLOCK, TEAM
from detector.ops.backend.launch import launch, widest_pack
from detector.ops.dispatch import has_kernel, is_eager
from detector.ops.tensors import channels_last, wide_dtype, without_autocast

_SLAB = 512  # pixels that one block sums


def group_norm(input: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """In the dtype of `input`, even under autocast, which would save and return fp32 activations."""
    is_map = input.is_cuda and input.dim() == 4 and input.numel() > 0 and weight.shape == input.shape[1:2]
    if is_map and is_eager(input) and has_kernel("group_norm", input.device, input.dtype):
        weight, bias = (one.to(input.device, wide_dtype(input.dtype)).contiguous() for one in (weight, bias))
        return _GroupNorm.apply(channels_last(input), weight, bias, groups, eps)
    # On a CPU, PyTorch's backward takes four times as long in bf16 as in fp32.
    dtype = torch.float32 if input.is_cpu and input.dtype == torch.bfloat16 else input.dtype
    with without_autocast(input.device.type):
        return functional.group_norm(input.to(dtype), groups, weight.to(dtype), bias.to(dtype), eps).to(input.dtype)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        statistics = weight.new_empty(len(input), groups, 2)
        ctx.save_for_backward(input, weight, statistics)
        return _launch(input, weight, statistics, bias=bias, epsilon=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, statistics = ctx.saved_tensors
        shares = weight.new_empty(len(input), 2, len(weight))
        grad_input = _launch(input, weight, statistics, grad=channels_last(grad), grad_affine=shares)
        return grad_input, *shares.sum(0), None, None


def _launch(input: Tensor, weight: Tensor, statistics: Tensor, **fields: Any) -> Tensor:
    """The result, or with a `grad` that of the input."""
    (batch, channels), pixels, groups = input.shape[:2], input.shape[2:].numel(), statistics.shape[1]
    slabs, output = math.ceil(pixels / _SLAB), torch.empty_like(input)
    pack = widest_pack([input, fields.get("grad", input)], channels)
    fields |= {"input": input, "output": output, "weight": weight, "statistics": statistics}
    fields |= {"sums": weight.new_empty(batch, slabs, 2, channels), "factors": weight.new_empty(batch, 3, channels)}
    fields |= {"batch": batch, "pixels": pixels, "channels": channels, "groups": groups, "slabs": slabs}
    launch("group_norm", "sum", input, fields, batch * slabs * math.ceil(channels / (TEAM * pack)) * BLOCK, pack)
    launch("group_norm", "combine", input, fields, batch * groups * 32, pack)
    launch("group_norm", "apply", input, fields, input.numel() // pack, pack)
    return output
