"""Deformable convolution as modules."""

import math

import torchvision
from torch import Tensor, nn

from detector.ops.arguments import Pair
from detector.ops.cpu.widened import conv2d
from detector.ops.deform_conv import deform_conv2d


class DeformConv2d(torchvision.ops.DeformConv2d):
    """torchvision's module on our op: the caller brings the offsets and, for DCNv2, the mask."""

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)


class DCN(torchvision.ops.DeformConv2d):
    """DCNv2 that predicts its own offsets and mask. It loads the weights of the old DCNv2 extension's `DCN`.

    Offsets start at zero and the mask at 0.5, so double the weights that come from a plain convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        if deformable_groups < 1 or in_channels % deformable_groups:
            raise ValueError(f"deformable_groups ({deformable_groups}) must divide in_channels ({in_channels})")
        self.deformable_groups = deformable_groups
        predicted = 3 * deformable_groups * math.prod(self.kernel_size)
        geometry = self.stride, self.padding, self.dilation
        self.conv_offset_mask = nn.Conv2d(in_channels, predicted, self.kernel_size, *geometry)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, parameter in self.named_parameters():
            if name != "weight":
                nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation
        predicted = conv2d(input, self.conv_offset_mask.weight, self.conv_offset_mask.bias, *geometry, 1)
        offset, mask_logits = predicted.split(2 * predicted.shape[1] // 3, dim=1)
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask_logits.sigmoid())
