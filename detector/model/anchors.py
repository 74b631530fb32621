"""Anchors, by torchvision's conventions so that its weights carry over."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detector.config.model import ModelConfig


class Anchors(NamedTuple):
    boxes: Tensor  # [N, 4], by level, row, column and ratio
    cells: Tensor  # [N / A, 5]: the level, then how many cells lie left, above, right and below


class AnchorGrid(nn.Module):
    shapes: Tensor  # [L, A, 4] around the origin: whole pixels, and as integers safe from `.half()`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        stretch = torch.tensor(config.anchor_ratios, dtype=torch.float32).sqrt()
        sizes = torch.tensor(config.anchor_sizes, dtype=torch.float32)[:, None]
        widths, heights = (1 / stretch) * sizes, stretch * sizes
        shapes = (torch.stack([-widths, -heights, widths, heights], -1) / 2).round()
        self.register_buffer("shapes", shapes.long(), persistent=False)

    def forward(self, levels: list[Tensor], height: int, width: int, dtype: torch.dtype) -> Anchors:
        """For a batch that is padded to `height` and `width`."""
        boxes, cells = [], []
        for level, (features, shapes) in enumerate(zip(levels, self.shapes)):
            rows, columns = features.shape[2:]
            y = torch.arange(rows, device=shapes.device)[:, None]
            x = torch.arange(columns, device=shapes.device)
            left, top = torch.broadcast_tensors(x * (width // columns), y * (height // rows))
            origins = torch.stack([left, top, left, top], -1)
            boxes.append((origins.view(-1, 1, 4) + shapes).view(-1, 4))
            place = torch.broadcast_tensors(torch.full_like(y, level), x, y, columns - 1 - x, rows - 1 - y)
            cells.append(torch.stack(place, -1).view(-1, 5))
        return Anchors(torch.cat(boxes).to(dtype), torch.cat(cells))
