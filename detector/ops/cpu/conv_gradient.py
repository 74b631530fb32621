"""The gradient of a convolution's weight on the CPU. kernels/conv_gradient.h says why PyTorch's does not do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detector.ops.backend.launch import launch
from detector.ops.dispatch import has_kernel, is_eager
from detector.ops.tensors import channels_last, empty_channels_last

_WIDTH = 64  # as in product.h


def is_faster(input: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> bool:
    """Whether to use the kernel for a convolution of these."""
    return (
        tuple(stride) != (1, 1)
        and tuple(dilation) == (1, 1)
        and is_eager(input)
        and input.dtype != torch.float64
        and input.dim() == 4
        and input.numel() > 0
        and input.shape[1] == weight.shape[1]  # no groups
        and weight.shape[0] % _WIDTH == weight.shape[1] % _WIDTH == 0
        and has_kernel("conv_gradient", input.device, input.dtype)
    )


def weight_gradient(
    input: Tensor, grad: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Return it in the dtype of `input`, from the gradient of the convolution's result."""
    (batch, inputs), outputs = input.shape[:2], grad.shape[1]
    panels = grad.unflatten(1, (-1, _WIDTH)).permute(1, 0, 3, 4, 2)
    grad_weight = empty_channels_last((outputs, inputs, *kernel), input)
    fields = {
        "input": channels_last(input),
        "grad": grad.new_empty(panels.shape, dtype=torch.float32).copy_(panels),
        "grad_weight": grad_weight,
        "batch": batch,
        "inputs": inputs,
        "outputs": outputs,
        "size": input.shape[2:],
        "result_size": grad.shape[2:],
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
    }
    launch("conv_gradient", "weight", input, fields)
    return grad_weight
