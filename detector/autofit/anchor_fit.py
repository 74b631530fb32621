"""How well a model's input size and anchors suit a set's boxes, and which would suit them better."""

from dataclasses import dataclass, replace

import numpy as np

from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations

SMALL_BOX = 16  # pixels after resizing: four cells of the finest pyramid level
LARGEST_INPUT = 2048  # past this long side, tiling the images is the better cure
_FINEST_STRIDE = 4
_SAMPLE = 20_000  # boxes that are plotted and fitted


@dataclass(frozen=True)
class Geometry:
    """The `model.*` keys that decide which boxes can be matched. Sides are [B, 2] heights and widths."""

    min_size: int
    max_size: int
    anchor_sizes: tuple[float, ...]
    anchor_ratios: tuple[float, ...]

    @staticmethod
    def of(config: ModelConfig) -> "Geometry":
        return Geometry(config.min_size, config.max_size, config.anchor_sizes, config.anchor_ratios)

    def resized(self, box_sides: np.ndarray, image_sides: np.ndarray) -> np.ndarray:
        return box_sides * np.minimum(self.min_size / image_sides.min(1), self.max_size / image_sides.max(1))[:, None]

    def anchors(self) -> np.ndarray:
        """Heights and widths [levels, ratios, 2]."""
        return np.array([[(size * r**0.5, size / r**0.5) for r in self.anchor_ratios] for size in self.anchor_sizes])

    def best_ious(self, box_sides: np.ndarray, image_sides: np.ndarray) -> np.ndarray:
        """Return each box's IoU with its best anchor, placed a quarter of a stride off centre, as on average."""
        sides = self.resized(box_sides, image_sides)
        best = np.zeros(len(sides))
        for level, anchors in enumerate(self.anchors()):
            for anchor in anchors:
                reach = (sides + anchor) / 2 - _FINEST_STRIDE * 2**level / 4
                shared = reach.clip(0, np.minimum(sides, anchor)).prod(1)
                best = np.maximum(best, shared / (sides.prod(1) + anchor.prod() - shared))
        return best

    def matched(self, box_sides: np.ndarray, image_sides: np.ndarray) -> np.ndarray:
        return self.best_ious(box_sides, image_sides) >= 0.5


def sample_sides(split: Annotations, tile: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the heights and widths [B, 2] of some boxes, and those of the images or tiles that they are seen in."""
    boxes, _, usable = split.all_targets()
    sample = np.random.default_rng(0).permutation(np.flatnonzero(usable))[:_SAMPLE]
    box_sides = (boxes[sample, 2:] - boxes[sample, :2])[:, ::-1].astype(float)
    if tile:
        return box_sides, box_sides.max(1, keepdims=True).clip(min=tile).repeat(2, 1)
    return box_sides, split.sizes[split.box_images()[sample]]


def better_input_size(current: Geometry, box_sides: np.ndarray, image_sides: np.ndarray) -> tuple[int, int] | None:
    """Return a `min_size` and `max_size` that suit the boxes, or None if a change would gain little."""
    small = np.quantile(np.sqrt(current.resized(box_sides, image_sides).prod(1)), 0.1)
    full_scale = 1 / np.median(current.resized(np.ones_like(box_sides), image_sides))
    # Enlarge until nine boxes in ten are big enough, but not past the images' own resolution, where no detail is left.
    growth = min(SMALL_BOX / small, full_scale, LARGEST_INPUT / current.max_size)
    shrinkage = max(2 * SMALL_BOX / small, full_scale)  # blowing up images whose boxes are large only costs time
    if growth <= 1.15 and shrinkage >= 0.7:
        return None
    factor = growth if growth > 1.15 else shrinkage
    min_size, max_size = (max(1, round(side * factor / 32)) * 32 for side in (current.min_size, current.max_size))
    return min_size, max_size


def best_anchors(current: Geometry, box_sides: np.ndarray, image_sides: np.ndarray) -> Geometry:
    """Choose the anchors that match the boxes best. The number of ratios stays, so that a pretrained RPN fits."""
    count, levels = len(current.anchor_ratios), range(len(current.anchor_sizes))
    low, high = np.quantile(np.log2(box_sides[:, 0] / box_sides[:, 1]), [0.1, 0.9])
    steps = np.linspace(-1, 1, count) if count > 1 else np.zeros(1)
    spread = (2 ** ((low + high) / 2 + steps * max(1, (high - low) / 2))).clip(0.01, 100)
    own_ratios = tuple(float(f"{ratio:.2g}") for ratio in spread)
    doubling_sizes = [tuple(float(finest * 2**level) for level in levels) for finest in (4, 6, 8, 12, 16, 24, 32, 48)]
    candidates = [
        replace(current, anchor_sizes=sizes, anchor_ratios=ratios)
        for sizes in (current.anchor_sizes, *doubling_sizes)
        for ratios in (current.anchor_ratios, own_ratios)
    ]

    def fitness(candidate: Geometry) -> float:
        ious = candidate.best_ious(box_sides, image_sides)
        changes = (candidate.anchor_sizes != current.anchor_sizes) + (candidate.anchor_ratios != current.anchor_ratios)
        return ious.mean() + (ious >= 0.5).mean() - 0.05 * changes

    return max(candidates, key=fitness)


def small_box_and_scale(train: Annotations, config: ModelConfig) -> tuple[float, float]:
    """Return the size that a quarter of the boxes are below after resizing, and the median factor of that resizing."""
    box_sides, image_sides = sample_sides(train, config.tile)
    geometry = Geometry.of(config)
    small = np.quantile(np.sqrt(geometry.resized(box_sides, image_sides).prod(1)), 0.25)
    return float(small), float(np.median(geometry.resized(np.ones_like(box_sides), image_sides)))
