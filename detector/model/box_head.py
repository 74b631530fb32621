"""The second stage: classify each proposal and refine its box."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import clip, decode, encode, regression_loss, sizes_of, take
from detector.model.layers import Linear
from detector.model.sampling import sample
from detector.ops.match import match_boxes
from detector.ops.nms import keep_mask
from detector.ops.reference import IGNORED
from detector.ops.roi_align import pyramid_roi_align

DELTA_WEIGHTS = (10.0, 5.0)
POOLED_SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]  # the coarsest level serves the RPN alone
CANONICAL_SIZE, CANONICAL_LEVEL = 224, 2  # a box of this size is pooled from this level, one of twice it from the next
MIN_DETECTION_SIZE = 1e-2


class Detections(NamedTuple):
    """By falling score; an image's slots from `counts` on are empty."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D], from 1
    counts: Tensor  # [B]


class BoxHead(nn.Module):
    def __init__(self, config: ModelConfig, class_count: int) -> None:
        super().__init__()
        self.config = config
        # fc1 takes the pooled features as they lie in memory: by row, column and channel.
        self.fc1 = Linear(config.roi_size**2 * config.fpn_channels, config.head_channels)
        self.fc2 = Linear(config.head_channels, config.head_channels)
        self.classifier = Linear(config.head_channels, 1 + class_count)  # background first
        self.regressor = Linear(config.head_channels, 4 * class_count)
        for layer, std in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, levels: list[Tensor], boxes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, R, 1 + K] and deltas [B, R, K, 4] for boxes [B, R, 4]."""
        config = self.config
        image = torch.arange(len(boxes), device=boxes.device)[:, None].where(valid, -1)  # -1 is not pooled
        rois = torch.cat([image[..., None].to(boxes.dtype), boxes], -1).flatten(0, 1)
        octaves = (sizes_of(rois[:, 1:]).prod(1).sqrt() / CANONICAL_SIZE).log2()
        level = (CANONICAL_LEVEL + octaves + 1e-6).floor().nan_to_num().clamp(0, len(POOLED_SCALES) - 1).long()
        bins = config.roi_size, config.roi_size
        pooled = pyramid_roi_align(
            levels[:-1], POOLED_SCALES, rois, level, bins, config.roi_sampling_ratio, config.roi_aligned
        )
        hidden = self.fc2(self.fc1(pooled.permute(0, 2, 3, 1).flatten(1)).relu()).relu()
        logits = self.classifier(hidden).to(boxes.dtype)
        return logits.reshape(*valid.shape, -1), self.regressor(hidden).reshape(*valid.shape, -1, 4)

    def losses(self, levels: list[Tensor], proposals: Tensor, valid: Tensor, batch: Batch) -> dict[str, Tensor]:
        config, gt_valid = self.config, batch.gt_labels > 0
        # The ground truth joins the proposals, so there are positives from the first step on.
        boxes, valid = torch.cat([proposals, batch.gt_boxes], 1), torch.cat([valid, gt_valid], 1)
        thresholds = config.roi_negative_iou, config.roi_positive_iou
        matches = match_boxes(boxes, batch.gt_boxes, gt_valid, *thresholds, rescue=False).where(valid, IGNORED)
        samples = sample(matches, config.roi_samples, config.roi_positive_fraction)
        boxes = take(boxes, samples.index)
        logits, deltas = self(levels, boxes, samples.valid)

        labels = batch.gt_labels.gather(1, samples.gt_index).where(samples.positive, 0)
        classification = functional.cross_entropy(
            logits.flatten(0, 1), labels.where(samples.valid, -1).flatten(), ignore_index=-1, reduction="sum"
        )
        pred_deltas = take(deltas, (labels - 1).clamp(min=0)[..., None]).squeeze(2)
        gt_deltas = encode(take(batch.gt_boxes, samples.gt_index), boxes, DELTA_WEIGHTS)
        regression = regression_loss(pred_deltas, gt_deltas, samples.positive, config.box_loss)
        return {"loss_classifier": classification / samples.total, "loss_box_reg": regression / samples.total}

    def detect(self, levels: list[Tensor], proposals: Tensor, valid: Tensor, image_sizes: Tensor) -> Detections:
        config = self.config
        logits, deltas = self(levels, proposals, valid)
        # One NMS list per image and class: [B, K, R].
        scores = logits.softmax(-1)[..., 1:].where(valid[..., None], -1).transpose(1, 2)
        scores, order = scores.sort(descending=True, stable=True)
        boxes = clip(take(decode(deltas.transpose(1, 2), proposals[:, None], DELTA_WEIGHTS), order), image_sizes)
        valid = (scores > config.score_threshold) & (sizes_of(boxes) >= MIN_DETECTION_SIZE).all(-1)
        keep = keep_mask(boxes.flatten(0, 1), valid.flatten(0, 1), None, config.nms_iou, config.max_detections)
        scores = scores.where(keep.view(scores.shape), -1).flatten(1)
        scores, index = scores.topk(min(config.max_detections, scores.shape[1]))
        return Detections(take(boxes.flatten(1, 2), index), scores, index // order.shape[2] + 1, (scores >= 0).sum(1))
