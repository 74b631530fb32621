"""Deformable convolution with the gradients of the original kernels, which DCNv2 and mmcv both inherited."""

import functools

import torch
from torch import Tensor

from detector.ops import deform_conv2d
from detector.ops.arguments import Pair, pair

_Pair = tuple[int, int]


def original_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    offset_groups: int,
) -> Tensor:
    """Run `deform_conv2d`, but give no gradient to the offset of a sample at exactly row or column -1.

    Such a sample is zero either way. It is common, since offsets start at zero and most layers pad by one.
    Our op follows torchvision and takes the slope towards the map, so the sample is moved one pixel further out.
    """
    if offset.dim() == weight.dim() == 4:  # the op explains any other shape
        kernel = weight.shape[2], weight.shape[3]
        expected = 2 * offset_groups * kernel[0] * kernel[1]
        if offset.shape[1] != expected:
            raise RuntimeError(f"offset has {offset.shape[1]} channels, but {offset_groups} groups need {expected}")
        if offset.requires_grad and torch.is_grad_enabled():
            geometry = kernel, pair(stride), pair(padding), pair(dilation)
            to_border = _offsets_to_border(offset.shape[2:], offset_groups, *geometry, offset.device)
            offset = offset.add(offset == to_border, alpha=-1)
    return deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


@functools.lru_cache(maxsize=16)
def _offsets_to_border(
    size: torch.Size, groups: int, kernel: _Pair, stride: _Pair, padding: _Pair, dilation: _Pair, device: torch.device
) -> Tensor:
    """Return the [groups * taps * 2, *size] offsets that would move each sample to row -1 and column -1."""
    counts = *kernel, *size
    tap_y, tap_x, out_y, out_x = torch.meshgrid(*(torch.arange(n, device=device) for n in counts), indexing="ij")
    rows = out_y * stride[0] - padding[0] + tap_y * dilation[0]
    columns = out_x * stride[1] - padding[1] + tap_x * dilation[1]
    return (-1 - torch.stack([rows, columns], 2).flatten(0, 2).float()).repeat(groups, 1, 1)
