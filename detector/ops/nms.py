"""Non-maximum suppression. S lists of N boxes."""

import math

import torch
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import check_device, check_floats, check_shape
from detector.ops.backend.cuda import BLOCK
from detector.ops.backend.launch import launch
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import aligned_boxes, cast, exact_threshold

_TILE, _STRIP = 64, 8192  # as in nms.h


@public_op
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision's `nms`: the indices of the kept boxes, by falling score. IoU is never computed below fp32."""
    return _kept_indices("nms", boxes, 4, scores, None, iou_threshold)


@public_op
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each value of `idxs`. The classes are compared, not added to the boxes, so no precision is lost."""
    return _kept_indices("batched_nms", boxes, 4, scores, idxs, iou_threshold)


@public_op
def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None) -> Tensor:
    """`nms` of boxes [N, 5] as `box_iou_rotated` takes them, and with `idxs` within each of its values."""
    return _kept_indices("nms_rotated", boxes, 5, scores, idxs, iou_threshold)


@torch.jit.ignore
def _kept_indices(op: str, boxes: Tensor, width: int, scores: Tensor, idxs: Tensor | None, threshold: float) -> Tensor:
    if boxes.shape == (0,):  # as torch.tensor([]) makes it
        return boxes.new_empty(0, dtype=torch.int64)
    check_shape(op, "boxes", boxes, "N", width)
    check_shape(op, "scores", scores, boxes.shape[0])
    check_shape(op, "idxs", idxs, boxes.shape[0])
    check_floats(op, boxes=boxes, scores=scores)
    check_device(op, boxes=boxes, idxs=idxs)
    order = scores.argsort(descending=True, stable=True)
    count, boxes = order.shape[0], boxes.detach()
    if idxs is None:
        return order.masked_select(_operator(boxes.index_select(0, order)[None], None, None, threshold, count))
    classes = idxs if idxs.is_floating_point() else idxs.long()
    groups, by_group = classes.take(order).sort(stable=True)
    if groups.is_floating_point():
        groups = torch.searchsorted(groups, groups)  # an integer for each: where its class begins
    keep = _operator(boxes.index_select(0, order.take(by_group))[None], None, groups[None], threshold, count)[0]
    return order.masked_select(keep.scatter(0, by_group, keep))


@public_op
def keep_mask(boxes: Tensor, valid: Tensor | None, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    """NMS with a result of fixed size: [S, N] bool for boxes [S, N, 4] or rotated ones, best first. See nms.h."""
    check_shape("nms", "boxes", boxes, "S", "N", 5 if boxes.shape[-1:] == (5,) else 4)
    check_shape("nms", "valid", valid, *boxes.shape[:2])
    check_shape("nms", "groups", groups, *boxes.shape[:2])
    check_floats("nms", boxes=boxes)
    check_device("nms", boxes=boxes, valid=valid, groups=groups)
    return _operator(boxes.detach(), cast(valid, torch.bool), cast(groups, torch.int64), threshold, limit)


def _forward(boxes: Tensor, valid: Tensor | None, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    lists, length, kind = boxes.shape[0], boxes.shape[1], "_rotated" if boxes.shape[2] == 5 else ""
    keep = boxes.new_zeros((lists, length), dtype=torch.bool)
    fields = {
        "boxes": aligned_boxes(boxes),
        "valid": None if valid is None else valid.contiguous(),
        "groups": None if groups is None else groups.contiguous(),
        "keep": keep,
        "lists": lists,
        "length": length,
        "limit": limit,
        "threshold": exact_threshold(threshold, boxes.dtype),
    }
    if not boxes.is_cuda:
        launch("nms", f"greedy{kind}", boxes, fields)
        return keep
    longest = min(length, _STRIP)
    fields["overlaps"] = boxes.new_empty(lists, math.ceil(longest / _TILE), longest, dtype=torch.int64)
    if length > _STRIP:
        fields |= {"dropped": torch.zeros_like(keep), "taken": boxes.new_zeros(lists, dtype=torch.int64)}
    for first in range(0, length, _STRIP):
        strip = min(_STRIP, length - first)
        sweepers = math.ceil(strip / _TILE) if groups is not None and limit >= length else 1
        fields |= {"first": first, "strip": strip, "sweepers": sweepers}
        blocks = math.ceil((first + strip) / _TILE) * math.ceil(strip / BLOCK)
        launch("nms", f"compare{kind}", boxes, fields, lists * blocks * BLOCK)
        launch("nms", "sweep", boxes, fields, lists * sweepers * BLOCK)
    return keep


def _empty_result(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(boxes.shape[:2], dtype=torch.bool)


_operator = Operator("nms", "nms", _forward, _empty_result, reference.keep_mask)
