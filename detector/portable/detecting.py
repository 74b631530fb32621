"""From images to their detections: the one path of photos, tiles and masks, whatever runs the network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .counting import counted
from .detections import Detections
from .pasting import with_pasted_masks
from .pixels import resize_bilinear
from .tiles import Tile, Tiling

# Detects in a batch of images [H, W, 3]. If its second argument is true, they are tiles that need no resizing.
Network = Callable[[Sequence[Any], bool], list[Detections]]

_TILES_PER_BATCH = 4


def detect(
    images: Sequence[tuple[Any, int]], network: Network, config: Any, score: float, may_pass_cap: bool
) -> list[Detections]:
    """Detect in a batch. Each image is its pixels [H, W, 3], and the factor by which its full size is larger.

    Tiles need uint8 arrays. With `may_pass_cap`, merging them keeps all from `score` up, whatever `max_detections` is.
    """
    if tiling := Tiling.of(config):
        merged = [_detect_in_tiles(pixels, network, tiling, config) for pixels, _ in images]
        found = [_capped(one, config.max_detections, score, may_pass_cap) for one in merged]
    else:
        found = network([pixels for pixels, _ in images], False)
    return [
        with_pasted_masks(one.scaled(factor), (pixels.shape[0] * factor, pixels.shape[1] * factor), config)
        for one, (pixels, factor) in zip(found, images, strict=True)
    ]


def tile_pixels(pixels: np.ndarray, tile: Tile) -> np.ndarray:
    """Return the resized tile of an image [H, W, 3]."""
    x1, y1, x2, y2 = tile.window
    return resize_bilinear(pixels[y1:y2, x1:x2], *tile.size, tile.antialias)


def _detect_in_tiles(pixels: np.ndarray, network: Network, tiling: Tiling, config: Any) -> Detections:
    """Place each tile's detections in the image, and drop those that are cut or found twice."""
    size, parts = (pixels.shape[0], pixels.shape[1]), []
    for tiles in _batches_of_tiles(tiling, *size):
        for tile, found in zip(tiles, network([tile_pixels(pixels, tile) for tile in tiles], True), strict=True):
            placed = found.placed_in(tile.window, tile.size, size)
            parts.append(placed.select(tiling.keeps(tile, placed.boxes, *size)))
    return Detections.concatenate(parts).without_duplicates(config.nms_iou, config.agnostic_nms)


def _capped(found: Detections, cap: int, score: float, may_pass_cap: bool) -> Detections:
    count = counted(found, score).sum()
    if may_pass_cap or count <= cap:
        return found.select(slice(max(cap, count)))
    return replace(found.select(slice(cap)), caps=found.caps | {"max_detections"})


def _batches_of_tiles(tiling: Tiling, height: int, width: int) -> Iterator[list[Tile]]:
    for level in tiling.levels(height, width):
        yield from (level[first : first + _TILES_PER_BATCH] for first in range(0, len(level), _TILES_PER_BATCH))
