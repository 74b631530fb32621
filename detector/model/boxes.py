"""Box arithmetic, never below fp32. Boxes are [..., 4] as x1, y1, x2, y2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

ANCHOR_DELTA_WEIGHTS = (1.0, 1.0)
_MAX_LOG_GROWTH = math.log(1000 / 16)
_EMPTY_AREA = 1e-6  # keeps empty slots from dividing by zero


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4]
    valid: Tensor  # [B, R]: which slots hold a box
    scores: Tensor | None = None  # [B, R] from 0 to 1, if the first stage's are to enter the final scores
    depths: Tensor | None = None  # [B, R] from 0 to 1, in inference: how near each came to being cut off by a cap


def sizes_of(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """Return the deltas that move `references` onto `boxes`. `weights` scale those of the centre and of the size."""
    sizes, reference_sizes = sizes_of(boxes), sizes_of(references)
    centres, reference_centres = boxes[..., :2] + 0.5 * sizes, references[..., :2] + 0.5 * reference_sizes
    centre_deltas = weights[0] * (centres - reference_centres) / reference_sizes
    size_deltas = weights[1] * (sizes / reference_sizes).log()
    return torch.cat([centre_deltas, size_deltas], -1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """Return `references` moved by `deltas`. This undoes `encode`."""
    deltas, sizes = deltas.to(references.dtype), sizes_of(references)
    centres = deltas[..., :2] / weights[0] * sizes + (references[..., :2] + 0.5 * sizes)
    half_sizes = 0.5 * (deltas[..., 2:] / weights[1]).clamp(max=_MAX_LOG_GROWTH).exp() * sizes
    return torch.cat([centres - half_sizes, centres + half_sizes], -1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip boxes [B, *, *, 4] to their images, whose sizes [B, 2] are width and height."""
    return boxes.clamp(min=0).minimum(image_sizes.repeat(1, 2)[:, None, None])


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Pick rows, such as boxes, by index: [..., N, 4] at [..., S] gives [..., S, 4]."""
    return rows.gather(-2, index[..., None].expand(*index.shape, rows.shape[-1]))


def paired_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the IoU of each box with the other one in its place."""
    intersection, union = _intersection_and_union(boxes, others)
    return intersection / union


def giou_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return one minus the generalised IoU of each pair. Unlike the IoU, it has a gradient where they do not meet."""
    intersection, union = _intersection_and_union(boxes, gt_boxes)
    hull = _area(boxes[..., :2].minimum(gt_boxes[..., :2]), boxes[..., 2:].maximum(gt_boxes[..., 2:])) + _EMPTY_AREA
    return 2 - intersection / union - union / hull


def _intersection_and_union(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    intersection = _area(boxes[..., :2].maximum(others[..., :2]), boxes[..., 2:].minimum(others[..., 2:]))
    areas = _area(boxes[..., :2], boxes[..., 2:]) + _area(others[..., :2], others[..., 2:])
    return intersection, areas - intersection + _EMPTY_AREA


def _area(starts: Tensor, ends: Tensor) -> Tensor:
    width, height = (ends - starts).clamp(min=0).unbind(-1)  # the backward of `prod` would wait for the device
    return width * height
