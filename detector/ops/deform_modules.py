"""Deformable convolution as modules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.ops.deform_conv import deform_conv2d
from detector.ops.tensors import pair
from detector.ops.widened import conv2d


class _DeformWeights(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups ({groups}) must divide in_channels ({in_channels}) and out_channels ({out_channels})"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = pair(kernel_size), pair(stride)
        self.padding, self.dilation = pair(padding), pair(dilation)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        _DeformWeights.reset_parameters(self)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class DeformConv2d(_DeformWeights):
    """torchvision's module: the caller brings the offsets and, for DCNv2, the mask."""

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)


class DCN(_DeformWeights):
    """DCNv2 that predicts its own offsets and mask. It loads the weights of the old DCNv2 extension's `DCN`.

    Offsets start at zero and the mask at 0.5, so double the weights that come from a plain convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        if deformable_groups < 1 or in_channels % deformable_groups:
            raise ValueError(f"deformable_groups ({deformable_groups}) must divide in_channels ({in_channels})")
        self.deformable_groups = deformable_groups
        predicted = 3 * deformable_groups * math.prod(self.kernel_size)
        self.conv_offset_mask = nn.Conv2d(
            in_channels, predicted, self.kernel_size, self.stride, self.padding, self.dilation
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter in (self.bias, *self.conv_offset_mask.parameters()):
            assert parameter is not None
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation
        predicted = conv2d(input, self.conv_offset_mask.weight, self.conv_offset_mask.bias, *geometry)
        offset, mask_logits = predicted.split(2 * predicted.shape[1] // 3, dim=1)
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask_logits.sigmoid())
