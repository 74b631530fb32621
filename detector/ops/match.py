"""Matching anchors or proposals to ground truth. B images, N boxes, G ground truths."""

import torch
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import check_device, check_floats, check_shape
from detector.ops.backend.launch import launch
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import aligned_boxes, wide_dtype


@public_op
def match_boxes(boxes: Tensor, gt_boxes: Tensor, gt_valid: Tensor, low: float, high: float, rescue: bool) -> Tensor:
    """[B, N]: a box's best ground truth from an IoU of `high` up, BACKGROUND below `low`, and IGNORED between.

    `boxes` is [B, N, 4], or [N, 4] for all images. With `rescue`, the best boxes of a ground truth always match.
    """
    check_shape("match_boxes", "gt_boxes", gt_boxes, "B", "G", 4)
    check_shape("match_boxes", "gt_valid", gt_valid, *gt_boxes.shape[:2])
    batch = gt_boxes.shape[:1] if boxes.dim() == 3 else ()
    check_shape("match_boxes", "boxes", boxes, *batch, "N", 4)
    check_floats("match_boxes", boxes=boxes, gt_boxes=gt_boxes)
    check_device("match_boxes", boxes=boxes, gt_valid=gt_valid)
    dtype = torch.promote_types(boxes.dtype, gt_boxes.dtype)
    return _operator(boxes.detach().to(dtype), gt_boxes.detach().to(dtype), gt_valid.bool(), low, high, rescue)


def _forward(boxes: Tensor, gt_boxes: Tensor, gt_valid: Tensor, low: float, high: float, rescue: bool) -> Tensor:
    matches = _empty_result(boxes, gt_boxes)
    fields = {
        "boxes": aligned_boxes(boxes),
        "gt_boxes": aligned_boxes(gt_boxes),
        "gt_valid": gt_valid.contiguous(),
        "gt_best": boxes.new_zeros(gt_valid.shape, dtype=wide_dtype(boxes.dtype)) if rescue else None,
        "matches": matches,
        "batch": matches.shape[0],
        "box_count": matches.shape[1],
        "boxes_per_image": matches.shape[1] if boxes.dim() == 3 else 0,
        "gt_count": gt_valid.shape[1],
        "low": low,
        "high": high,
    }
    if rescue:
        launch("match", "best", boxes, fields, matches.numel())
    launch("match", "assign", boxes, fields, matches.numel())
    return matches


def _empty_result(boxes: Tensor, gt_boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(gt_boxes.shape[0], boxes.shape[-2], dtype=torch.int64)


_operator = Operator("match_boxes", "match", _forward, _empty_result, reference.match_boxes)
