"""A frozen ResNet's stem on the CPU in one kernel. kernels/stem.h says what it computes."""

import math

import torch
from torch import Tensor

from detector.ops.backend.launch import launch
from detector.ops.dispatch import has_kernel, is_eager
from detector.ops.tensors import channels_last, empty_channels_last


def supports(images: Tensor, weight: Tensor, bias: Tensor) -> bool:
    """Whether the kernel runs these. It has no backward."""
    return (
        is_eager(images)
        and images.is_cpu
        and weight.dtype != torch.float64
        and (weight.shape, bias.shape, images.shape[1:-2]) == ((64, 3, 7, 7), (64,), (3,))
        and images.numel() > 0
        and not (torch.is_grad_enabled() and any(one.requires_grad for one in (images, weight, bias)))
        and has_kernel("stem", images.device, weight.dtype)
    )


def stem(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In the dtype of `weight`."""
    images, (batch, _, height, width) = channels_last(images.to(weight.dtype)), images.shape
    output = empty_channels_last((batch, 64, math.ceil(height / 4), math.ceil(width / 4)), images)
    fields = {"images": images, "weight": weight.permute(3, 2, 1, 0).float().contiguous(), "output": output}
    sizes = {"batch": batch, "height": height, "width": width}
    launch("stem", "forward", images, {**fields, **sizes, "bias": bias.float().contiguous()})
    return output
