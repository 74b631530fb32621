"""From the mask head's grids straight to compact masks. It needs no PyTorch, and no array of the image's size."""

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
    boxes = boxes if aligned else _torchvision_boxes(boxes, cells)
    firsts = np.floor(boxes[:, :2]).clip(0, (width, height)).astype(int).tolist()
    ends = np.ceil(boxes[:, 2:]).clip(0, (width, height)).astype(int).tolist()

    def bitmap(grid: np.ndarray, box: list[float], first: list[int], end: list[int]) -> np.ndarray:
        columns = _bilinear_weights(first[0], end[0], box[0], box[2], cells)
        rows = _bilinear_weights(first[1], end[1], box[1], box[3], cells)
        return rows @ grid @ columns.T > 0.5

    return Masks.from_bitmaps(map(bitmap, grids, boxes.tolist(), firsts, ends), firsts, size)


def _torchvision_boxes(boxes: np.ndarray, cells: int) -> np.ndarray:
    """Return where torchvision puts the grids. It gives each a border of one cell, and rounds that to whole pixels."""
    centres, reach = (boxes[:, :2] + boxes[:, 2:]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((cells + 2) / cells)
    first, end = np.trunc(centres - reach), np.trunc(centres + reach) + 1
    border = (end - first) / (cells + 2)
    return np.concatenate([first + border, end - border], axis=1)


def _bilinear_weights(first_pixel: int, end_pixel: int, start: float, end: float, cells: int) -> np.ndarray:
    """Return each cell's share [pixels, cells] in each pixel, along an axis where the grid lies from start to end."""
    in_cells = (np.arange(first_pixel, end_pixel) + 0.5 - start) * (cells / max(end - start, 1e-6))
    return np.maximum(1 - np.abs(in_cells[:, None] - (np.arange(cells) + 0.5)), 0).astype(np.float32)
