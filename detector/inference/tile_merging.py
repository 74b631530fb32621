"""Merging what was found in an image's tiles. It needs no PyTorch."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from detector.config.model import ModelConfig
from detector.data.detections import Detections
from detector.data.masks import Size
from detector.data.tiles import Tile, Tiling


class TileResult(NamedTuple):
    tile: Tile
    detections: Detections  # in the pixels of the resized tile
    grids: np.ndarray | None  # of their masks, if the model has any


def merge_tiles(results: Iterable[TileResult], tiling: Tiling, size: Size, config: ModelConfig) -> Detections:
    """Place each tile's detections in the image of this `size`, and drop those that are cut or found twice."""
    parts = []
    for tile, found, grids in results:
        placed = found.placed_in(tile.window, tile.size)
        keep = tiling.keeps(tile, placed.boxes, *size)
        kept = placed.select(keep)
        parts.append(kept if grids is None else kept.with_masks(grids[keep], size, config.aligned_masks))
    return Detections.concatenate(parts).without_duplicates(config.nms_iou, config.agnostic_nms, config.max_detections)
