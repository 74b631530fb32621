"""Matching anchors or proposals to ground truth. B images, N boxes, G ground truths."""

import torch
from torch import Tensor

from detector.ops import reference as _reference
from detector.ops.backend.launch import has_kernel, launch
from detector.ops.tensors import aligned_boxes, check_device, check_floats, check_shape, wide_dtype


def match_boxes(boxes: Tensor, gt_boxes: Tensor, gt_valid: Tensor, low: float, high: float, rescue: bool) -> Tensor:
    """[B, N]: a box's best ground truth from an IoU of `high` up, BACKGROUND below `low`, and IGNORED between.

    `boxes` is [B, N, 4], or [N, 4] for all images. With `rescue`, the best boxes of a ground truth always match.
    """
    check_shape("match_boxes", "gt_boxes", gt_boxes, "B", "G", 4)
    check_shape("match_boxes", "gt_valid", gt_valid, *gt_boxes.shape[:2])
    check_shape("match_boxes", "boxes", boxes, *gt_boxes.shape[: boxes.dim() == 3], "N", 4)
    check_floats("match_boxes", boxes=boxes, gt_boxes=gt_boxes)
    check_device("match_boxes", boxes=boxes, gt_valid=gt_valid)
    dtype = torch.promote_types(boxes.dtype, gt_boxes.dtype)
    run = _match if has_kernel("match", boxes.device.type, dtype) else _reference.match_boxes
    return run(boxes.detach().to(dtype), gt_boxes.detach().to(dtype), gt_valid.bool(), low, high, rescue)


@torch.library.custom_op("detector::match_boxes", mutates_args=())
def _match(boxes: Tensor, gt_boxes: Tensor, gt_valid: Tensor, low: float, high: float, rescue: bool) -> Tensor:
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


@_match.register_fake
def _empty_result(boxes: Tensor, gt_boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(gt_boxes.shape[0], boxes.shape[-2], dtype=torch.int64)
