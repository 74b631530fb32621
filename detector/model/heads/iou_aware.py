"""`model.iou_aware`: a loose box learns a lower score, so NMS keeps the tight one."""

from torch import Tensor

from detector.model.boxes import paired_iou

_IOU_OF_SCORE_0, _IOU_OF_SCORE_1 = 0.4, 0.9
_LOSS_WEIGHT = 2.0
_ODDS_FACTOR = 2.5  # takes 0.29 to 0.5


def iou_aware_loss(logits: Tensor, labels: Tensor, boxes: Tensor, gt_boxes: Tensor, valid: Tensor) -> Tensor:
    """Return the summed cross-entropy with soft labels, which a box's IoU splits between its class and the background.

    `logits` are [B, R, 1 + K], and `boxes` [B, R, 4] are those after regression.
    """
    ious = paired_iou(boxes, gt_boxes)
    quality = ((ious - _IOU_OF_SCORE_0) / (_IOU_OF_SCORE_1 - _IOU_OF_SCORE_0)).clamp(0, 1).where(labels > 0, 0)
    log_probabilities = logits.log_softmax(-1)
    of_class, of_background = log_probabilities.gather(2, labels[..., None])[..., 0], log_probabilities[..., 0]
    return -_LOSS_WEIGHT * (quality * of_class + (1 - quality) * of_background).where(valid, 0).sum()


def calibrated(scores: Tensor) -> Tensor:
    """Raise the scores and keep their order. Soft labels put the best F1 near 0.3, whereas people cut at 0.5."""
    return _ODDS_FACTOR * scores / (1 + (_ODDS_FACTOR - 1) * scores)
