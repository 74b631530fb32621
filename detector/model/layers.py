"""Layers that run in the dtype of their input, whatever the dtype of their weights."""

from torch import Tensor, nn

from detector.ops import DeformConv2d, deform_conv2d
from detector.ops.widened import conv2d, linear

# A frozen BatchNorm, to be folded into the convolution before it: its scale [C, 1, 1, 1] and shift [C].
Fold = tuple[Tensor, Tensor]


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Conv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2, bias=bias)

    def forward(self, input: Tensor, fold: Fold | None = None) -> Tensor:
        weight, bias = (self.weight * fold[0], fold[1]) if fold else (self.weight, self.bias)
        return conv2d(input, weight, bias, self.stride, self.kernel_size[0] // 2)


class DeformableConv(DeformConv2d):
    """A 3x3 that predicts its own offsets and, in version 2, a mask. It starts at zero offsets and a mask of 0.5."""

    def __init__(self, inputs: int, outputs: int, stride: int, version: int) -> None:
        super().__init__(inputs, outputs, 3, stride, 1, bias=False)
        self.version = version
        self.conv_offset_mask = Conv(inputs, 27 if version == 2 else 18, 3, stride)
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor, fold: Fold | None = None) -> Tensor:  # type: ignore[override]
        offset, *mask_logits = self.conv_offset_mask(input).split(18, dim=1)
        mask = mask_logits[0].sigmoid() if mask_logits else None
        weight, bias = (self.weight * fold[0], fold[1]) if fold else (self.weight, None)
        return deform_conv2d(input, offset, weight, bias, self.stride, self.padding, mask=mask)
