"""Non-maximum suppression. S lists of N boxes."""

import numpy as np
import torch
from torch import Tensor

from detector.ops import reference as _reference
from detector.ops.backend.cuda import BLOCK
from detector.ops.backend.launch import has_kernel, launch, uses_cuda
from detector.ops.tensors import aligned_boxes, check_device, check_floats, check_shape

_TILE = 64  # as in nms.h


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision's `nms`: the indices of the kept boxes, by falling score. IoU is never computed below fp32."""
    order = _by_score("nms", boxes, scores)
    return order[keep_mask(boxes[order][None], None, None, iou_threshold, order.shape[0])[0]]


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each value of `idxs`. The classes are compared, not added to the boxes, so no precision is lost."""
    order = _by_score("batched_nms", boxes, scores)
    check_shape("batched_nms", "idxs", idxs, boxes.shape[0])
    check_device("batched_nms", boxes=boxes, idxs=idxs)
    classes = idxs.unique(return_inverse=True)[1] if idxs.is_floating_point() else idxs.long()
    groups, grouped = classes[order].sort(stable=True)
    keep = keep_mask(boxes[order[grouped]][None], None, groups[None], iou_threshold, order.shape[0])[0]
    return order[torch.empty_like(keep).scatter_(0, grouped, keep)]


def keep_mask(boxes: Tensor, valid: Tensor | None, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    """NMS with a result of fixed size: [S, N] bool for [S, N, 4] boxes, best first. nms.h explains the rest."""
    check_shape("nms", "boxes", boxes, "S", "N", 4)
    check_floats("nms", boxes=boxes)
    check_device("nms", boxes=boxes, valid=valid, groups=groups)
    for name, tensor in (("valid", valid), ("groups", groups)):
        if tensor is not None:
            check_shape("nms", name, tensor, *boxes.shape[:2])
    valid, groups = None if valid is None else valid.bool(), None if groups is None else groups.long()
    run = _keep_mask if has_kernel("nms", boxes.device.type, boxes.dtype) else _reference.keep_mask
    return run(boxes.detach(), valid, groups, threshold, limit)


def _by_score(op: str, boxes: Tensor, scores: Tensor) -> Tensor:
    check_shape(op, "boxes", boxes, "N", 4)
    check_shape(op, "scores", scores, boxes.shape[0])
    check_floats(op, boxes=boxes, scores=scores)
    return scores.argsort(descending=True, stable=True)


@torch.library.custom_op("detector::nms", mutates_args=())
def _keep_mask(boxes: Tensor, valid: Tensor | None, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    lists, length = boxes.shape[:2]
    keep = boxes.new_zeros(lists, length, dtype=torch.bool)
    fields = {
        "boxes": aligned_boxes(boxes),
        "valid": None if valid is None else valid.contiguous(),
        "groups": None if groups is None else groups.contiguous(),
        "keep": keep,
        "lists": lists,
        "length": length,
        "limit": limit,
        "threshold": threshold if boxes.dtype == torch.float64 else _round_down_to_fp32(threshold),
    }
    if uses_cuda(boxes):
        tiles, spans = -(-length // _TILE), -(-length // BLOCK)
        fields["overlaps"] = boxes.new_empty(lists, tiles, length, dtype=torch.int64)
        fields["kept_bits"] = boxes.new_empty(lists, tiles, dtype=torch.int64)
        launch("nms", "compare", boxes, fields, lists * tiles * spans * BLOCK)
        launch("nms", "sweep", boxes, fields, lists * BLOCK)
    else:
        launch("nms", "greedy", boxes, fields)
    return keep


_keep_mask.register_fake(lambda boxes, *_: boxes.new_empty(boxes.shape[:2], dtype=torch.bool))


def _round_down_to_fp32(threshold: float) -> float:
    """An fp32 IoU is above the result exactly when it is above the threshold itself."""
    rounded = np.float32(threshold)
    return float(np.nextafter(rounded, np.float32("-inf")) if float(rounded) > threshold else rounded)
