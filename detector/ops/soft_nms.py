"""Soft-NMS, which lowers the scores of overlapping boxes where NMS drops them. N boxes."""

import torch
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import check_floats, check_shape
from detector.ops.backend.launch import launch
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import wide_dtype


@public_op
def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
) -> tuple[Tensor, Tensor]:
    """Return the indices of the kept boxes and their new scores, best first.

    Each kept box multiplies the scores of those not yet taken: by `exp(-IoU² / sigma)` with "gaussian", and where
    IoU reaches `iou_threshold` by `1 - IoU` with "linear" or by 0 with "naive". Any that are then below `min_score`
    are dropped. The steps are serial, so they run on the CPU whatever the tensors' device, and never below fp32.
    """
    return _kept_with_scores(boxes, scores, iou_threshold, sigma, min_score, method)


@torch.jit.ignore
def _kept_with_scores(
    boxes: Tensor, scores: Tensor, threshold: float, sigma: float, min_score: float, method: str
) -> tuple[Tensor, Tensor]:
    op = "soft_nms"
    if method not in reference.SOFT_NMS_METHODS:
        raise ValueError(f"{op}: method must be one of {', '.join(reference.SOFT_NMS_METHODS)}, not {method!r}")
    if method == "gaussian" and not sigma > 0:
        raise ValueError(f"{op}: sigma must be positive, not {sigma}")
    if boxes.shape == (0,):  # as torch.tensor([]) makes it
        boxes = boxes.view(0, 4)
    check_shape(op, "boxes", boxes, "N", 4)
    check_shape(op, "scores", scores, boxes.shape[0])
    check_floats(op, boxes=boxes, scores=scores)
    dtype = wide_dtype(torch.promote_types(boxes.dtype, scores.dtype))
    on_host = boxes.detach().to("cpu", dtype), scores.detach().to("cpu", dtype)
    order, lowered = _operator(*on_host, threshold, sigma, min_score, method)
    kept = order.masked_select(order >= 0)
    return kept.to(boxes.device), lowered.index_select(0, kept).to(scores.device, scores.dtype)


def _forward(
    boxes: Tensor, scores: Tensor, threshold: float, sigma: float, min_score: float, method: str
) -> tuple[Tensor, Tensor]:
    order, lowered = _empty_results(boxes, scores)
    fields = {
        "boxes": boxes.contiguous(),
        "scores": lowered.copy_(scores),
        "order": order.fill_(-1),
        "length": len(boxes),
        "method": reference.SOFT_NMS_METHODS.index(method),
        "threshold": threshold,
        "sigma": sigma,
        "min_score": min_score,
    }
    launch("soft_nms", "greedy", boxes, fields)
    return order, lowered


def _empty_results(boxes: Tensor, scores: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    order = scores.new_empty(scores.shape, dtype=torch.int64)
    return order, scores.new_empty(scores.shape, dtype=wide_dtype(boxes.dtype))


_operator = Operator("soft_nms", "soft_nms", _forward, _empty_results, reference.soft_nms)
