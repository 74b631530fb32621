"""Task-aligned assignment (TOOD): each object goes to the cells that already both score and place it best."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detector.batch import Batch
from detector.model.boxes import ANCHOR_DELTA_WEIGHTS, decode, paired_iou, take

_RADIUS = 2  # candidates lie within this many cells of an object's centre, so memory does not grow with the image
_CELLS_PER_OBJECT = 9
_IOU_POWER = 6  # the alignment is the score times the IoU to this power
_TINY = 1e-30


class Grid(NamedTuple):
    rows: int
    columns: int
    stride: int


class Assignment(NamedTuple):
    """[B, G, cells per object] each."""

    cells: Tensor  # indices into all levels' cells
    targets: Tensor  # the score to learn, which also weighs the box loss; 0 in an unused slot


@torch.no_grad()
def assign(predictions: Tensor, anchors: Tensor, grids: Sequence[Grid], batch: Batch) -> Assignment:
    """Choose each object's cells. `predictions` [B, N, 5] are a logit and four deltas for the `anchors` [N, 4]."""
    cells, usable = _candidates(grids, batch.gt_boxes)
    usable = usable & (batch.gt_labels > 0)[..., None]
    predicted = take(predictions, cells.flatten(1)).unflatten(1, cells.shape[1:])
    ious = paired_iou(decode(predicted[..., 1:], anchors[cells], ANCHOR_DELTA_WEIGHTS), batch.gt_boxes[:, :, None])
    alignment = (predicted[..., 0].sigmoid() * ious**_IOU_POWER).clamp(min=_TINY).where(usable, 0)
    alignment, best = alignment.topk(_CELLS_PER_OBJECT)
    cells, ious = cells.gather(2, best), ious.gather(2, best).where(alignment > 0, -1)

    # A cell that several objects chose goes to the one that its box overlaps most.
    unclaimed = torch.zeros_like(predictions[..., 0])
    highest_ious = unclaimed.scatter_reduce(1, cells.flatten(1), ious.flatten(1), "amax")
    won = ious >= highest_ious.gather(1, cells.flatten(1)).view_as(ious)
    alignment, ious = alignment.where(won, 0), ious.where(won, 0)

    # An object's best cell learns to score the best IoU, and its other cells less.
    relative = alignment / alignment.amax(2, keepdim=True).clamp(min=_TINY)
    return Assignment(cells, relative * ious.amax(2, keepdim=True))


def _candidates(grids: Sequence[Grid], boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cells [B, G, C] around each box's centre on all levels, and which of them may predict it."""
    steps = torch.arange(-_RADIUS, _RADIUS + 1, device=boxes.device)
    starts, ends = boxes[..., :2, None], boxes[..., 2:, None]  # [B, G, x and y, 1]
    cells, usable, first_cell = [], [], 0
    for grid in grids:
        places = ((starts + ends) / (2 * grid.stride)).long() + steps
        centres = (places + 0.5) * grid.stride
        inside = (centres > starts) & (centres < ends)
        if first_cell == 0:  # an object smaller than a cell may hold no centre
            inside = inside | (steps == 0)
        x, y = places[:, :, 0, None, :], places[:, :, 1, :, None]
        on_map = (x >= 0) & (x < grid.columns) & (y >= 0) & (y < grid.rows)
        cells.append((first_cell + y * grid.columns + x).where(on_map, 0).flatten(2))
        usable.append((on_map & inside[:, :, 0, None, :] & inside[:, :, 1, :, None]).flatten(2))
        first_cell += grid.rows * grid.columns
    return torch.cat(cells, 2), torch.cat(usable, 2)
