"""Many convolutions' weights at once: scaled by their frozen norms, cast, and padded for tensor cores."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detector.ops.backend.launch import launch, widest_pack
from detector.ops.dispatch import has_kernel, is_eager
from detector.ops.tensors import channels_last, empty_channels_last, wide_dtype

_MOST_LAYERS, _WARP = 32, 32  # as in fold.h and fold.cu


class FrozenNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.variance + self.eps).rsqrt()
        return scale, self.bias - self.mean * scale


class Layer(NamedTuple):
    weight: Tensor
    norm: FrozenNorm | None
    padding: int = 0  # output channels of zeros that may follow the weight's own


def fold(layers: Sequence[Layer], dtype: torch.dtype) -> list[tuple[Tensor, Tensor | None]]:
    """Each layer's weight in `dtype`, and its norm's shift, which is never below fp32."""
    if not layers or not _kernel_takes(layers, dtype):
        return [plain_fold(layer, dtype) for layer in layers]
    if len(layers) > _MOST_LAYERS:
        return fold(layers[:_MOST_LAYERS], dtype) + fold(layers[_MOST_LAYERS:], dtype)
    shifts = [torch.empty_like(layer.norm.mean) if layer.norm else None for layer in layers]
    weights = _Fold.apply(layers, shifts, dtype, *(channels_last(layer.weight) for layer in layers))
    return list(zip(weights, shifts))


def plain_fold(layer: Layer, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if layer.norm is None:
        return layer.weight.to(dtype), None
    scale, shift = layer.norm.scale_and_shift()
    return (layer.weight * scale.view(-1, 1, 1, 1)).to(dtype), shift


def _kernel_takes(layers: Sequence[Layer], dtype: torch.dtype) -> bool:
    """It has no gradient for a norm, and nothing to do for weights that stay as they are."""
    of_norms = [tensor for layer in layers if layer.norm for tensor in layer.norm[:4]]
    first = layers[0].weight
    if not is_eager(first) or not (of_norms or first.dtype != dtype) or any(one.requires_grad for one in of_norms):
        return False
    kinds = {(type(one.data), one.dtype, one.device) for one in (*of_norms, *(layer.weight for layer in layers))}
    return kinds == {(Tensor, wide_dtype(dtype), first.device)} and has_kernel("fold", first.device, dtype)


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[Layer], shifts: Any, dtype: torch.dtype, *weights: Tensor) -> Any:
        shapes = [(len(layer.weight) + layer.padding, *layer.weight.shape[1:]) for layer in layers]
        folded = [empty_channels_last(shape, weights[0], dtype) for shape in shapes]
        _launch("forward", layers, weights, folded, shifts)
        ctx.layers = layers
        ctx.mark_non_differentiable(*(one for one, layer in zip(folded, layers) if not layer.weight.requires_grad))
        return tuple(folded)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_weights = [torch.empty_like(channels_last(layer.weight)) for layer in ctx.layers]
        _launch("backward", ctx.layers, grad_weights, [channels_last(grad) for grad in grads], [])
        return None, None, None, *grad_weights


def _launch(kernel: str, layers: Sequence[Layer], weights: Sequence[Tensor], folded: list[Tensor], shifts: Any) -> None:
    lengths = [weight.shape[1:].numel() for weight in weights]
    ends = list(accumulate(one.shape[0] for one in folded))
    fields = {"weights": weights, "folded": folded, "shifts": shifts, "lengths": lengths}
    fields |= {"rows": [weight.shape[0] for weight in weights], "ends": ends, "row_count": ends[-1]}
    norms = zip(*(layer.norm or [None] * 5 for layer in layers))
    fields.update(zip(("norm_weights", "norm_biases", "means", "variances", "epsilons"), norms))
    launch("fold", kernel, folded[0], fields, ends[-1] * _WARP, widest_pack([*folded, *weights], *lengths))
