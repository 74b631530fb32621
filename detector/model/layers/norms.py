"""Norm layers. BatchNorms stay fp32 in a half model: many of a pretrained ResNet's variances round to 0 in fp16."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.ops.fused.fold import FrozenNorm
from detector.ops.fused.group_norm import group_norm
from detector.ops.tensors import wide_dtype
from detector.runtime.torch_private import StaysFp32

_MOMENTUM = 0.1  # BatchNorm's


class _BatchNormTensors(StaysFp32):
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


class FrozenBatchNorm(_BatchNormTensors):
    """BatchNorm with fixed statistics. `fold_layers` folds it into the convolution before it, to save a pass."""

    def tensors(self) -> FrozenNorm:
        return FrozenNorm(self.weight, self.bias, self.running_mean, self.running_var, self.eps)

    def forward(self, input: Tensor) -> Tensor:
        scale, shift = self.tensors().scale_and_shift()
        return (input * scale.view(-1, 1, 1) + shift.view(-1, 1, 1)).to(input.dtype)


class BatchNorm(StaysFp32, nn.BatchNorm2d):
    pass


class MaskedBatchNorm(_BatchNormTensors):
    """BatchNorm whose statistics leave out the padding: it counts only the rows of `input` that are `valid`."""

    leaves_out_padding = True

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        if not self.training:
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)
        if valid is None:
            valid = input.new_ones(len(input), dtype=torch.bool)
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
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


NORMS = FrozenBatchNorm, BatchNorm, nn.SyncBatchNorm, MaskedBatchNorm, GroupNorm


def make_norm(kind: str | None, channels: int, config: ModelConfig, masked: bool = False) -> nn.Module:
    if kind == "frozen_bn":
        return FrozenBatchNorm(channels, config.norm_eps, config.train_norm_affine)
    if kind == "bn":
        return MaskedBatchNorm(channels, config.norm_eps, True) if masked else BatchNorm(channels, config.norm_eps)
    return GroupNorm(channels, config.norm_eps)


def running_statistics(model: nn.Module) -> list[Tensor]:
    """Return the buffers that a forward pass in training mode changes."""
    kinds = nn.BatchNorm2d, nn.SyncBatchNorm, MaskedBatchNorm
    trained = [module for module in model.modules() if isinstance(module, kinds)]
    return [buffer for module in trained for buffer in module.buffers()]
