"""The optimisers. Each skips a step on the device when the scaler finds an overflow."""

import torch
from torch import nn

from detector.config.training import TrainConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.norms import FrozenBatchNorm, MaskedBatchNorm
from detector.runtime.torch_private import silence_uncaptured_warning
from detector.training.muon import Muon

_BATCH_NORMS = FrozenBatchNorm, MaskedBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_NORMS = *_BATCH_NORMS, nn.GroupNorm, nn.LayerNorm


def make_optimizer(model: FasterRCNN, config: TrainConfig) -> torch.optim.Optimizer:
    for_muon = _hidden_weights(model) if config.optimizer == "muon" else {}
    plain: list[nn.Parameter] = []
    of_norms: list[nn.Parameter] = []
    for module in model.modules():
        trained = [one for one in module.parameters(recurse=False) if one.requires_grad and one not in for_muon]
        (of_norms if isinstance(module, _NORMS) else plain).extend(trained)
    groups = [
        {"params": plain, "weight_decay": config.weight_decay},
        {"params": of_norms, "weight_decay": config.norm_weight_decay},
    ]
    if config.optimizer == "muon":
        for kind in ("pretrained", "new"):
            weights = [weight for weight in for_muon if for_muon[weight] == kind]
            groups.append({"params": weights, "weight_decay": config.weight_decay, "muon": kind})
    if config.optimizer != "sgd":
        optimizer_class = Muon if config.optimizer == "muon" else torch.optim.AdamW
        on_gpu = next(model.parameters()).is_cuda
        adamw = optimizer_class(groups, betas=(config.momentum, 0.999), fused=True, capturable=on_gpu)
        silence_uncaptured_warning(adamw)
        return adamw
    optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
    # Fused SGD would leave its momentum uninitialised if the first step is skipped.
    for parameter in plain + of_norms:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _hidden_weights(model: FasterRCNN) -> dict[nn.Parameter, str]:
    """Return the trained matrices that are not in an output layer, each with its kind for `Muon`.

    An output layer is known by its name. A head that has none of these names is left to AdamW as a whole.
    """
    left_out: set[nn.Parameter] = set()
    for head in model.output_parts():
        named = [getattr(head, name, None) for name in ("predictor", "classifier", "regressor")]
        output_layers = [layer for layer in named if isinstance(layer, nn.Module)]
        for module in output_layers or [head]:
            left_out.update(module.parameters())
    return {
        weight: "pretrained" if name.startswith("backbone.") else "new"
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight.dim() > 1 and weight not in left_out
    }
