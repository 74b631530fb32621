"""torchvision's compiled ops with the reference's signatures and results, for devices without our kernels.

They compute in fp32 (fp64 for fp64). They trust their coordinates, so wild ones must not reach them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor

from detector.ops import reference
from detector.ops.tensors import cast, channels_last, exact_threshold, wide_dtype
from detector.runtime.torch_private import has_kernel_for

_FAR = 2**24  # an offset that leaves any map, and still fits an int


@torch.compiler.assume_constant_result
def runs_on(op: str, device_type: str) -> bool:
    """Whether torchvision has the op for this kind of device, and its backward too: Apple's DCN has none."""
    if device_type != "cpu" and torch.are_deterministic_algorithms_enabled():  # it sums with atomics there
        return False
    name = "torchvision::nms" if op == "nms" else f"torchvision::_{op}_backward"
    return has_kernel_for(name, device_type)


def roi_align(
    maps: list[Tensor], scales: Sequence[float], rois: Tensor, levels: Tensor | None, bins: Any, *sampling: Any
) -> Tensor:
    pooled = rois.new_zeros(len(rois), maps[0].shape[1], *bins)
    for level, (features, scale) in enumerate(zip(maps, scales)):
        index = _live_rois(features, rois, True if levels is None else levels == level)
        if not _is_ordinary(features, rois[index, 1:] * scale):
            return reference.pyramid_roi_align(maps, scales, rois, levels, bins, *sampling)
        pooled[index] = torchvision.ops.roi_align(features.to(rois.dtype), rois[index], bins, scale, *sampling)
    return channels_last(pooled.to(maps[0].dtype))


def roi_pool(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, mmcv_bins: bool = False
) -> tuple[Tensor, Tensor]:
    if mmcv_bins:
        return reference.roi_pool(input, rois, bins, scale, mmcv_bins)
    index = _live_rois(input, rois)
    if not (_is_ordinary(input, rois[index, 1:] * scale) and input.isfinite().all()):  # its maximum skips a NaN
        return reference.roi_pool(input, rois, bins, scale)
    pooled = rois.new_zeros(len(rois), input.shape[1], *bins)
    winners = torch.full_like(pooled, -1, dtype=torch.int32)
    pooled[index], winners[index] = torch.ops.torchvision.roi_pool(input.to(rois.dtype), rois[index], scale, *bins)
    return channels_last(pooled.to(input.dtype)), channels_last(winners)


def _live_rois(features: Tensor, rois: Tensor, chosen: Tensor | bool = True) -> Tensor:
    """The indices of the chosen RoIs that are finite and name an image. The others pool to zero."""
    return (rois.isfinite().all(1) & (rois[:, 0] >= 0) & (rois[:, 0] < len(features)) & chosen).nonzero()[:, 0]


def _is_ordinary(features: Tensor, boxes: Tensor) -> bool:
    """Whether the map holds anything, and the boxes, in its pixels, lie near it with their corners in order."""
    near = boxes.abs() <= 2 * max(features.shape[2:]) + 64
    return features.numel() > 0 and bool(near.all() & (boxes[:, :2] <= boxes[:, 2:]).all())


def deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *geometry: Any
) -> Tensor:
    dtype = wide_dtype(input.dtype)
    # An offset that is not finite is made harmless, and shows as a NaN in its sample's mask instead.
    zero_or_nan = (0 * offset.detach()).unflatten(1, (-1, 2)).sum(2).to(dtype)
    mask = zero_or_nan + (1 if mask is None else mask.to(dtype))
    offset = offset.to(dtype).nan_to_num().clamp(-_FAR, _FAR)
    wide = input.to(dtype), offset, weight.to(dtype), cast(bias, dtype)
    return channels_last(torchvision.ops.deform_conv2d(*wide, *geometry, mask=mask).to(input.dtype))


def nms(boxes: Tensor, valid: Tensor | None, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    """One call for each group of each list: shifting the groups apart, for a single call, would round the boxes."""
    if boxes.shape[2] == 5:  # it has no rotated NMS
        return reference.keep_mask(boxes, valid, groups, threshold, limit)
    keep = boxes.new_zeros(boxes.shape[:2], dtype=torch.bool)
    boxes, threshold = boxes.to(wide_dtype(boxes.dtype)), exact_threshold(threshold, boxes.dtype)
    for row in range(len(boxes)):
        index = torch.arange(boxes.shape[1], device=boxes.device) if valid is None else valid[row].nonzero()[:, 0]
        if len(index) == 0:
            continue
        sizes = len(index) if groups is None else groups[row, index].unique_consecutive(return_counts=True)[1].tolist()
        for members in index.split(sizes):
            falling_scores = -members.to(boxes.dtype)
            keep[row, members[torchvision.ops.nms(boxes[row, members], falling_scores, threshold)]] = True
    return keep & (keep.cumsum(1) <= limit)
