"""Convolutions and linear layers that are usable in half precision on a CPU.

Without half arithmetic, PyTorch's own are 13 to 85 times slower than in fp32. Widening the operands for the one
call and rounding the result is a tensor core's arithmetic (half in, fp32 sum, half out) at about fp32's speed.
Only the half operands are saved for backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detector.ops import winograd as _winograd
from detector.ops.tensors import compute_dtype, pair


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """A convolution in autocast's dtype, or else in that of `input`."""
    dtype = compute_dtype(input)
    input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    geometry = pair(stride), pair(padding), pair(dilation)
    if geometry == ((1, 1),) * 3 and _winograd.pays(input, weight):
        return _winograd.Winograd.apply(input, weight, bias)
    if input.is_cpu and weight.shape[2:] == (1, 1) and geometry[0] != (1, 1) and geometry[1] == (0, 0):
        # With AVX2, PyTorch's own backward corrupts memory here if there are fewer than 8 channels.
        return conv2d(input[:, :, :: geometry[0][0], :: geometry[0][1]], weight, bias)
    widen = input.is_cpu and dtype.itemsize == 2
    run: Any = _WidenedConvolution.apply if widen else functional.conv2d
    return run(input, weight, bias, *geometry)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For [N, C] rows. On the CPU a 1x1 convolution, which is widened where needed."""
    if input.device.type == "cpu":
        return conv2d(input[None, None].permute(0, 3, 1, 2), weight[:, :, None, None], bias)[0, :, 0].T
    dtype = compute_dtype(input)
    return functional.linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _WidenedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.geometry = geometry
        with torch.autocast("cpu", enabled=False):
            wide_bias = None if bias is None else bias.float()
            return functional.conv2d(input.float(), weight.float(), wide_bias, *geometry).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        grads = torch.ops.aten.convolution_backward(
            grad.float(), input.float(), weight.float(), weight.shape[:1], *ctx.geometry, False, (0, 0), 1, needed
        )
        return *(wide.to(grad.dtype) if need else None for wide, need in zip(grads, needed)), None, None, None
