"""How much each loss weighs, and the losses that PyTorch lacks."""

import torch
from torch import Tensor
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.model.boxes import paired_iou

_IOU_OF_SCORE_0, _IOU_OF_SCORE_1 = 0.4, 0.9


def weighted(losses: dict[str, Tensor], config: ModelConfig, stage: int = 0) -> dict[str, Tensor]:
    """Return the losses of one of our parts times their weights. Each `stage` of a cascade weighs half the last."""
    weights = {
        "loss_objectness": 1,
        "loss_rpn_box_reg": 2 if config.first_stage == "dense" else 1,
        "loss_classifier": (2 if config.iou_aware else 1) / 2**stage,
        "loss_box_reg": (2 if config.box_loss == "giou" else 1) / 2**stage,
        "loss_mask": 1,
        "loss_keypoint": 1,
        "loss_rotated": 3,
    }
    return {name: loss if weights[name] == 1 else weights[name] * loss for name, loss in losses.items()}


def regression_loss(pred_deltas: Tensor, gt_deltas: Tensor, positive: Tensor, kind: str) -> Tensor:
    """Return the box loss, summed over the positive samples. The others' targets may be NaN."""
    errors = (pred_deltas.to(gt_deltas.dtype) - gt_deltas).where(positive[..., None], 0)
    if kind == "smooth_l1":
        return functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=1 / 9, reduction="sum")
    return errors.abs().sum()


def iou_aware_loss(logits: Tensor, labels: Tensor, boxes: Tensor, gt_boxes: Tensor, valid: Tensor) -> Tensor:
    """Return the summed cross-entropy with soft labels, which a box's IoU splits between its class and the background.

    A loose box then learns a lower score, so NMS keeps the tight one.
    `logits` are [B, R, 1 + K], and `boxes` [B, R, 4] are those after regression.
    """
    ious = paired_iou(boxes, gt_boxes)
    quality = ((ious - _IOU_OF_SCORE_0) / (_IOU_OF_SCORE_1 - _IOU_OF_SCORE_0)).clamp(0, 1).where(labels > 0, 0)
    log_probabilities = logits.log_softmax(-1)
    of_class, of_background = log_probabilities.gather(2, labels[..., None])[..., 0], log_probabilities[..., 0]
    return -(quality * of_class + (1 - quality) * of_background).where(valid, 0).sum()
