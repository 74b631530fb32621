"""RoIAlign that takes the largest of a bin's samples, as mmcv's `pool_mode="max"` does. K RoIs, C channels."""

import torch
from torch import Tensor

from detector.ops import roi_align
from detector.ops.arguments import checked_rois


def max_roi_align(
    input: Tensor,
    rois: Tensor,
    bins: tuple[int, int],
    scale: float,
    sampling_ratio: int,
    aligned: bool,
    winners: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the maxima and the number of each within its bin, both [K, C, *bins]. Given `winners`, take those samples.

    A bin's samples are the bins of a finer RoIAlign with one sample each, so there is one call per size of grid.
    """
    rois = checked_rois("roi_align", input, rois, bins)
    pooled = input.new_zeros(len(rois), input.shape[1], *bins)
    found = torch.zeros_like(pooled, dtype=torch.int64)
    for (rows, columns), index in _rois_by_grid(rois, bins, scale, sampling_ratio, aligned):
        samples = roi_align(input, rois[index], (bins[0] * rows, bins[1] * columns), scale, 1, aligned)
        by_bin = samples.unflatten(3, (-1, columns)).unflatten(2, (-1, rows)).transpose(3, 4).flatten(4)
        if winners is None:
            pooled[index], found[index] = by_bin.max(4)
        else:
            pooled[index] = by_bin.gather(4, winners[index, ..., None])[..., 0]
    return pooled, found if winners is None else winners


def _rois_by_grid(
    rois: Tensor, bins: tuple[int, int], scale: float, sampling_ratio: int, aligned: bool
) -> list[tuple[list[int], Tensor]]:
    """Return each count of samples per bin, as [rows, columns], with the indices of the RoIs that have it."""
    if sampling_ratio > 0 or len(rois) == 0:
        return [([max(sampling_ratio, 1)] * 2, torch.arange(len(rois), device=rois.device))]
    starts, ends = (rois[:, [2, 1, 4, 3]] * scale - (0.5 if aligned else 0)).split(2, dim=1)
    grids = ((ends - starts) / rois.new_tensor(bins)).ceil().nan_to_num(1, 1, 1).clamp(min=1).long()
    return [(grid.tolist(), (grids == grid).all(1).nonzero()[:, 0]) for grid in grids.unique(dim=0)]
