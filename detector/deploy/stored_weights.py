"""Weights in the dtype of an export."""

import torch
from torch import Tensor

from detector.errors import UserError
from detector.weights.checkpoint import Weights


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.isfinite().all():
        raise UserError(f"{name} holds NaN or infinity, so its training diverged. Export an earlier checkpoint.")
    result = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if not result.isfinite().all():
        raise UserError(f"{name} reaches {tensor.abs().max():.3g}, and fp16 ends at 65504. Set dtype=fp32.")
    return result


def stored_weights(weights: Weights, dtype: torch.dtype) -> Weights:
    """All in `dtype` but BatchNorm's, which stay fp32: many of a pretrained ResNet's variances round to 0 in fp16."""
    norms = tuple(name.removesuffix("running_var") for name in weights if name.endswith(".running_var"))
    return {name: rounded(name, x, torch.float32 if name.startswith(norms) else dtype) for name, x in weights.items()}
