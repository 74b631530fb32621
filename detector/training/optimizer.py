"""The fused optimisers, which skip a step on the device when the scaler finds an overflow."""

import torch
from torch import nn

from detector.config.training import TrainConfig
from detector.model.layers import FrozenBatchNorm

_NORMS = (FrozenBatchNorm, nn.modules.batchnorm._BatchNorm, nn.GroupNorm, nn.LayerNorm)


def make_optimizer(model: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    plain: list[nn.Parameter] = []
    of_norms: list[nn.Parameter] = []
    for module in model.modules():
        trained = [parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad]
        (of_norms if isinstance(module, _NORMS) else plain).extend(trained)
    groups = [
        {"params": plain, "weight_decay": config.weight_decay},
        {"params": of_norms, "weight_decay": config.norm_weight_decay},
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(config.momentum, 0.999), fused=True)
    optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
    # Fused SGD would leave its momentum uninitialised if the first step is skipped.
    for parameter in plain + of_norms:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
