"""Merging what was found in an image's tiles."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .detections import Detections
from .masks import Size
from .tiles import Tile, Tiling

if TYPE_CHECKING:
    from detector.config.model import ModelConfig


class TileResult(NamedTuple):
    tile: Tile
    detections: Detections  # in the pixels of the resized tile
    grids: np.ndarray | None  # of their masks, if the model has any


def merge_tiles(results: Iterable[TileResult], tiling: Tiling, size: Size, config: "ModelConfig") -> Detections:
    """Place each tile's detections in the image of this `size`, and drop those that are cut or found twice."""
    parts = []
    for tile, found, grids in results:
        placed = found.placed_in(tile.window, tile.size)
        keep = tiling.keeps(tile, placed.boxes, *size)
        kept = placed.select(keep)
        parts.append(kept if grids is None else kept.with_masks(grids[keep], size, config.aligned_masks))
    return Detections.concatenate(parts).without_duplicates(config.nms_iou, config.agnostic_nms, config.max_detections)
