"""Layers that run in the dtype of their input, whatever the dtype of their weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.ops import DeformConv2d, deform_conv2d
from detector.ops.widened import conv2d, linear

# A frozen BatchNorm, to be folded into the convolution before it: its scale [C, 1, 1, 1] and shift [C].
Fold = tuple[Tensor, Tensor]
Folds = dict[nn.Module, Fold]  # by norm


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


class _NeverHalf(nn.Module):
    """Stays fp32 through `.half()` and `.bfloat16()`: many of a pretrained ResNet's variances round to 0 in fp16."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.is_floating_point() and converted.dtype.itemsize < 4
            return tensor.to(converted.device, torch.float32) if narrowed else converted

        return super()._apply(convert, recurse)


class FrozenBatchNorm(_NeverHalf):
    """Fixed statistics. `conv_norm` folds it into the convolution before it, where it keeps no activation."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float, train_affine: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels), requires_grad=train_affine)
        self.bias = nn.Parameter(torch.zeros(channels), requires_grad=train_affine)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, input: Tensor) -> Tensor:
        scale, shift = fold_norms(self, self.weight.dtype)[self]
        return (input * scale.view(-1, 1, 1) + shift.view(-1, 1, 1)).to(input.dtype)


class BatchNorm(_NeverHalf, nn.BatchNorm2d):
    pass


class GroupNorm(nn.GroupNorm):
    def __init__(self, channels: int, eps: float) -> None:
        super().__init__(math.gcd(channels, max(1, min(32, channels // 4))), channels, eps)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        with torch.autocast(input.device.type, enabled=False):  # it would save and return fp32 activations
            return functional.group_norm(input, self.num_groups, weight, bias, self.eps)


def make_norm(config: ModelConfig, channels: int) -> nn.Module:
    if config.norm == "frozen_bn":
        return FrozenBatchNorm(channels, config.norm_eps, config.train_norm_affine)
    return BatchNorm(channels, config.norm_eps) if config.norm == "bn" else GroupNorm(channels, config.norm_eps)


def fold_norms(module: nn.Module, dtype: torch.dtype) -> Folds:
    """All frozen norms in `module` at once, since a dozen launches cost a GPU less than six for each."""
    norms = [norm for norm in module.modules() if isinstance(norm, FrozenBatchNorm)]
    if not norms:
        return {}
    names = ("weight", "bias", "running_mean", "running_var")
    weight, bias, mean, variance = (torch.cat([getattr(norm, name) for norm in norms]) for name in names)
    scale = weight * (variance + norms[0].eps).rsqrt()
    shift = (bias - mean * scale).to(dtype)
    sizes = [len(norm.weight) for norm in norms]
    return dict(zip(norms, zip(scale.view(-1, 1, 1, 1).split(sizes), shift.split(sizes))))


def conv_norm(conv: nn.Module, norm: nn.Module, input: Tensor, folds: Folds) -> Tensor:
    if norm in folds and isinstance(conv, Conv | DeformableConv):
        return conv(input, folds[norm])
    return norm(conv(input))


def running_statistics(model: nn.Module) -> list[Tensor]:
    """The buffers that a forward pass in training mode changes."""
    trained = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)]
    return [buffer for module in trained for buffer in module.buffers()]
