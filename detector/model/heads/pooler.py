"""Cutting each box's features out of the pyramid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.model.boxes import sizes_of
from detector.ops.roi_align import pyramid_roi_align

# A box of this size is pooled from the level of this stride, one of twice the size from the next level, and so on.
_CANONICAL_SIZE, _CANONICAL_STRIDE = 224, 16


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
