"""The IoU of rotated boxes. S sets of N boxes and M others."""

import math

import torch
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import check_floats, check_shape
from detector.ops.backend.launch import launch
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import wide_dtype

_OP = "box_iou_rotated"


@public_op
def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """torchvision's `box_iou` with `fmt="cxcywhr"`: [..., N, M] for [..., N, 5] and [..., M, 5], never below fp32.

    A box is its centre, width, height, and degrees counter-clockwise. One that is not finite or has no area gives 0.
    """
    return _checked(boxes1, boxes2)


@torch.jit.ignore
def _checked(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    sets = boxes1.shape[:-2]
    check_shape(_OP, "boxes1", boxes1, *sets, "N", 5)
    check_shape(_OP, "boxes2", boxes2, *sets, "M", 5)
    check_floats(_OP, boxes1=boxes1, boxes2=boxes2)
    dtype = torch.promote_types(boxes1.dtype, boxes2.dtype)
    return _operator(boxes1.detach().to(dtype), boxes2.detach().to(dtype))


def _forward(boxes: Tensor, others: Tensor) -> Tensor:
    ious = _empty_result(boxes, others)
    sizes = {"sets": math.prod(ious.shape[:-2]), "rows": ious.shape[-2], "columns": ious.shape[-1]}
    fields = {"boxes": boxes.contiguous(), "others": others.contiguous(), "ious": ious}
    launch(_OP, "forward", boxes, fields | sizes, ious.numel())
    return ious


def _empty_result(boxes: Tensor, others: Tensor) -> Tensor:
    return boxes.new_empty(*boxes.shape[:-1], others.shape[-2], dtype=wide_dtype(boxes.dtype))


_operator = Operator(_OP, _OP, _forward, _empty_result, reference.box_iou_rotated)
