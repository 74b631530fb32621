"""Anchors, by torchvision's conventions so that its weights carry over."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.ops.dispatch import is_eager

_MAX_CACHED_SHAPES = 16  # the anchors of 800x1344 take 8 MB


class Anchors(NamedTuple):
    boxes: Tensor  # [N, 4], by level, row, column and ratio
    cells: Tensor  # [N / A, 5]: level, x, y, columns to the right, rows below
    predictions: list[Tensor] | None = None  # the RPN's for each level, unless its loss computes its own


class AnchorGrid(nn.Module):
    shapes: Tensor  # [L, A, 4] around the origin: whole pixels, and as integers safe from `.half()`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        root_ratios = torch.tensor(config.anchor_ratios, dtype=torch.float32).sqrt()
        sizes = torch.tensor(config.anchor_sizes, dtype=torch.float32)[:, None]
        widths, heights = (1 / root_ratios) * sizes, root_ratios * sizes
        shapes = (torch.stack([-widths, -heights, widths, heights], -1) / 2).round()
        self.register_buffer("shapes", shapes.long(), persistent=False)
        self._cache: dict[tuple[Any, ...], Anchors] = {}

    def forward(self, levels: list[Tensor], height: int, width: int, dtype: torch.dtype) -> Anchors:
        """Return the anchors of a batch padded to `height` and `width`. They are cached, so do not change them."""
        if len(levels) != len(self.shapes):
            raise UserError(f"The neck gives {len(levels)} levels, but model.anchor_sizes holds {len(self.shapes)}.")
        if not is_eager(levels[0]):
            return self._make(levels, height, width, dtype)
        key = height, width, dtype, self.shapes.device, *(level.shape[2:] for level in levels)
        anchors = self._cache.get(key) or self._make(levels, height, width, dtype)
        if len(self._cache) < _MAX_CACHED_SHAPES:  # none is ever dropped, since a CUDA graph may hold its address
            self._cache[key] = anchors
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
