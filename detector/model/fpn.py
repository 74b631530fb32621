"""The feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.model.layers import Conv


class FeaturePyramid(nn.Module):
    def __init__(self, input_channels: Sequence[int], channels: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(Conv(inputs, channels, 1) for inputs in input_channels)
        self.output = nn.ModuleList(Conv(channels, channels, 3) for _ in input_channels)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.kaiming_uniform_(parameter, a=1)
            else:
                nn.init.zeros_(parameter)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """A level for each of the backbone's maps and a coarser one, finest first."""
        levels: list[Tensor] = []
        above = None
        for features, lateral, output in reversed(list(zip(maps, self.lateral, self.output))):
            merged = lateral(features)
            if above is not None:
                with torch.autocast(above.device.type, enabled=False):  # it would enlarge the map in fp32
                    merged = merged.add_(functional.interpolate(above, size=merged.shape[2:], mode="nearest"))
            levels.insert(0, output(merged))
            above = merged
        # Every second pixel, taken as [B, H, W, C]: otherwise PyTorch 2.11 compiles odd and even heights apart.
        return [*levels, levels[-1].permute(0, 2, 3, 1)[:, ::2, ::2].contiguous().permute(0, 3, 1, 2)]
