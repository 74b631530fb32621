"""How well a model's input size and anchors suit a set's boxes, and which would suit them better."""

from dataclasses import dataclass, replace

import numpy as np

SMALL_BOX = 16  # pixels after resizing: four cells of the finest pyramid level
LARGEST_INPUT = 2048  # past this long side, tiling the images is the better cure
_FINEST_STRIDE = 4


@dataclass(frozen=True)
class Geometry:
    """The `model.*` keys that decide which boxes can be matched. Sides are [B, 2] heights and widths."""

    min_size: int
    max_size: int
    anchor_sizes: tuple[float, ...]
    anchor_ratios: tuple[float, ...]

    def resized(self, box_sides: np.ndarray, image_sides: np.ndarray) -> np.ndarray:
        return box_sides * np.minimum(self.min_size / image_sides.min(1), self.max_size / image_sides.max(1))[:, None]

    def anchors(self) -> np.ndarray:
        """Heights and widths [levels, ratios, 2]."""
        return np.array([[(size * r**0.5, size / r**0.5) for r in self.anchor_ratios] for size in self.anchor_sizes])

    def best_ious(self, box_sides: np.ndarray, image_sides: np.ndarray) -> np.ndarray:
        """Each box's IoU with its best anchor, a quarter of a stride off centre as the nearest is on average."""
        sides = self.resized(box_sides, image_sides)
        best = np.zeros(len(sides))
        for level, anchors in enumerate(self.anchors()):
            for anchor in anchors:
                reach = (sides + anchor) / 2 - _FINEST_STRIDE * 2**level / 4
                shared = reach.clip(0, np.minimum(sides, anchor)).prod(1)
                best = np.maximum(best, shared / (sides.prod(1) + anchor.prod() - shared))
        return best


def suggest(current: Geometry, box_sides: np.ndarray, image_sides: np.ndarray) -> Geometry:
    """A geometry that suits the boxes. What would gain little is left as it is."""
    small = np.quantile(np.sqrt(current.resized(box_sides, image_sides).prod(1)), 0.1)
    full_scale = 1 / np.median(current.resized(np.ones_like(box_sides), image_sides))
    # Enlarge until nine boxes in ten are big enough, but not past the images' own resolution, where no detail is left.
    growth = min(SMALL_BOX / small, full_scale, LARGEST_INPUT / current.max_size)
    shrinkage = max(2 * SMALL_BOX / small, full_scale)  # blowing up images whose boxes are large only costs time
    factor = growth if growth > 1.15 else shrinkage if shrinkage < 0.7 else 1
    if factor != 1:
        min_size, max_size = (max(1, round(side * factor / 32)) * 32 for side in (current.min_size, current.max_size))
        current = replace(current, min_size=min_size, max_size=max_size)

    count = len(current.anchor_ratios)  # kept, so that a pretrained RPN still fits
    low, high = np.quantile(np.log2(box_sides[:, 0] / box_sides[:, 1]), [0.1, 0.9])
    steps = np.linspace(-1, 1, count) if count > 1 else np.zeros(1)
    ratios = 2 ** ((low + high) / 2 + steps * max(1, (high - low) / 2))
    candidates = [
        replace(current, anchor_sizes=sizes, anchor_ratios=shapes)
        for sizes in [current.anchor_sizes]
        + [tuple(base * 2**level for level in range(len(current.anchor_sizes))) for base in (8, 12, 16, 24, 32, 48)]
        for shapes in (current.anchor_ratios, tuple(float(f"{ratio:.2g}") for ratio in ratios))
    ]

    def merit(candidate: Geometry) -> float:
        ious = candidate.best_ious(box_sides, image_sides)
        changes = (candidate.anchor_sizes != current.anchor_sizes) + (candidate.anchor_ratios != current.anchor_ratios)
        return ious.mean() + (ious >= 0.5).mean() - 0.05 * changes

    return max(candidates, key=merit)
