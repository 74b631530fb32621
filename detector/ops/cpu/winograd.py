"""3x3 convolutions on the CPU with a quarter of the multiplications. kernels/winograd.h says how.

Everything between the map and the result is fp32, whatever the map's dtype.
"""

import math
from typing import Any

import torch
from torch import Tensor

from detector.ops.backend.launch import launch
from detector.ops.dispatch import has_kernel, is_eager
from detector.ops.fused.bias_act import bias_act_gradients
from detector.ops.tensors import cast, channels_last, empty_channels_last

_WIDTH = 64  # as in product.h
_MOST_PARTS, _LEAST_TILES = 16, 128  # a narrow weight's gradient is summed in parts, so that threads can share it


def is_faster(input: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether to use it where stride, padding and dilation are 1. Narrow layers lose by it."""
    return (
        is_eager(input)
        and dtype != torch.float64
        and input.dim() == 4
        and weight.shape[1:] == (input.shape[1], 3, 3)
        and all(count >= _WIDTH and count % 16 == 0 for count in weight.shape[:2])
        and input.numel() > 0
        and has_kernel("winograd", input.device, dtype)
    )


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """The last three arguments are those of `bias_act`."""
    residual = None if residual is None else channels_last(residual)
    return _Winograd.apply(channels_last(input), channels_last(weight), cast(bias, torch.float32), residual, relu)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, residual: Tensor | None, relu: bool) -> Tensor:
        bias = None if bias is None else bias.contiguous()
        output = _convolve(input, weight, len(weight), bias=bias, residual=residual, relu=relu)
        ctx.save_for_backward(input, weight, output if relu else None)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, output = ctx.saved_tensors
        needed = ctx.needs_input_grad
        grad, grad_bias = bias_act_gradients(channels_last(grad), output, needed[2])
        grad_input = _convolve(grad, weight, weight.shape[1], transposed=True) if needed[0] else None
        grad_weight = _weight_gradient(input, grad) if needed[1] else None
        return grad_input, grad_weight, grad_bias, grad if needed[3] else None, None


def _convolve(input: Tensor, weight: Tensor, outputs: int, **options: Any) -> Tensor:
    output = empty_channels_last((len(input), outputs, *input.shape[2:]), input)
    _launch("convolve", input, output, weight=weight, **options)
    return output


def _weight_gradient(input: Tensor, grad: Tensor) -> Tensor:
    batch, inputs, height, width = input.shape
    tiles, outputs = batch * math.ceil(height / 4) * math.ceil(width / 4), grad.shape[1]
    parts = max(1, min(_MOST_PARTS, tiles // _LEAST_TILES)) if inputs * outputs <= 2 * _WIDTH**2 else 1
    sums = input.new_empty(parts, outputs, 3, 3, inputs, dtype=torch.float32)
    _launch("weight_gradient", input, grad, grad_weight=sums, parts=parts)
    return (sums.sum(0) if parts > 1 else sums[0]).permute(0, 3, 1, 2).to(input.dtype)


def _launch(kernel: str, input: Tensor, output: Tensor, **fields: Any) -> None:
    fields.update(zip(("batch", "inputs", "height", "width"), input.shape))
    launch("winograd", kernel, input, fields | {"input": input, "output": output, "outputs": output.shape[1]})
