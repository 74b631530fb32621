"""Where a large image's tiles lie, and which detections each keeps. It handles no pixels.

Level 0 has tiles of `model.tile` pixels. Each further level has tiles of twice the side, for the objects that the
finer ones cut, up to the whole image. Every level's tiles are resized to the same side.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from detector.config.model import ModelConfig

Window = tuple[int, int, int, int]  # x1, y1, x2, y2
Span = tuple[int, int]  # where a tile begins and ends along one axis
_SEAM_MARGIN = 0.015  # of a tile's side: a box that comes this close to a seam counts as cut


@dataclass(frozen=True)
class Tile:
    window: Window  # in the image's pixels
    side: int  # of its level's tiles; the window is smaller where the image is
    size: tuple[int, int]  # its height and width after resizing
    antialias: bool  # for that resizing


@dataclass(frozen=True)
class Tiling:
    side: int
    overlap: float
    resized_side: int

    @staticmethod
    def of(config: "ModelConfig") -> "Tiling | None":
        return Tiling(config.tile, config.tile_overlap, min(config.min_size, config.max_size)) if config.tile else None

    def sides(self, height: int, width: int) -> list[int]:
        """Return the tiles' side on each level."""
        sides = [self.side]
        while sides[-1] < max(height, width):
            sides.append(min(2 * sides[-1], max(height, width)))
        return sides

    def levels(self, height: int, width: int) -> list[list[Tile]]:
        """Return each level's tiles, finest first. Those of one level have one size."""
        levels = []
        for side in self.sides(height, width):
            rows, columns = self._spans(height, side), self._spans(width, side)
            levels.append([self.tile((x1, y1, x2, y2), side) for y1, y2 in rows for x1, x2 in columns])
        return levels

    def tile(self, window: Window, side: int) -> Tile:
        x1, y1, x2, y2 = window
        height, width = (max(1, round(length * self.resized_side / side)) for length in (y2 - y1, x2 - x1))
        return Tile(window, side, (height, width), antialias=side > 2 * self.resized_side)

    def keeps(self, tile: Tile, boxes: np.ndarray, height: int, width: int) -> np.ndarray:
        """Return which of the boxes that were found in `tile` count. They are in the pixels of the whole image.

        A box that the tile's edge cuts does not, since a neighbour or a coarser level sees that object whole. Nor does
        one that a tile of the next finer level holds.
        """
        x1, y1, x2, y2 = tile.window
        keep = _inside(boxes, [(x1, x2)], [(y1, y2)], height, width, _SEAM_MARGIN * tile.side)
        if finer_sides := [side for side in self.sides(height, width) if side < tile.side]:
            finer = finer_sides[-1]
            columns, rows = self._spans(width, finer), self._spans(height, finer)
            # With a wider margin, so that a box which barely fits is kept by both levels rather than by neither.
            keep &= ~_inside(boxes, columns, rows, height, width, 3 * _SEAM_MARGIN * finer)
        return keep

    def _spans(self, length: int, side: int) -> list[Span]:
        """Spread tiles evenly along one axis, so that they overlap by at least their share."""
        if length <= side:
            return [(0, length)]
        count = 1 + math.ceil((length - side) / (side * (1 - self.overlap)))
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]


def input_count(image_sizes: np.ndarray, tiling: Tiling | None) -> int:
    """Count the model's inputs when it predicts on images of these heights and widths [N, 2]."""
    if tiling is None:
        return len(image_sizes)
    sizes, counts = np.unique(image_sizes, axis=0, return_counts=True)
    return sum(count * sum(map(len, tiling.levels(*size))) for size, count in zip(sizes.tolist(), counts.tolist()))


def _inside(
    boxes: np.ndarray, columns: list[Span], rows: list[Span], height: int, width: int, margin: float
) -> np.ndarray:
    """Return which boxes lie in a tile of the grid, `margin` away from its seams. The image's edges are no seams."""
    inside = np.ones(len(boxes), bool)
    for axis, (spans, length) in enumerate([(columns, width), (rows, height)]):
        starts, ends = np.array(spans).T
        clear_of_start = (boxes[:, axis, None] >= starts + margin) | (starts == 0)
        clear_of_end = (boxes[:, axis + 2, None] <= ends - margin) | (ends == length)
        inside &= (clear_of_start & clear_of_end).any(1)
    return inside
