"""Layers that run in the dtype of their input, whatever the dtype of their weights."""

from collections.abc import Mapping

from torch import Tensor, nn

from detector.ops import DeformConv2d, deform_conv2d
from detector.ops.cpu.widened import conv_bias_act, linear
from detector.ops.fused.bias_act import bias_act

# For each convolution, the weight and bias to use in place of its own. `folding.fold_layers` makes them.
Folds = Mapping[nn.Module, tuple[Tensor, Tensor | None]]


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Conv(nn.Conv2d):
    """A convolution with "same" padding that can add a residual and apply a ReLU in the same pass."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2, bias=bias)

    def forward(
        self, input: Tensor, folds: Folds | None = None, residual: Tensor | None = None, relu: bool = False
    ) -> Tensor:
        weight, bias = (folds or {}).get(self, (self.weight, self.bias))
        return conv_bias_act(input, weight, bias, self.stride[0], residual, relu)


class DeformableConv(DeformConv2d):
    """A 3x3 that predicts its own offsets and, in version 2, a mask. It starts at zero offsets and a mask of 0.5."""

    def __init__(self, inputs: int, outputs: int, stride: int, version: int) -> None:
        super().__init__(inputs, outputs, 3, stride, 1, bias=False)
        self.version = version
        self.conv_offset_mask = Conv(inputs, 27 if version == 2 else 18, 3, stride)
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(  # type: ignore[override]
        self, input: Tensor, folds: Folds | None = None, residual: Tensor | None = None, relu: bool = False
    ) -> Tensor:
        folds, predictor = folds or {}, self.conv_offset_mask
        predicted = predictor(input, folds) if predictor in folds else predictor(input)
        offset, *mask_logits = predicted.split(18, dim=1)  # y and x for each of the 9 taps, then version 2's mask
        mask = mask_logits[0].sigmoid() if mask_logits else None
        weight, bias = folds.get(self, (self.weight, None))
        sums = deform_conv2d(input, offset, weight, None, self.stride, self.padding, mask=mask)
        return bias_act(sums, bias, residual, relu)


CONVOLUTIONS = Conv, DeformableConv
