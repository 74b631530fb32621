"""Anchors, by torchvision's conventions so that its weights carry over."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector.config.model import ModelConfig
from detector.ops.dispatch import is_eager

_MOST_KEPT = 16  # shapes; one of 800x1344 takes 8 MB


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
        self._made: dict[tuple[Any, ...], Anchors] = {}

    def forward(self, levels: list[Tensor], height: int, width: int, dtype: torch.dtype) -> Anchors:
        """For a batch that is padded to `height` and `width`. Calls share the result, so do not change it."""
        if not is_eager(levels[0]):
            return self._make(levels, height, width, dtype)
        key = height, width, dtype, self.shapes.device, *(level.shape[2:] for level in levels)
        anchors = self._made.get(key) or self._make(levels, height, width, dtype)
        if len(self._made) < _MOST_KEPT:  # none is ever dropped, since a CUDA graph may hold its address
            self._made[key] = anchors
        return anchors

    def _make(self, levels: list[Tensor], height: int, width: int, dtype: torch.dtype) -> Anchors:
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
