"""Post-processing: choosing the proposals and the detections, by top-k and NMS with results of fixed size."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.model.boxes import ANCHOR_DELTA_WEIGHTS, Proposals, clip, decode, paired_iou, sizes_of, take
from detector.model.sampling import at_most
from detector.ops.box_iou_rotated import box_iou_rotated
from detector.ops.dispatch import is_exporting
from detector.ops.nms import keep_mask

_MIN_PROPOSAL_SIZE = 1e-3
_MIN_DETECTION_SIZE = 1e-2
_AGNOSTIC_CANDIDATES = 3000
_LEAST_WEIGHT = 1e-30  # an empty slot has no voters
_SAME_OBJECT_IOU = 0.5
_DETECTIONS_AT_A_TIME = 256  # where each is compared with every proposal


class PaddedDetections(NamedTuple):
    """Each image's detections, the best first. Its slots from `counts` on are empty."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D], from 1
    counts: Tensor  # [B]
    columns: dict[str, Tensor] = {}  # noqa: RUF012  # [B, D, ...]: what the heads say of each detection

    @property
    def valid(self) -> Tensor:
        """Which slots [B, D] hold a detection."""
        return torch.arange(self.scores.shape[1], device=self.scores.device) < self.counts[:, None]

    def per_image(self) -> list[dict[str, Tensor]]:
        """Return each image's boxes, scores, labels and columns without the empty slots. Waits for the device."""
        columns = {"boxes": self.boxes, "scores": self.scores, "labels": self.labels, **self.columns}
        counts = enumerate(self.counts.tolist())
        return [{name: column[image, :count] for name, column in columns.items()} for image, count in counts]


def select_proposals(
    predictions: list[Tensor], anchors: Tensor, image_sizes: Tensor, config: ModelConfig, training: bool
) -> tuple[Proposals, Tensor]:
    """Return the best boxes after NMS within each level, and their logits. `predictions` are for `anchors` [N, 4]."""
    candidates = config.train_candidates if training else config.test_candidates
    proposals = config.train_proposals if training else config.test_proposals
    # An exported file takes images of any size, so it cannot count on the finest level being small.
    slots = candidates if is_exporting() else at_most(candidates, predictions[0].shape[1])
    level_logits, level_index, first = [], [], 0
    for level in predictions:
        # A level with fewer anchors than slots is filled up with -inf.
        padded = functional.pad(level[..., 0].to(anchors.dtype), (0, slots), value=-torch.inf)
        best, index = padded.topk(slots)
        level_logits.append(best)
        level_index.append(index + first)
        first += level.shape[1]
    logits = torch.stack(level_logits, 1)  # [B, L, slots]
    index = torch.cat(level_index, 1).clamp(max=first - 1)

    deltas = take(torch.cat(predictions, 1)[..., 1:], index)
    boxes = decode(deltas, anchors[index], ANCHOR_DELTA_WEIGHTS)
    boxes = clip(boxes.view(*logits.shape, 4), image_sizes)
    valid = (logits > -torch.inf) & (sizes_of(boxes) >= _MIN_PROPOSAL_SIZE).all(-1)
    keep = keep_mask(boxes.flatten(0, 1), valid.flatten(0, 1), None, config.rpn_nms_iou, proposals)
    logits = logits.where(keep.view_as(logits), -torch.inf).flatten(1)
    best, index = logits.topk(at_most(proposals, logits.shape[1]))
    chosen = Proposals(take(boxes.flatten(1, 2), index), best > -torch.inf)
    if training:
        return chosen, best
    among_candidates, among_proposals = index % slots, torch.arange(index.shape[1], device=index.device)
    return chosen._replace(depths=torch.maximum(among_candidates / candidates, among_proposals / proposals)), best


