"""The region proposal network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.anchors import Anchors
from detector.model.boxes import clip, decode, encode, regression_loss, sizes_of, take
from detector.model.layers import Conv
from detector.model.sampling import at_most, sample
from detector.ops.match import match_boxes
from detector.ops.nms import keep_mask
from detector.ops.roi_align import pyramid_roi_align
from detector.ops.widened import linear

DELTA_WEIGHTS = (1.0, 1.0)
MIN_PROPOSAL_SIZE = 1e-3


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.conv = Conv(config.fpn_channels, config.fpn_channels, 3)
        # Per anchor: the objectness logit, then four deltas.
        self.predictor = Conv(config.fpn_channels, 5 * len(config.anchor_ratios), 1)
        for layer in (self.conv, self.predictor):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def predict_all(self, features: Tensor) -> Tensor:
        """[B, anchors of the level, 5]."""
        return self.predictor(self.conv(features).relu_()).permute(0, 2, 3, 1).reshape(len(features), -1, 5)

    def predict_at(self, levels: list[Tensor], anchors: Anchors, index: Tensor) -> Tensor:
        """[B, S, 5]: the same numbers as `predict_all` for some anchors, from their 3x3 patches alone.

        The loss touches a few hundred anchors, so this spares the whole pyramid a dense backward.
        """
        per_cell = len(self.config.anchor_ratios)
        level, left, above, right, below = anchors.cells.index_select(0, index.flatten() // per_cell).unbind(1)
        image = torch.arange(len(index), device=index.device)[:, None].expand_as(index).flatten()
        # RoIAlign with one sample at each pixel's centre is a gather whose backward sums in fp32.
        rois = torch.stack([image, left - 1, above - 1, left + 2, above + 2], 1)
        patches = pyramid_roi_align(levels, [1.0] * len(levels), rois, level, (3, 3), 1, True).permute(0, 2, 3, 1)
        rows_inside = torch.stack([above, above + 1, below], 1) > 0
        columns_inside = torch.stack([left, left + 1, right], 1) > 0
        patches = patches.where(rows_inside[:, :, None, None] & columns_inside[:, None, :, None], 0)

        hidden = linear(patches.flatten(1), self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu()
        predictions = linear(hidden, self.predictor.weight.flatten(1), self.predictor.bias)
        chosen = (index % per_cell)[..., None, None].expand(-1, -1, 1, 5)
        return predictions.reshape(*index.shape, per_cell, 5).gather(2, chosen).squeeze(2)

    def losses(self, levels: list[Tensor], anchors: Anchors, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        thresholds = config.rpn_negative_iou, config.rpn_positive_iou
        matches = match_boxes(anchors.boxes, batch.gt_boxes, batch.gt_labels > 0, *thresholds, rescue=True)
        samples = sample(matches, config.rpn_samples, config.rpn_positive_fraction)
        predictions = self.predict_at(levels, anchors, samples.index).to(anchors.boxes.dtype)
        objectness = functional.binary_cross_entropy_with_logits(
            predictions[..., 0], samples.positive.to(predictions.dtype), reduction="none"
        )
        gt_deltas = encode(take(batch.gt_boxes, samples.gt_index), anchors.boxes[samples.index], DELTA_WEIGHTS)
        regression = regression_loss(predictions[..., 1:], gt_deltas, samples.positive, config.box_loss)
        return {
            "loss_objectness": objectness.where(samples.valid, 0).sum() / samples.total,
            "loss_rpn_box_reg": regression / samples.total,
        }

    @torch.no_grad()
    def propose(
        self, levels: list[Tensor], anchors: Anchors, image_sizes: Tensor, candidates: int, proposals: int
    ) -> tuple[Tensor, Tensor]:
        """The best boxes [B, R, 4] after NMS within each level, and which slots [B, R] hold one."""
        predictions = [self.predict_all(features) for features in levels]
        slots = at_most(candidates, predictions[0].shape[1])
        level_logits, level_index, first = [], [], 0
        for level in predictions:
            # A level with fewer anchors than slots is filled up with -inf.
            padded = functional.pad(level[..., 0].to(anchors.boxes.dtype), (0, slots), value=-torch.inf)
            best, index = padded.topk(slots)
            level_logits.append(best)
            level_index.append(index + first)
            first += level.shape[1]
        logits = torch.stack(level_logits, 1)  # [B, L, slots]
        index = torch.cat(level_index, 1).clamp(max=first - 1)

        boxes = decode(take(torch.cat(predictions, 1)[..., 1:], index), anchors.boxes[index], DELTA_WEIGHTS)
        boxes = clip(boxes.view(*logits.shape, 4), image_sizes)
        valid = (logits > -torch.inf) & (sizes_of(boxes) >= MIN_PROPOSAL_SIZE).all(-1)
        keep = keep_mask(boxes.flatten(0, 1), valid.flatten(0, 1), None, self.config.rpn_nms_iou, proposals)
        logits = logits.where(keep.view_as(logits), -torch.inf).flatten(1)
        best, index = logits.topk(at_most(proposals, logits.shape[1]))
        return take(boxes.flatten(1, 2), index), best > -torch.inf
