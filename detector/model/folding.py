"""A convolution, its norm, a residual and a ReLU in as few passes over memory as the layers allow."""

from collections.abc import Iterable
from typing import TypeGuard

import torch
from torch import Tensor, nn

from detector.model.layers import Conv, DeformableConv, Folds
from detector.model.norms import FrozenBatchNorm
from detector.ops.bias_act import bias_act
from detector.ops.fold import Layer, fold

_TENSOR_CORE_CHANNELS = 8  # with other counts, cuDNN pads a copy of every map


def fold_layers(pairs: Iterable[tuple[nn.Module, nn.Module | None]], dtype: torch.dtype) -> Folds:
    """The operands of convolutions, each with the norm after it, in one launch. Frozen norms are folded in."""
    norms: dict[Conv | DeformableConv, nn.Module | None] = {}
    for conv, norm in pairs:
        if _is_ours(conv):
            norms[conv] = norm
        if type(conv) is DeformableConv and _is_ours(conv.conv_offset_mask):
            norms[conv.conv_offset_mask] = None
    folded = fold([_layer(conv, norm, dtype) for conv, norm in norms.items()], dtype)
    return {conv: (weight, conv.bias if shift is None else shift) for conv, (weight, shift) in zip(norms, folded)}


def conv_norm(
    conv: nn.Module,
    norm: nn.Module | None,
    input: Tensor,
    folds: Folds,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """relu(norm(conv(input)) + residual)."""
    norm_remains = norm is not None and not (conv in folds and isinstance(norm, FrozenBatchNorm | nn.Identity))
    if conv in folds and not norm_remains and not conv._forward_hooks:  # a hook wants the output before the ReLU
        return conv(input, folds, residual, relu)
    output = conv(input, folds) if conv in folds else conv(input)
    return bias_act(norm(output) if norm is not None and norm_remains else output, None, residual, relu)


def _is_ours(conv: nn.Module) -> TypeGuard[Conv | DeformableConv]:
    """Not a replaced or wrapped layer, nor one whose weight a hook makes anew at each call, as pruning does."""
    return type(conv) in (Conv, DeformableConv) and not conv._forward_pre_hooks


def _layer(conv: Conv | DeformableConv, norm: nn.Module | None, dtype: torch.dtype) -> Layer:
    if isinstance(norm, FrozenBatchNorm):
        return Layer(conv.weight, norm.tensors())
    padded = conv.weight.is_cuda and dtype.itemsize == 2 and conv.bias is not None  # its length tells the real channels
    return Layer(conv.weight, None, -conv.out_channels % _TENSOR_CORE_CHANNELS if padded else 0)
