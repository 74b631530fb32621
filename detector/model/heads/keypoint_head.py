"""Keypoint R-CNN's head: for each box and each of its K points, a heatmap over the box.

It learns from the batch's column `keypoints` [B, G, K, 3]: x, y, and 0 where the point is not labelled.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import take
from detector.model.heads.heatmaps import HEATMAP_SIZE, heatmap_cells, heights_at, peaks, scores_at
from detector.model.heads.pooler import Pooler
from detector.model.heads.slots import Rows, for_each_detection, or_first, rows_to_run
from detector.model.layers.conv_linear import Conv
from detector.model.layers.folding import roi_convolutions
from detector.model.losses import weighted
from detector.model.parts import SampledRois, Targets, Tensors
from detector.model.postprocess import PaddedDetections
from detector.model.sampling import at_most
from detector.ops.cpu.widened import conv_bias_act
from detector.ops.dispatch import is_exporting

_TORCHVISIONS_PYRAMID, _TORCHVISIONS_CONVS = 256, (512,) * 8


class Predictor(nn.ConvTranspose2d):
    """A 4x4 transposed convolution of stride 2. It runs as a 3x3 convolution, which is fast in any dtype on a CPU."""

    def __init__(self, channels: int, points: int) -> None:
        super().__init__(channels, points, 4, 2, 1)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if is_exporting():
            return super().forward(input)
        taps = functional.pad(self.weight, (1, 1, 1, 1)).reshape(self.in_channels, -1, 3, 2, 3, 2).flip(2, 4)
        weight = taps.permute(1, 3, 5, 0, 2, 4).flatten(0, 2)  # for each point, the 2x2 block that a pixel becomes
        bias = None if self.bias is None else self.bias[:, None].expand(-1, 4).flatten()
        return functional.pixel_shuffle(conv_bias_act(input, weight, bias, 1, None, relu=False), 2)


class KeypointHead(nn.Module):
    """A `Head`: torchvision's. All classes share it."""

    def __init__(self, config: ModelConfig, strides: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.config, self.point_count, channels = config, len(config.point_names), config.fpn_channels
        widths = config.keypoint_convs or (
            _TORCHVISIONS_CONVS if channels >= _TORCHVISIONS_PYRAMID else (channels,) * 8
        )
        self.pooler = Pooler(strides, HEATMAP_SIZE // 4, config.roi_sampling_ratio, config.roi_aligned)
        self.convs = nn.ModuleList(Conv(inputs, outputs, 3) for inputs, outputs in pairwise([channels, *widths]))
        self.norms = nn.ModuleList(nn.Identity() for _ in widths)
        self.predictor = Predictor(widths[-1], self.point_count)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.kaiming_normal_(parameter, mode="fan_out", nonlinearity="relu")
            else:
                nn.init.zeros_(parameter)

    def forward(self, pooled: Tensor, valid: Tensor) -> Tensor:
        """Return logits [N, K, 28, 28]. `valid` marks the real boxes."""
        return self.predictor(roi_convolutions(self.convs, self.norms, pooled, valid))

    def losses(self, levels: list[Tensor], rois: SampledRois, batch: Batch) -> Tensors:
        """Return the mean cross-entropy over the heatmaps whose point is labelled and lies in a positive sample."""
        if "keypoints" not in batch.columns:
            raise ValueError("model.keypoints is true, but the batch has no column of keypoints")
        keypoints = take(batch.columns["keypoints"].flatten(2), rois.gt_index).unflatten(2, (-1, 3))
        cells, counted = heatmap_cells(keypoints.to(rois.boxes.dtype), rois.boxes)
        counted = counted & rois.positive[..., None]
        # The positives come in random order. Take the first that have something to teach.
        slots = rois.boxes.shape[1]
        priority = counted.any(2) * torch.arange(2 * slots, slots, -1, device=cells.device)
        chosen = priority.topk(at_most(self.config.keypoint_samples, slots)).indices
        boxes, cells, counted = take(rois.boxes, chosen), take(cells, chosen), take(counted, chosen)

        rows = rows_to_run(runs := or_first(counted.any(2)))
        log_probabilities = self._heatmaps(levels, boxes, runs, rows).flatten(2).log_softmax(2)
        errors = -log_probabilities.gather(2, cells.flatten(0, 1)[rows, :, None])[..., 0]
        loss = errors.where(counted.flatten(0, 1)[rows], 0).sum() / counted.sum().clamp(min=1)
        return weighted({"loss_keypoint": loss}, self.config)

    def predict(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """Return `keypoints` [B, D, K, 3]: x, y and a score from 0 to 1."""
        return {"keypoints": for_each_detection(detections, (self.point_count, 3), partial(self._keypoints, levels))}

    def rescale(self, columns: Tensors, factors: Tensor) -> Tensors:
        return {"keypoints": _rescaled(columns["keypoints"], factors)}

    def comparable(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """Where two peaks nearly tie, rounding picks the point. So a point is judged by the heatmap's height there."""
        boxes, keypoints = detections.boxes.flatten(0, 1), detections.columns["keypoints"].flatten(0, 1)
        heatmaps = self._heatmaps(levels, detections.boxes, detections.valid, slice(None))
        heights = heights_at(heatmaps - heatmaps.mean((2, 3), keepdim=True), keypoints[..., :2], boxes)
        ratios = keypoints[..., 2] / scores_at(heatmaps, keypoints[..., :2], boxes)
        return {"logits at the keypoints": heights[None], "logits' share near the keypoints": ratios[None]}

    def add_targets(self, batch: Batch, images: Sequence[Tensor], targets: Targets, config: ModelConfig) -> Batch:
        """Add the targets' `keypoints` [G, K, 3], resized as their boxes are."""
        keypoints = batch.gt_boxes.new_zeros(*batch.gt_labels.shape, self.point_count, 3)
        for i, target in enumerate(targets):
            given, shape = target.get("keypoints"), [target["labels"].numel(), self.point_count, 3]
            if shape[0] == 0:
                continue
            if not isinstance(given, Tensor) or list(given.shape) != shape:
                found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
                raise ValueError(
                    f"targets[{i}]['keypoints'] must be a tensor of shape {shape}, not {found}. "
                    "model.keypoint_names sets the number of points."
                )
            keypoints[i, : shape[0]].copy_(given, non_blocking=True)
        original_sizes = torch.tensor([[image.shape[2], image.shape[1]] for image in images])
        factors = batch.sizes.float() / original_sizes.to(keypoints.device, non_blocking=True).float()
        return batch._replace(columns=batch.columns | {"keypoints": _rescaled(keypoints, factors)})

    def example_targets(self, batch: Batch) -> Tensors:
        centres = (batch.gt_boxes[..., :2] + batch.gt_boxes[..., 2:]) / 2
        return {"keypoints": functional.pad(centres, (0, 1), value=2)[:, :, None].repeat(1, 1, self.point_count, 1)}

    def _heatmaps(self, levels: list[Tensor], boxes: Tensor, valid: Tensor, rows: Rows) -> Tensor:
        """Return, for those `rows` of the flattened boxes [B, R, 4], logits [N, K, 56, 56] in the boxes' dtype."""
        logits = self(self.pooler(levels, boxes, valid)[rows], valid.flatten()[rows])
        return functional.interpolate(logits.to(boxes.dtype).contiguous(), scale_factor=2.0, mode="bilinear")

    def _keypoints(self, levels: list[Tensor], boxes: Tensor, labels: Tensor, valid: Tensor, rows: Rows) -> Tensor:
        heatmaps, boxes = self._heatmaps(levels, boxes, valid, rows), boxes.flatten(0, 1)[rows]
        with nullcontext() if is_exporting() else torch.autocast(boxes.device.type, enabled=False):
            points = peaks(heatmaps, boxes)
            return torch.cat([points, scores_at(heatmaps, points, boxes)[..., None]], 2)


def _rescaled(keypoints: Tensor, factors: Tensor) -> Tensor:
    return keypoints * functional.pad(factors, (0, 1), value=1)[:, None, None]
