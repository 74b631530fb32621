"""From images to their detections: the one path of photos, tiles and masks, whatever runs the network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .counting import counted
from .detections import Detections
from .masks import Masks, Size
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


def with_pasted_masks(found: Detections, size: Size, config: Any) -> Detections:
    """Paste the head's grids, if there are any. Until now they have moved with their boxes, and so stayed sharp."""
    if not isinstance(found.masks, np.ndarray):
        return found
    return found.with_columns(masks=paste_masks(found.masks, found.boxes, size, config.aligned_masks))


def paste_masks(grids: np.ndarray, boxes: np.ndarray, size: Size, aligned: bool) -> Masks:
    """Stretch probabilities [N, M, M] over their boxes, and keep the pixels above 0.5.

    These are the pixels at which the model's own dense `masks` are above 0.5. `aligned` is `model.aligned_masks`.
    No array of the image's size is made.
    """
    cells, (height, width) = grids.shape[-1], size
    boxes = np.nan_to_num(boxes, nan=0, posinf=0, neginf=0)
    boxes = grid_places(boxes, cells, aligned)
    firsts = np.floor(boxes[:, :2]).clip(0, (width, height)).astype(int).tolist()
    ends = np.ceil(boxes[:, 2:]).clip(0, (width, height)).astype(int).tolist()

    def bitmap(grid: np.ndarray, box: np.ndarray, first: list[int], end: list[int]) -> np.ndarray:
        columns, rows = (
            bilinear_weights(np.arange(first[axis], end[axis]), np.arange(cells), *box[axis::2]).astype(np.float32)
            for axis in (0, 1)
        )
        return rows @ grid @ columns.T > 0.5

    return Masks.from_bitmaps(map(bitmap, grids, boxes.astype(float), firsts, ends), firsts, size)


def grid_places(boxes: Any, cells: int, aligned: bool, library: Any = np) -> Any:
    """Return where the grids lie. torchvision gives each a border of one cell, and rounds that to whole pixels.

    `library` is NumPy, or PyTorch for the model's own dense masks.
    """
    if aligned:
        return boxes
    centres, reach = (boxes[:, :2] + boxes[:, 2:]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((cells + 2) / cells)
    first, end = library.trunc(centres - reach), library.trunc(centres + reach) + 1
    border = (end - first) / (cells + 2)
    return library.concatenate([first + border, end - border], axis=1)


def bilinear_weights(pixels: Any, cells: Any, start: Any, end: Any) -> Any:
    """Return each cell's share [..., P, M] in each pixel, along an axis where the grid lies from `start` to `end`.

    `pixels` [P] and `cells` [M] are their numbers, as arrays or as tensors. The shares fade to 0 outside the grid.
    """
    in_cells = (pixels + 0.5 - start) * (len(cells) / (end - start).clip(min=1e-6))
    return (1 - abs(in_cells[..., None] - (cells + 0.5))).clip(min=0)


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
