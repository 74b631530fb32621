"""A backbone for RGB, and its weights, made to take another number of bands."""

import math

import torch
from torch import Tensor, nn

from detector.errors import UserError


def stems(module: nn.Module, channels: int) -> dict[str, nn.Conv2d]:
    """Return by name the convolutions that may read an image of so many bands."""
    layers = ((name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d))
    return {
        name: layer
        for name, layer in layers
        if layer.weight.shape[1] == layer.in_channels == channels and layer.kernel_size[0] > 1
    }


def take_bands(backbone: nn.Module, channels: int) -> None:
    """Give the stem fresh weights for these bands. They train even if it is frozen, since new bands must be learnt."""
    if not (found := stems(backbone, 3)):
        raise UserError(f"model.channels={channels}: this backbone takes only RGB. Choose another model.backbone.")
    for stem in found.values():
        weight = stem.weight.detach()
        fresh = torch.randn(len(weight), channels, *weight.shape[2:]) * weight.std() * math.sqrt(3 / channels)
        stem.weight, stem.in_channels = nn.Parameter(fresh), channels


def for_bands(weight: Tensor, channels: int) -> Tensor:
    """Fit a stem's weight [O, bands, k, k] to other bands.

    The first bands keep theirs, and new ones start at zero, so colour gives the features that it gave. With fewer
    than three bands on either side, grey does.
    """
    if weight.shape[1] == 1:
        weight = weight.expand(-1, 3, -1, -1) / 3
    if channels < 3:
        return weight[:, :channels] + weight[:, channels:3].sum(1, keepdim=True) / channels
    return nn.functional.pad(weight, (0, 0, 0, 0, 0, channels - weight.shape[1]))
