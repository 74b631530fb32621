"""The region proposal network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.anchors import Anchors
from detector.model.boxes import ANCHOR_DELTA_WEIGHTS, encode, regression_loss, take
from detector.model.folding import conv_norm, fold_layers
from detector.model.layers import Conv
from detector.model.sampling import sample
from detector.ops.match import match_boxes
from detector.ops.roi_align import pyramid_roi_align
from detector.ops.tensors import compute_dtype
from detector.ops.widened import conv2d, linear


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.conv = Conv(config.fpn_channels, config.fpn_channels, 3)
        self.conv2 = Conv(config.fpn_channels, config.fpn_channels, 3) if config.version == 2 else None
        # Per anchor: the objectness logit, then four deltas.
        self.predictor = Conv(config.fpn_channels, 5 * len(config.anchor_ratios), 1)
        for layer in self.children():
            nn.init.normal_(layer.get_parameter("weight"), std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """For each level, [B, its anchors, 5]."""
        folds = fold_layers([(layer, None) for layer in self.children()], compute_dtype(levels[0]))
        predictions = []
        for features in levels:
            hidden = conv_norm(self.conv, None, features, folds, relu=True)
            if self.conv2 is not None:
                hidden = conv_norm(self.conv2, None, hidden, folds, relu=True)
            output = conv_norm(self.predictor, None, hidden, folds)
            predictions.append(output.permute(0, 2, 3, 1).reshape(features.shape[0], -1, 5))
        return predictions

    def predict_at(self, levels: list[Tensor], anchors: Anchors, index: Tensor) -> Tensor:
        """[B, S, 5]: the same numbers as `forward` for some anchors, from the patches that they see.

        The loss touches a few hundred anchors, so this spares the whole pyramid a dense backward.
        """
        per_cell = len(self.config.anchor_ratios)
        cells = anchors.cells.index_select(0, index.flatten() // per_cell)
        level, left, above = cells[:, :3].unbind(1)
        image = torch.arange(index.shape[0], device=index.device)[:, None].expand_as(index).flatten()
        reach = 1 if self.conv2 is None else 2
        # RoIAlign with one sample at each pixel's centre is a gather whose backward sums in fp32.
        rois = torch.stack([image, left - reach, above - reach, left + (reach + 1), above + (reach + 1)], 1)
        patches = pyramid_roi_align(levels, [1.0] * len(levels), rois, level, (2 * reach + 1,) * 2, 1, True)
        patches, last = _zero_off_the_map(patches, cells), self.conv
        if self.conv2 is not None:
            patches, last = _zero_off_the_map(conv2d(patches, last.weight, last.bias).relu(), cells), self.conv2

        hidden = linear(patches.permute(0, 2, 3, 1).flatten(1), last.weight.permute(0, 2, 3, 1).flatten(1), last.bias)
        predictions = linear(hidden.relu(), self.predictor.weight.flatten(1), self.predictor.bias)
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


def _zero_off_the_map(patches: Tensor, cells: Tensor) -> Tensor:
    """As a convolution's padding does, for square patches [S, C, side, side] around the `cells` of `Anchors`."""
    reach = patches.shape[2] // 2
    steps = torch.arange(-reach, reach + 1, device=cells.device)
    inside = (steps >= -cells[:, 1:3, None]) & (steps <= cells[:, 3:5, None])  # [S, x and y, side]
    return patches.where(inside[:, 1, None, :, None] & inside[:, 0, None, None, :], 0)
