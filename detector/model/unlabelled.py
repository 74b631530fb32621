"""Learning from images in which some classes are unlabelled, so that what has no box need not be background."""

import torch
from torch import Tensor

from detector.batch import Batch
from detector.model.boxes import take
from detector.model.parts import SampledRois
from detector.ops.match import match_boxes

_DOUBT = 0.1  # from this probability of the unlabelled classes on, a box may be on one
_SAME_BOX_IOU = 0.6


def unlabelled_at(boxes: Tensor, batch: Batch) -> Tensor:
    """Tell which classes are unlabelled [B, N, K] where these boxes [B, N, 4] lie."""
    assert batch.unlabelled is not None
    return take(batch.unlabelled, _corners(boxes, batch))


def merged_into_background(logits: Tensor, unlabelled: Tensor) -> Tensor:
    """Return logits [B, R, 1 + K] whose background has the probability of the `unlabelled` classes [B, R, K] too."""
    background, classes = logits[..., :1], logits[..., 1:]
    either = torch.cat([background, classes.where(unlabelled, -torch.inf)], -1).logsumexp(-1, keepdim=True)
    return torch.cat([either, classes.where(~unlabelled, -torch.inf)], -1)


def doubtful_rois(logits: Tensor, rois: SampledRois, batch: Batch) -> Tensor:
    """Tell which RoIs [B, S] a box stage's logits take for objects of an unlabelled class."""
    probabilities = logits.detach().to(rois.boxes.dtype).softmax(-1)[..., 1:]
    return ~rois.positive & (probabilities.where(unlabelled_at(rois.boxes, batch), 0).sum(-1) >= _DOUBT)


def may_be_unlabelled(boxes: Tensor, rois: SampledRois, batch: Batch) -> Tensor:
    """Tell which of a first stage's boxes, [B, N, 4] or [N, 4], it must not learn as background [B, N].

    It knows no classes, so where any is unlabelled, only a box that the second stage has seen and ruled out is
    background. To spare all of them would leave it no background if every set lacks a class.
    """
    assert batch.unlabelled is not None
    assert rois.doubtful is not None
    nearest = match_boxes(boxes, rois.boxes, rois.valid, _SAME_BOX_IOU, _SAME_BOX_IOU, rescue=False)
    is_unsure = (nearest < 0) | rois.doubtful.gather(1, nearest.clamp(min=0))
    return is_unsure & batch.unlabelled.any(2).gather(1, _corners(boxes, batch))


def _corners(boxes: Tensor, batch: Batch) -> Tensor:
    """Return the corner of its mosaic [B, N] that holds each box's centre."""
    assert batch.seams is not None
    is_past = boxes[..., :2] + boxes[..., 2:] >= 2 * batch.seams[:, None]
    return is_past[..., 0].long() + 2 * is_past[..., 1].long()
