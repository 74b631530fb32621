"""From the mask head's grids straight to compact masks. It makes no array of the image's size."""

from typing import Any

import numpy as np

from .detections import Detections
from .masks import Masks, Size


def with_pasted_masks(found: Detections, size: Size, config: Any) -> Detections:
    """Paste the head's grids, if there are any. Until now they have moved with their boxes, and so stayed sharp."""
    if not isinstance(found.masks, np.ndarray):
        return found
    return found.with_columns(masks=paste_masks(found.masks, found.boxes, size, config.aligned_masks))


def paste_masks(grids: np.ndarray, boxes: np.ndarray, size: Size, aligned: bool) -> Masks:
    """Stretch probabilities [N, M, M] over their boxes, and keep the pixels above 0.5.

    These are the pixels at which the model's own dense `masks` are above 0.5. `aligned` is `model.aligned_masks`.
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
