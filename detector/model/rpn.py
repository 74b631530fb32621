"""The region proposal network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.anchors import Anchors
from detector.model.boxes import ANCHOR_DELTA_WEIGHTS, encode, regression_loss, take
from detector.model.layers import Conv
from detector.model.sampling import sample
from detector.ops.match import match_boxes
from detector.ops.roi_align import pyramid_roi_align
from detector.ops.widened import linear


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

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """For each level, [B, its anchors, 5]."""
        maps = [self.predictor(self.conv(features).relu_()) for features in levels]
        return [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, 5) for level in maps]

    def predict_at(self, levels: list[Tensor], anchors: Anchors, index: Tensor) -> Tensor:
        """[B, S, 5]: the same numbers as `forward` for some anchors, from their 3x3 patches alone.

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
        gt_deltas = encode(take(batch.gt_boxes, samples.gt_index), anchors.boxes[samples.index], ANCHOR_DELTA_WEIGHTS)
        regression = regression_loss(predictions[..., 1:], gt_deltas, samples.positive, config.box_loss)
        return {
            "loss_objectness": objectness.where(samples.valid, 0).sum() / samples.total,
            "loss_rpn_box_reg": regression / samples.total,
        }
