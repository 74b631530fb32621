import pytest
import torch
import torchvision

from tests.ops.support import TOLERANCES

DTYPES = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
GEOMETRY = (2, 1), (1, 2), (1, 2)  # stride, padding and dilation


def original_convolution(input, offset, weight, bias, mask, stride, padding, dilation):
    """torchvision's op, without a gradient for the offsets of samples at or beyond row or column -1."""
    moves = offset.unflatten(1, (-1, *weight.shape[2:], 2))  # [B, G, tap_y, tap_x, 2, out_y, out_x]
    off_map = torch.zeros_like(moves[:, :, :, :, 0], dtype=torch.bool)
    for axis, (tap_shape, out_shape) in enumerate([((-1, 1, 1, 1), (-1, 1)), ((-1, 1, 1), (-1,))]):
        taps = torch.arange(weight.shape[2 + axis]).view(tap_shape) * dilation[axis]
        origins = torch.arange(offset.shape[2 + axis]).view(out_shape) * stride[axis] - padding[axis]
        off_map |= taps + origins + moves[:, :, :, :, axis] <= -1
    offset = torch.where(off_map[:, :, :, :, None], moves.detach(), moves).flatten(1, 4)
    return torchvision.ops.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def convolution_inputs(device, dtype, groups=1):
    """Input, offset, mask, weight and bias for GEOMETRY, with two offset groups. Half of the offsets are whole."""
    shapes = (2, 8, 7, 6), (2, 24, 4, 8), (2, 12, 4, 8), (6, 8 // groups, 3, 2), (6,)
    input, offset, *rest = (torch.randn(shape) for shape in shapes)
    offset = offset.where(torch.rand(offset.shape) < 0.5, offset.round())
    return [tensor.to(device, dtype) for tensor in (input, offset, *rest)]


def randomized(module, std=0.1):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=std)
    return module
