"""Weights in the dtype of an export."""

import torch
from torch import Tensor

from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers import BatchNorm, FrozenBatchNorm
from detector.weights.checkpoint import Weights


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.isfinite().all():
        raise UserError(f"{name} holds NaN or infinity, so its training diverged. Export an earlier checkpoint.")
    result = tensor.to(dtype)
    if not result.isfinite().all():
        raise UserError(f"{name} reaches {tensor.abs().max():.3g}, and fp16 ends at 65504. Set dtype=fp32.")
    return result


def stored_weights(model: FasterRCNN, dtype: torch.dtype) -> Weights:
    """BatchNorm stays fp32: many of a pretrained ResNet's variances round to 0 in fp16."""
    norms = {name for name, layer in model.named_modules() if isinstance(layer, BatchNorm | FrozenBatchNorm)}
    return {
        name: rounded(name, tensor, tensor.dtype if name.rpartition(".")[0] in norms else dtype)
        for name, tensor in model.state_dict().items()
    }
