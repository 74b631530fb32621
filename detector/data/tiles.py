"""Cutting a large image into tiles, alike for training and detection.

Level 0 has tiles of `model.tile` pixels. Each further level has tiles of twice the side, for the objects that the
finer ones cut, up to the whole image. Every tile is resized to the same side. Windows are x1, y1, x2, y2.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from detector.config.model import ModelConfig

Window = tuple[int, int, int, int]
_BACKGROUND_SHARE = 0.1  # of training crops, which fall anywhere
_LEAST_VISIBLE = 0.4  # of a box's area, for it to stay in a crop's labels


@dataclass(frozen=True)
class Tiling:
    side: int
    overlap: float
    resized_side: int

    @staticmethod
    def of(config: ModelConfig) -> "Tiling | None":
        return Tiling(config.tile, config.tile_overlap, min(config.min_size, config.max_size)) if config.tile else None

    def sides(self, height: int, width: int) -> list[int]:
        """The tiles' side on each level."""
        sides = [self.side]
        while sides[-1] < max(height, width):
            sides.append(min(2 * sides[-1], max(height, width)))
        return sides

    def spans(self, length: int, side: int) -> list[tuple[int, int]]:
        """Where the tiles begin and end along one axis: evenly spread, and overlapping by at least their share."""
        if length <= side:
            return [(0, length)]
        count = 1 + math.ceil((length - side) / (side * (1 - self.overlap)))
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]

    def windows(self, height: int, width: int, side: int) -> list[Window]:
        return [(x1, y1, x2, y2) for y1, y2 in self.spans(height, side) for x1, x2 in self.spans(width, side)]

    def cut(self, image: Tensor, window: Window, side: int) -> Tensor:
        """A tile of the level with that `side`, resized."""
        x1, y1, x2, y2 = window
        size = [max(1, round(length * self.resized_side / side)) for length in (y2 - y1, x2 - x1)]
        return functional.resize(image[:, y1:y2, x1:x2], size, antialias=side > 2 * self.resized_side)

    def crop(
        self, image: Tensor, boxes: Tensor, labels: Tensor, class_weights: np.ndarray, random: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A tile to train on. Most hold a box that is drawn by its class's weight, so that rare classes are seen."""
        height, width = image.shape[1:]
        sides = self.sides(height, width)
        if len(boxes) and random.random() > _BACKGROUND_SHARE:
            chances = class_weights[labels.numpy()]
            x1, y1, x2, y2 = boxes[random.choice(len(boxes), p=chances / chances.sum())].tolist()
            # The larger the box, the likelier that detection finds it whole only on a coarser level.
            needed = max(x2 - x1, y2 - y1) / random.uniform(max(self.overlap, 0.1), 1)
            side = next((side for side in sides if side >= needed), sides[-1])
            left, top = random.uniform(x2 - side, x1), random.uniform(y2 - side, y1)
        else:
            side = self.side
            left, top = random.uniform(0, max(0, width - side)), random.uniform(0, max(0, height - side))
        left, top = max(0, min(round(left), width - side)), max(0, min(round(top), height - side))
        window = left, top, min(width, left + side), min(height, top + side)

        tile, corners = self.cut(image, window, side), torch.tensor(window)
        visible = boxes.clamp(corners[:2].repeat(2), corners[2:].repeat(2))
        keep = _areas(visible) >= _LEAST_VISIBLE * _areas(boxes)
        scale = torch.tensor([tile.shape[2], tile.shape[1]]) / (corners[2:] - corners[:2])
        return tile, (visible[keep] - corners[:2].repeat(2)) * scale.repeat(2), labels[keep]


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)
