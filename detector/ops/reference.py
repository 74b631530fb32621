"""Every op in plain PyTorch: the oracle for the kernels, and the last resort where no compiled op runs.

The custom ops take their schemas from these signatures. The headers in kernels/ say what each computes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from detector.ops.tensors import channels_last, wide_dtype

BACKGROUND, IGNORED = -1, -2  # as in match.h
_FAR = 2**29  # as in numeric.h


def _pixel_rows(features: Tensor) -> Tensor:
    """[B * H * W + 1, C], never below fp32. The last row is zero and stands for everything off the map."""
    return functional.pad(features.to(wide_dtype(features.dtype)).permute(0, 2, 3, 1).flatten(0, 2), (0, 0, 0, 1))


def pyramid_roi_align(
    maps: list[Tensor],
    scales: Sequence[float],
    rois: Tensor,
    levels: Tensor | None,
    bins: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    pooled = rois.new_zeros(len(rois), *bins, maps[0].shape[1])
    for level, (features, scale) in enumerate(zip(maps, scales)):
        batch, channels, height, width = features.shape
        rows = _pixel_rows(features)
        pooled = pooled + rows[-1]  # zero, but it gives a map without RoIs a gradient too
        corners = rois[:, [2, 1, 4, 3]] * scale - (0.5 if aligned else 0)
        starts, lengths = corners[:, :2], corners[:, 2:] - corners[:, :2]  # [K, 2] as (y, x)
        bin_sizes = (lengths if aligned else lengths.clamp(min=1)) / rois.new_tensor(bins)
        grids = torch.full_like(starts, sampling_ratio) if sampling_ratio > 0 else bin_sizes.ceil().clamp(0, _FAR)
        chosen = (rois[:, 0] >= 0) & (rois[:, 0] < batch) & lengths.isfinite().all(1) & (grids > 0).all(1)
        chosen &= channels > 0  # embedding_bag fails on empty rows
        if levels is not None:
            chosen &= levels == level
        for grid in {tuple(grid) for grid in grids[chosen].tolist()}:
            index = (chosen & (grids == grids.new_tensor(grid)).all(1)).nonzero()[:, 0]
            y, y_weights = _axis_taps(starts[index, 0], bin_sizes[index, 0], bins[0], int(grid[0]), height)
            x, x_weights = _axis_taps(starts[index, 1], bin_sizes[index, 1], bins[1], int(grid[1]), width)
            y, x = y[:, :, None, :, None], x[:, None, :, None, :]  # together [k, bins_y, bins_x, taps_y, taps_x]
            pixels = (rois[index, 0].long().view(-1, 1, 1, 1, 1) * height + y) * width + x
            pixels = pixels.where((y >= 0) & (x >= 0), len(rows) - 1).flatten(3).flatten(0, 2)
            weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).view(pixels.shape)
            sums = functional.embedding_bag(pixels, rows, per_sample_weights=weights, mode="sum")
            pooled = pooled.index_add(0, index, sums.view(len(index), *pooled.shape[1:]))
    return pooled.permute(0, 3, 1, 2).to(maps[0].dtype)


def _axis_taps(starts: Tensor, bin_sizes: Tensor, bins: int, samples: int, size: int) -> tuple[Tensor, Tensor]:
    """Pixels (-1 off the map) and weights along one axis, both [k, bins, taps]."""
    steps = (bin_sizes / samples)[:, None, None]
    origins = (starts[:, None] + torch.arange(bins, device=starts.device) * bin_sizes[:, None])[:, :, None]
    numbers = torch.arange(min(samples, 2 * size + 64), device=starts.device)
    if len(numbers) < samples:  # a huge box: begin at the map
        numbers = numbers + ((-1 - origins) / steps - 1).nan_to_num().clamp(0, _FAR).long()
    positions = origins + (numbers.to(starts.dtype) + 0.5) * steps
    inside = ((positions >= -1) & (positions <= size) & (numbers < samples)).repeat(1, 1, 2)
    positions = positions.nan_to_num().clamp(0, size - 1)
    low = positions.long()
    pixels = torch.cat([low, (low + 1).clamp(max=size - 1)], 2)
    weights = torch.cat([1 - (positions - low), positions - low], 2) / samples
    return pixels.where(inside, -1), weights


def roi_pool(input: Tensor, rois: Tensor, bins: Sequence[int], scale: float) -> tuple[Tensor, Tensor]:
    """The maxima, and the pixel of its image that each comes from, or -1."""
    batch, channels, height, width = input.shape
    rows = _pixel_rows(input)
    pixels = torch.arange(len(rows) - 1, device=input.device).view(batch, height, width)
    winners = pixels.new_full((len(rois), *bins, channels), len(rows) - 1)
    scaled = rois[:, 1:].cpu() * scale
    corners = (scaled.trunc() + (scaled.frac() * 2).trunc()).nan_to_num().clamp(-_FAR, _FAR).long()  # halves round away
    for k, (roi, (x1, y1, x2, y2)) in enumerate(zip(rois.tolist(), corners.tolist())):
        if not (all(map(math.isfinite, roi)) and 0 <= roi[0] < batch):
            continue
        x_spans = _bin_spans(x1, x2, bins[1], width, rois.dtype)
        for bin_y, y_span in enumerate(_bin_spans(y1, y2, bins[0], height, rois.dtype)):
            for bin_x, x_span in enumerate(x_spans):
                window = pixels[int(roi[0]), y_span, x_span].flatten()
                if len(window):
                    winners[k, bin_y, bin_x] = window[rows.detach()[window].argmax(0)]
    pooled = rows.gather(0, winners.flatten(0, 2)).view(winners.shape).to(input.dtype)
    winners = (winners % (height * width)).where(winners < len(rows) - 1, -1).int()
    return pooled.permute(0, 3, 1, 2), winners.permute(0, 3, 1, 2)


def _bin_spans(first: int, last: int, bins: int, size: int, dtype: torch.dtype) -> list[slice]:
    edges = torch.arange(bins + 1, dtype=dtype) * (torch.tensor(max(last - first + 1, 1), dtype=dtype) / bins)
    begins, ends = ((first + rounded.long()).clamp(0, size).tolist() for rounded in (edges.floor(), edges.ceil()))
    return [slice(begin, end) for begin, end in zip(begins, ends[1:])]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    batch, channels, height, width = input.shape
    out_channels, group_channels, *kernel = weight.shape
    dtype, taps = wide_dtype(input.dtype), math.prod(kernel)
    offset_groups = offset.shape[1] // (2 * taps)

    def count(size: int, dim: int) -> Tensor:
        """0 .. size - 1 along one of the dimensions [B, out_y, out_x, tap_y, tap_x, offset group]."""
        return torch.arange(size, device=input.device).view([size if i == dim else 1 for i in range(6)])

    def per_sample(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).unflatten(1, (offset_groups, *kernel)).permute(0, 4, 5, 2, 3, 1)

    neighbours = []
    for axis in range(2):
        shift = per_sample(offset[:, axis::2])
        whole = shift.detach().floor()
        low = count(offset.shape[2 + axis], 1 + axis) * stride[axis] + count(kernel[axis], 3 + axis) * dilation[axis]
        low = low - padding[axis] + whole.nan_to_num(-_FAR).clamp(-_FAR, _FAR).long()
        neighbours.append([(low, 1 - (shift - whole)), (low + 1, shift - whole)])

    rows = _pixel_rows(input).reshape(-1, channels // offset_groups)
    columns = rows.new_zeros(())
    for y, y_weight in neighbours[0]:
        for x, x_weight in neighbours[1]:
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            index = ((count(batch, 0) * height + y) * width + x) * offset_groups + count(offset_groups, 5)
            pixels = rows.index_select(0, index.where(inside, len(rows) - 1).flatten())
            columns = columns + pixels.view(*index.shape, rows.shape[1]) * (y_weight * x_weight)[..., None]
    if mask is not None:
        columns = columns * per_sample(mask)[..., None]
    groups = channels // group_channels
    columns = columns.reshape(*columns.shape[:3], taps, groups, group_channels)
    weights = weight.to(dtype).reshape(groups, out_channels // groups, group_channels, taps)
    output = torch.einsum("byxkgc,gock->byxgo", columns, weights).flatten(3)
    return channels_last((output if bias is None else output + bias).permute(0, 3, 1, 2).to(input.dtype))


def _iou(box: Tensor, others: Tensor) -> Tensor:
    """Of [..., 4] boxes that broadcast."""
    box, others = box.to(wide_dtype(box.dtype)), others.to(wide_dtype(box.dtype))
    shared = (box[..., 2:].minimum(others[..., 2:]) - box[..., :2].maximum(others[..., :2])).clamp(min=0).prod(-1)
    return shared / ((box[..., 2:] - box[..., :2]).prod(-1) + (others[..., 2:] - others[..., :2]).prod(-1) - shared)


def keep_mask(boxes: Tensor, valid: Tensor | None, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    device, boxes = boxes.device, boxes.cpu()  # the loop is serial, so it belongs on the host
    keep = torch.ones(boxes.shape[:2], dtype=torch.bool) if valid is None else valid.cpu().clone()
    groups = torch.zeros(keep.shape) if groups is None else groups.cpu()
    for i in range(keep.shape[1]):
        if keep[:, i].any():
            overlapping = _iou(boxes[:, i, None], boxes[:, i + 1 :]).double() > threshold
            keep[:, i + 1 :] &= ~(overlapping & keep[:, i, None] & (groups[:, i + 1 :] == groups[:, i, None]))
    return (keep & (keep.cumsum(1) <= limit)).to(device)


def match_boxes(boxes: Tensor, gt_boxes: Tensor, gt_valid: Tensor, low: float, high: float, rescue: bool) -> Tensor:
    best = boxes.new_full((len(gt_boxes), boxes.shape[-2]), -1, dtype=wide_dtype(boxes.dtype))
    matches = torch.full_like(best, BACKGROUND, dtype=torch.int64)
    rescued = torch.zeros_like(best, dtype=torch.bool)
    for gt in range(gt_boxes.shape[1] if best.numel() else 0):
        overlaps = _iou(gt_boxes[:, gt, None], boxes).nan_to_num(-1).where(gt_valid[:, gt, None], -1)
        if rescue:
            rescued |= (overlaps == overlaps.amax(1, keepdim=True)) & (overlaps > 0)
        matches, best = matches.where(overlaps <= best, gt), best.maximum(overlaps)
    return matches.where(rescued | (best >= high), torch.where(best < low, BACKGROUND, IGNORED))
