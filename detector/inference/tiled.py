"""Detecting in a large image tile by tile, and merging what the tiles find.

A box that a tile's edge cuts is dropped, since a neighbour or a coarser level sees that object whole. A coarser level
keeps only the boxes that no finer tile holds.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from detector.batch import pad_batch, round_up
from detector.data.tiles import Tiling, Window
from detector.inference.onnx_detector import Detector
from detector.model.inputs import to_original
from detector.ops import batched_nms

_TILES_AT_ONCE = 4
_EDGE = 0.015  # of a tile's side: a box that comes this close to a seam counts as cut


def detect_in_tiles(model: Detector, image: Tensor, tiling: Tiling, device: torch.device) -> dict[str, Tensor]:
    """The boxes, scores and labels of one image [3, H, W], on the CPU. Only a few tiles exist at a time."""
    height, width = image.shape[1:]
    sides = tiling.sides(height, width)
    found = []
    for finer_side, side in zip([None, *sides], sides):
        for (x1, y1, x2, y2), boxes, scores, labels in _detect_level(model, image, tiling, side, device):
            keep = _inside(boxes, [(x1, x2)], [(y1, y2)], height, width, _EDGE * side)
            if finer_side:
                # With a wider margin, so that a box which barely fits is kept by both levels rather than by neither.
                columns, rows = tiling.spans(width, finer_side), tiling.spans(height, finer_side)
                keep &= ~_inside(boxes, columns, rows, height, width, 3 * _EDGE * finer_side)
            found.append((boxes[keep], scores[keep], labels[keep]))
    boxes, scores, labels = map(torch.cat, zip(*found))
    groups = torch.zeros_like(labels) if model.config.agnostic_nms else labels
    best = batched_nms(boxes, scores, groups, model.config.nms_iou)[: model.config.max_detections]
    return {"boxes": boxes[best], "scores": scores[best], "labels": labels[best]}


def _detect_level(
    model: Detector, image: Tensor, tiling: Tiling, side: int, device: torch.device
) -> Iterator[tuple[Window, Tensor, Tensor, Tensor]]:
    """Each window of a level with its boxes in the image's pixels, their scores and their labels."""
    windows = tiling.windows(image.shape[1], image.shape[2], side)
    for first in range(0, len(windows), _TILES_AT_ONCE):
        group = windows[first : first + _TILES_AT_ONCE]
        tiles = [tiling.cut(image, window, side) for window in group]
        batch = pad_batch(tiles, [], [], round_up(tiles[0].shape[1]), round_up(tiles[0].shape[2]))
        boxes, scores, labels, counts = (tensor.cpu() for tensor in model.detect(batch.to(device)))
        corners = torch.tensor(group)
        boxes = to_original(boxes, batch.sizes.cpu(), corners[:, 2:] - corners[:, :2]) + corners[:, None, [0, 1, 0, 1]]
        for i, count in enumerate(counts.tolist()):
            yield group[i], boxes[i, :count], scores[i, :count], labels[i, :count]


def _inside(
    boxes: Tensor, columns: list[tuple[int, int]], rows: list[tuple[int, int]], height: int, width: int, margin: float
) -> Tensor:
    """Which boxes lie in a tile of the grid, `margin` away from its seams. The image's own edges are no seams."""
    inside = torch.ones(len(boxes), dtype=torch.bool)
    for axis, (spans, length) in enumerate([(columns, width), (rows, height)]):
        starts, ends = torch.tensor(spans).T
        clear_start = (boxes[:, axis, None] >= starts + margin) | (starts == 0)
        clear_end = (boxes[:, axis + 2, None] <= ends - margin) | (ends == length)
        inside &= (clear_start & clear_end).any(1)
    return inside
