"""Running a convolution, its norm, a residual and a ReLU in as few passes over memory as the layers allow."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from detector.model.layers.conv_linear import CONVOLUTIONS, DeformableConv, Folds
from detector.model.layers.norms import NORMS, FrozenBatchNorm
from detector.ops.fused.bias_act import bias_act
from detector.ops.fused.fold import Layer, fold
from detector.runtime.torch_private import has_hooks

_TENSOR_CORE_CHANNELS = 8  # with other counts, cuDNN pads a copy of every map


def is_unmodified(module: nn.Module | None, *classes: type[nn.Module]) -> bool:
    """Return whether `module` is exactly one of `classes`, so that a faster path may stand in for its `forward`.

    Wrapping, replacing or parametrizing a layer changes its class, and pruning adds a hook.
    """
    return module is not None and type(module) in classes and not has_hooks(module) and "forward" not in module.__dict__


def fold_layers(pairs: Iterable[tuple[nn.Module, nn.Module | None]], dtype: torch.dtype) -> Folds:
    """Cast the weights of (convolution, norm) pairs to `dtype` in one launch, with frozen norms folded into them.

    A convolution that the user has modified is left out, and then runs by its own `forward`.
    """
    layers: dict[Any, Layer] = {}
    for conv, norm in pairs:
        if not is_unmodified(conv, *CONVOLUTIONS):
            continue
        layers[conv] = _layer_to_fold(conv, norm, dtype)
        if isinstance(conv, DeformableConv) and is_unmodified(conv.conv_offset_mask, *CONVOLUTIONS):
            layers[conv.conv_offset_mask] = _layer_to_fold(conv.conv_offset_mask, None, dtype)
    folded = fold(list(layers.values()), dtype)
    return {conv: (weight, conv.bias if shift is None else shift) for conv, (weight, shift) in zip(layers, folded)}


def conv_norm(
    conv: nn.Module,
    norm: nn.Module | None,
    input: Tensor,
    folds: Folds,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Return norm(conv(input)) + residual, and with `relu` its ReLU."""
    if is_fused(conv, norm, folds):
        return conv(input, folds, residual, relu)
    output = conv(input, folds) if conv in folds else conv(input)
    if norm is None or is_unmodified(norm, nn.Identity):
        return residual_relu(conv, output, residual, relu)
    return residual_relu(norm, norm(output), residual, relu)


def roi_convolutions(convs: nn.ModuleList, norms: nn.ModuleList, pooled: Tensor, valid: Tensor) -> Tensor:
    """Run convolutions, each with its norm and a ReLU, on pooled features. `valid` marks the rows of real boxes."""
    folds = fold_layers(zip(convs, norms), pooled.dtype)
    for conv, norm in zip(convs, norms):
        if getattr(norm, "leaves_out_padding", False):  # by attribute, since wrappers pass those on
            normalized = norm(conv_norm(conv, None, pooled, folds), valid.flatten())
            pooled = residual_relu(norm, normalized, None, relu=True)
        else:
            pooled = conv_norm(conv, norm, pooled, folds, relu=True)
    return pooled


def is_fused(conv: nn.Module, norm: nn.Module | None, folds: Folds) -> bool:
    """Return whether `conv`, with its weight and bias in `folds`, also does all that `norm` would."""
    return conv in folds and (norm is None or is_unmodified(norm, nn.Identity) or _can_fold(conv, norm))


def residual_relu(layer: nn.Module, output: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Add `residual` to the `output` of `layer` and apply the ReLU, in place where that is safe."""
    if residual is None and not relu:
        return output
    if not is_unmodified(layer, *CONVOLUTIONS, *NORMS):
        output = output.clone()  # a hook may have kept it, or the layer's backward may need it
    return bias_act(output, None, residual, relu)


def _can_fold(conv: nn.Module, norm: nn.Module | None) -> bool:
    return is_unmodified(norm, FrozenBatchNorm) and conv.bias is None


def _layer_to_fold(conv: Any, norm: Any, dtype: torch.dtype) -> Layer:
    if _can_fold(conv, norm):
        return Layer(conv.weight, norm.tensors())
    # Padding needs a bias, whose length says how many of the channels are real.
    is_padded = conv.weight.is_cuda and dtype.itemsize == 2 and conv.bias is not None
    return Layer(conv.weight, None, -conv.out_channels % _TENSOR_CORE_CHANNELS if is_padded else 0)
