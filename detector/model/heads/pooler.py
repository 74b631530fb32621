"""Cutting each box's features out of the pyramid. N = B * R boxes of S x S bins."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.config.model import ModelConfig
from detector.model.boxes import sizes_of
from detector.model.layers.conv_linear import Linear
from detector.ops.deform_roi_pool import pyramid_deform_roi_pool
from detector.ops.dispatch import is_exporting
from detector.ops.roi_align import pyramid_roi_align

# A box of this size is pooled from the level of this stride, one of twice the size from the next level, and so on.
_CANONICAL_SIZE, _CANONICAL_STRIDE = 224, 16
_GAMMA = 0.1  # an offset of 1 moves a bin by this share of its box's side


class Pooler(nn.Module):
    def __init__(self, strides: Sequence[int], size: int, sampling_ratio: int, aligned: bool) -> None:
        """`strides` are those of the first levels. Any further level serves the RPN alone."""
        super().__init__()
        self.scales = [1 / stride for stride in strides]
        self.canonical_level = round(math.log2(_CANONICAL_STRIDE / strides[0]))
        self.size, self.sampling_ratio, self.aligned = size, sampling_ratio, aligned

    def forward(self, levels: list[Tensor], boxes: Tensor, valid: Tensor) -> Tensor:
        """Return the features [B * R, C, size, size] of boxes [B, R, 4], with zeros for those that are not `valid`."""
        rois, level = self.assign_levels(boxes, valid)
        maps, bins = levels[: len(self.scales)], (self.size, self.size)
        return pyramid_roi_align(maps, self.scales, rois, level, bins, self.sampling_ratio, self.aligned)

    def assign_levels(self, boxes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return the RoIs [B * R, 5], whose image is -1 in an empty slot, and the level that suits each one's size."""
        image = torch.arange(boxes.shape[0], device=boxes.device)[:, None].where(valid, -1)
        rois = torch.cat([image[..., None].to(boxes.dtype), boxes], -1).flatten(0, 1)
        box_sizes = sizes_of(rois[:, 1:]).prod(1).sqrt()
        octaves = (box_sizes / _CANONICAL_SIZE).log2()
        ideal_level = (self.canonical_level + octaves + 1e-6).floor()
        return rois, ideal_level.nan_to_num().clamp(0, len(self.scales) - 1).long()


class DeformablePooler(Pooler):
    """DCNv2's pooling: pools a box, predicts an offset and a weight for each bin, and pools it again with those.

    It starts as RoIAlign, with zero offsets and weights of 1, so it fits box stages that were trained without it.
    """

    def __init__(self, config: ModelConfig, strides: Sequence[int]) -> None:
        super().__init__(strides, config.roi_size, config.roi_sampling_ratio, config.roi_aligned)
        self.fc1 = Linear(self.size**2 * config.fpn_channels, config.head_channels)
        self.fc2 = Linear(config.head_channels, config.head_channels)
        self.predictor = Linear(config.head_channels, 3 * self.size**2)  # for each bin dx, dy and the weight's logit
        for parameter in self.predictor.parameters():
            nn.init.zeros_(parameter)

    def forward(self, levels: list[Tensor], boxes: Tensor, valid: Tensor) -> Tensor:
        rois, level = self.assign_levels(boxes, valid)
        maps, bins = levels[: len(self.scales)], (self.size, self.size)
        rigid = pyramid_roi_align(maps, self.scales, rois, level, bins, self.sampling_ratio, self.aligned)
        hidden = self.fc2(self.fc1(rigid.permute(0, 2, 3, 1).flatten(1)).relu()).relu()
        offset, logits = self.predictor(hidden).unflatten(1, (3, *bins)).split(2, dim=1)
        mask = 2 * logits.sigmoid()

        if not self.aligned:
            rois = self._as_aligned(rois, level)
        if is_exporting():
            return self._pool_bins_as_boxes(maps, rois, level, offset) * mask
        return pyramid_deform_roi_pool(maps, self.scales, rois, level, offset, mask, bins, self.sampling_ratio, _GAMMA)

    def _as_aligned(self, rois: Tensor, level: Tensor) -> Tensor:
        """Return the RoIs on which aligned sampling reads what unaligned sampling reads on `rois`."""
        stride = 2 ** level[:, None].to(rois.dtype) / self.scales[0]
        starts = rois[:, 1:3] + stride / 2
        sizes = torch.maximum(rois[:, 3:] - rois[:, 1:3], stride)  # unaligned boxes span at least a pixel of their map
        return torch.cat([rois[:, :1], starts, starts + sizes], 1)

    def _pool_bins_as_boxes(self, maps: list[Tensor], rois: Tensor, level: Tensor, offset: Tensor) -> Tensor:
        """Do the op's sampling by RoIAlign, with each moved bin as a box of one bin, since ONNX has only that."""
        steps = torch.arange(self.size, dtype=rois.dtype, device=rois.device) / self.size
        corners = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)  # [S, S, 2], in units of the box
        moved = (corners + _GAMMA * offset.permute(0, 2, 3, 1).to(rois.dtype)).flatten(1, 2)  # [N, S * S, 2]
        sizes = rois[:, None, 3:] - rois[:, None, 1:3]
        starts = rois[:, None, 1:3] + moved * sizes
        images = rois[:, None, :1].expand(-1, self.size**2, -1)
        bin_rois = torch.cat([images, starts, starts + sizes / self.size], 2).flatten(0, 1)
        bin_levels = level[:, None].expand(-1, self.size**2).flatten()
        pooled = pyramid_roi_align(maps, self.scales, bin_rois, bin_levels, (1, 1), self.sampling_ratio, True)
        return pooled.reshape(-1, self.size, self.size, pooled.shape[1]).permute(0, 3, 1, 2)
