"""The gradient of a convolution's weight on the CPU. kernels/conv_gradient.h says why PyTorch's does not do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detector.ops.backend.launch import launch
from detector.ops.dispatch import has_kernel, is_eager
from detector.ops.tensors import channels_last, empty_channels_last

_WIDTH, _DEPTHWISE_WIDTH = 64, 16  # channels that the kernels take at once


def is_faster(input: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> bool:
    """Whether to use the kernel for a convolution of these."""
    outputs, inputs = weight.shape[:2]
    is_depthwise = inputs == 1 and outputs == input.shape[1] and outputs % _DEPTHWISE_WIDTH == 0
    is_strided = tuple(stride) != (1, 1) and inputs == input.shape[1] and outputs % _WIDTH == inputs % _WIDTH == 0
    return (
        (is_strided or (is_depthwise and weight.shape[3] > 3))  # oneDNN has its own for a narrower window
        and tuple(dilation) == (1, 1)
        and is_eager(input)
        and input.dtype != torch.float64
        and input.dim() == 4
        and input.numel() > 0
        and has_kernel("conv_gradient", input.device, input.dtype)
    )


def weight_gradient(
    input: Tensor, grad: Tensor, shape: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Return it in the weight's `shape` and the dtype of `input`, from the fp32 gradient of the result."""
    is_depthwise = shape[1] == 1
    panels = grad.unflatten(1, (-1, shape[0] if is_depthwise else _WIDTH)).permute(1, 0, 3, 4, 2)
    grad_weight = empty_channels_last(tuple(shape), input)
    fields = {
        "input": channels_last(input),
        "grad": panels.contiguous(),
        "grad_weight": grad_weight,
        "batch": input.shape[0],
        "inputs": input.shape[1],
        "outputs": shape[0],
        "size": input.shape[2:],
        "result_size": grad.shape[2:],
        "kernel": shape[2:],
        "stride": stride,
        "padding": padding,
    }
    launch("conv_gradient", "depthwise" if is_depthwise else "weight", input, fields)
    return grad_weight