def joined_candidates(scores: Tensor, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Join the scores [2B, K, R] and boxes [2B, K, R, 4] of each image and its mirror image into one list of 2R."""
    x1, y1, x2, y2 = boxes[1::2].unbind(-1)
    widths = sizes[:, 0, None, None]
    mirrored_back = torch.stack([widths - x2, y1, widths - x1, y2], -1)
    return torch.cat([scores[::2], scores[1::2]], 2), torch.cat([boxes[::2], mirrored_back], 2)


def select_detections(
    scores: Tensor,
    boxes: Tensor,
    image_sizes: Tensor,
    config: ModelConfig,
    wanted: Tensor | None = None,
    rotated: Tensor | None = None,
) -> PaddedDetections:
    """Return the best of scores [B, K, R] and boxes [B, K, R, 4], after NMS within each class or across them.

    A class that is not `wanted` [K] takes no slot. It still takes part in NMS, or its objects would get another class.
    With the proposals' `rotated` boxes [B, R, 5], NMS and voting go by their overlaps.
    """
    proposal_count, all_scores, all_boxes = scores.shape[2], scores, boxes
    if config.agnostic_nms:  # one list of the best of all classes
        scores, boxes = scores.flatten(1)[:, None], boxes.flatten(1, 2)[:, None]
        candidates = max(_AGNOSTIC_CANDIDATES, 3 * config.max_detections)
        scores, order = scores.topk(at_most(candidates, scores.shape[2]))
    else:
        scores, order = scores.sort(descending=True, stable=True)
    boxes = clip(take(boxes, order), image_sizes)
    valid = (scores > config.score_threshold) & (sizes_of(boxes) >= _MIN_DETECTION_SIZE).all(-1)
    most = scores.shape[2] if wanted is not None and config.agnostic_nms else config.max_detections
    shapes = boxes if rotated is None else take(rotated, order.flatten(1) % proposal_count).view(*order.shape, 5)
    keep = keep_mask(shapes.flatten(0, 1), valid.flatten(0, 1), None, config.nms_iou, most).view(scores.shape)
    if wanted is not None:
        keep = keep & (wanted[order // proposal_count] if config.agnostic_nms else wanted[:, None])
    scores = scores.where(keep, -1).flatten(1)
    scores, index = scores.topk(at_most(config.max_detections, scores.shape[1]))
    index_by_class = order[:, 0].gather(1, index) if config.agnostic_nms else index  # into [K * R]
    labels = index_by_class // proposal_count + 1
    boxes = take(boxes.flatten(1, 2), index)
    if config.voting_iou is not None:
        kept_shapes = boxes if rotated is None else take(shapes.flatten(1, 2), index)
        parts = in_parts(_DETECTIONS_AT_A_TIME, boxes, kept_shapes, labels)
        voters = all_scores, clip(all_boxes, image_sizes), rotated, config.voting_iou
        boxes = torch.cat([_vote(part, own, classes, *voters) for part, own, classes in parts], 1)
    return PaddedDetections(boxes, scores, labels, (scores >= 0).sum(1))


def detection_depths(boxes: Tensor, proposals: Proposals) -> Tensor:
    """Return for detections [B, D, 4] the least depth of the proposals that each could have come from."""
    assert proposals.depths is not None
    depths = []
    for (part,) in in_parts(_DETECTIONS_AT_A_TIME, boxes):
        ious = paired_iou(part[:, :, None], proposals.boxes[:, None]).where(proposals.valid[:, None], -1)
        is_near = ious >= ious.amax(2, keepdim=True).clamp(max=_SAME_OBJECT_IOU)
        depths.append(proposals.depths[:, None].where(is_near, 1).amin(2))
    return torch.cat(depths, 1)


def in_parts(slots: int, *columns: Tensor) -> list[tuple[Tensor, ...]]:
    """Split columns [B, D, ...] to bound the memory, but not for an export, whose graph would grow with the parts."""
    return [columns] if is_exporting() else list(zip(*(column.split(slots, 1) for column in columns)))


def _vote(
    boxes: Tensor,
    shapes: Tensor,
    labels: Tensor,
    all_scores: Tensor,
    all_boxes: Tensor,
    rotated: Tensor | None,
    least_iou: float,
) -> Tensor:
    """Move each detection to the weighted mean of its class's candidates that overlap it, which NMS has dropped."""
    voter_scores = take(all_scores, labels - 1)  # [B, D, R]
    voters = take(all_boxes.flatten(2), labels - 1).unflatten(2, (-1, 4))
    ious = paired_iou(shapes[:, :, None], voters) if rotated is None else box_iou_rotated(shapes, rotated)
    weights = voter_scores.square().where((ious >= least_iou) & (voter_scores > 0), 0)[..., None]
    shifts = (voters - boxes[:, :, None]).where(weights > 0, 0)
    return boxes + (weights * shifts).sum(2) / weights.sum(2).clamp(min=_LEAST_WEIGHT)
