"""The optimisers. Each skips a step on the device when the scaler finds an overflow."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from detector.config.training import TrainConfig
from detector.model.backbones.blocks import trained_blocks
from detector.model.backbones.vit import VitBackbone
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.norms import FrozenBatchNorm, MaskedBatchNorm
from detector.runtime.torch_private import silence_uncaptured_warning
from detector.training.muon import Muon

_BATCH_NORMS = FrozenBatchNorm, MaskedBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_NORMS = *_BATCH_NORMS, nn.GroupNorm, nn.LayerNorm
_MOST_TRANSFORMER_RATE = 1.5e-4  # unless the user gives one. The rate that suits new layers would erase what it knows
_EMBEDDING_NAMES = re.compile(r"(^|_)(pos|position|positional|tokens?|embed|embeddings?|attention_biases)(_|$)")


def make_optimizer(model: FasterRCNN, config: TrainConfig) -> torch.optim.Optimizer:
    """Each group's `rate_factor` is its rate over that of the schedule."""
    factors, embeddings = _rate_factors(model, config), _embeddings(model)
    members = defaultdict(list)
    for kind, parameters in parameters_by_kind(model, config).items():
        for parameter in parameters:
            members["embedding" if parameter in embeddings else kind, factors.get(parameter, 1.0)].append(parameter)
    settings: dict[str, dict[str, Any]] = {
        "plain": {"weight_decay": config.weight_decay},
        "norm": {"weight_decay": config.norm_weight_decay},
        "embedding": {"weight_decay": 0.0},
        **{kind: {"weight_decay": config.weight_decay, "muon": kind} for kind in ("pretrained", "new")},
    }
    groups = [{"params": some, "rate_factor": factor, **settings[kind]} for (kind, factor), some in members.items()]
    if config.optimizer != "sgd":
        optimizer_class = Muon if config.optimizer == "muon" else torch.optim.AdamW
        on_gpu = next(model.parameters()).is_cuda
        adamw = optimizer_class(groups, betas=(config.momentum, 0.999), fused=True, capturable=on_gpu)
        silence_uncaptured_warning(adamw)
        return adamw
    optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
    # Fused SGD would leave its momentum uninitialised if the first step is skipped.
    for parameter in (one for group in groups for one in group["params"]):
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def parameters_by_kind(model: FasterRCNN, config: TrainConfig) -> dict[str, list[nn.Parameter]]:
    """Return the trained parameters. last.pt numbers their states in this order, which no rate changes."""
    for_muon = _hidden_weights(model) if config.optimizer == "muon" else {}
    kinds: dict[str, list[nn.Parameter]] = {"plain": [], "norm": [], "pretrained": [], "new": []}
    for module in model.modules():
        for one in module.parameters(recurse=False):
            if one.requires_grad and one not in for_muon:
                kinds["norm" if isinstance(module, _NORMS) else "plain"].append(one)
    for weight, kind in for_muon.items():
        kinds[kind].append(weight)
    return kinds


def load_states(optimizer: torch.optim.Optimizer, states: dict[nn.Parameter, dict[str, Any]]) -> None:
    """Load each parameter's state. One that has passed from Muon to AdamW starts afresh."""
    members = [(group, one) for group in optimizer.param_groups for one in group["params"]]
    numbered = {
        number: states[one]
        for number, (group, one) in enumerate(members)
        if one in states and ("momentum" in states[one]) == ("muon" in group)
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": numbered})


def _rate_factors(model: FasterRCNN, config: TrainConfig) -> dict[nn.Parameter, float]:
    rate, transformer = config.backbone_lr, _transformer(model)
    if rate is None and transformer and config.optimizer != "sgd" and config.peak_lr > _MOST_TRANSFORMER_RATE:
        rate = _MOST_TRANSFORMER_RATE
    if rate is None and config.layer_decay == 1:
        return {}
    last = 1.0 if rate is None else rate / config.peak_lr
    blocks = enumerate(reversed(trained_blocks(transformer or model.backbone)))
    return {parameter: last * config.layer_decay**depth for depth, block in blocks for parameter in block}


def _transformer(model: nn.Module) -> nn.Module | None:
    """Return the pretrained part of a ViT backbone, whose other layers are new."""
    return next((part.body for part in model.modules() if isinstance(part, VitBackbone)), None)


def _embeddings(model: FasterRCNN) -> set[nn.Parameter]:
    """Return the position embeddings and tokens. They are no linear maps, and decay would only erase them."""
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if isinstance(module, nn.Embedding) or _EMBEDDING_NAMES.search(name)
    }


def _hidden_weights(model: FasterRCNN) -> dict[nn.Parameter, str]:
    """Return the trained matrices that are not in an output layer, each with its kind for `Muon`.

    An output layer is known by its name. A head that has none of these names is left to AdamW as a whole, and so
    is a vision transformer.
    """
    transformer = _transformer(model)
    left_out = set(transformer.parameters() if transformer else [])
    for head in model.output_parts():
        named = [getattr(head, name, None) for name in ("predictor", "classifier", "regressor")]
        output_layers = [layer for layer in named if isinstance(layer, nn.Module)]
        for module in output_layers or [head]:
            left_out.update(module.parameters())
    return {
        weight: "pretrained" if name.startswith("backbone.") and not transformer else "new"
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight.dim() > 1 and weight not in left_out
    }
