"""Norm layers, and folding a frozen one into the convolution before it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.model.layers import Conv, DeformableConv, Fold
from detector.ops.tensors import wide_dtype

Folds = dict[nn.Module, Fold]  # by norm
_MOMENTUM = 0.1  # BatchNorm's


class _NeverHalf(nn.Module):
    """Stays fp32 through `.half()` and `.bfloat16()`: many of a pretrained ResNet's variances round to 0 in fp16."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.is_floating_point() and converted.dtype.itemsize < 4
            return tensor.to(converted.device, torch.float32) if narrowed else converted

        return super()._apply(convert, recurse)


class _Statistics(_NeverHalf):
    """BatchNorm's tensors, without the class that PyTorch would replace by SyncBatchNorm."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float, train_affine: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels), requires_grad=train_affine)
        self.bias = nn.Parameter(torch.zeros(channels), requires_grad=train_affine)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))


class FrozenBatchNorm(_Statistics):
    """Fixed statistics. `conv_norm` folds it into the convolution before it, where it keeps no activation."""

    def forward(self, input: Tensor) -> Tensor:
        scale, shift = fold_norms(self, self.weight.dtype)[self]
        return (input * scale.view(-1, 1, 1) + shift.view(-1, 1, 1)).to(input.dtype)


class BatchNorm(_NeverHalf, nn.BatchNorm2d):
    pass


class MaskedBatchNorm(_Statistics):
    """BatchNorm whose statistics leave out the padding: it counts only the rows of `input` that are `valid`."""

    def forward(self, input: Tensor, valid: Tensor) -> Tensor:
        if not self.training:
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)
        dtype, pixels = wide_dtype(input.dtype), input.shape[2] * input.shape[3]
        count = (valid.sum() * pixels).clamp(min=2)
        # These sum in fp32 without saving an fp32 copy of the input.
        sums = input.sum((2, 3), dtype=dtype)
        squares = torch.linalg.vector_norm(input, dim=(2, 3), dtype=dtype).square()
        mean, mean_square = (rows.where(valid[:, None], 0).sum(0) / count for rows in (sums, squares))
        variance = (mean_square - mean.square()).clamp(min=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean, _MOMENTUM)
            self.running_var.lerp_(variance * count / (count - 1), _MOMENTUM)
        scale = self.weight * (variance + self.eps).rsqrt()
        # With neutral statistics this only scales and shifts, but unlike `*` it sums their gradients in fp32.
        neutral = torch.zeros_like(self.running_mean), torch.full_like(self.running_var, 1 - self.eps)
        return functional.batch_norm(input, *neutral, scale, self.bias - mean * scale, eps=self.eps)


class GroupNorm(nn.GroupNorm):
    def __init__(self, channels: int, eps: float) -> None:
        groups = max(1, min(32, channels // 4))  # of four channels or more
        super().__init__(math.gcd(channels, groups), channels, eps)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        with torch.autocast(input.device.type, enabled=False):  # it would save and return fp32 activations
            return functional.group_norm(input, self.num_groups, weight, bias, self.eps)


def make_norm(kind: str | None, channels: int, config: ModelConfig, masked: bool = False) -> nn.Module:
    if kind == "frozen_bn":
        return FrozenBatchNorm(channels, config.norm_eps, config.train_norm_affine)
    if kind == "bn":
        return MaskedBatchNorm(channels, config.norm_eps, True) if masked else BatchNorm(channels, config.norm_eps)
    return GroupNorm(channels, config.norm_eps)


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
    kinds = nn.BatchNorm2d, nn.SyncBatchNorm, MaskedBatchNorm
    trained = [module for module in model.modules() if isinstance(module, kinds)]
    return [buffer for module in trained for buffer in module.buffers()]
