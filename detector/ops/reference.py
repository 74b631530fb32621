"""Every op in plain PyTorch: the oracle for the kernels, and the last resort where no compiled op runs.

The custom ops take their schemas from these signatures. The headers in kernels/ say what each computes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from detector.ops.tensors import channels_last, wide_dtype
from detector.portable.rotated import rotated_iou

BACKGROUND, IGNORED = -1, -2  # as in match.h
SOFT_NMS_METHODS = "naive", "linear", "gaussian"  # as in soft_nms.h
_FAR = 2**29  # as in numeric.h
_PAIRS_AT_A_TIME = 2**20  # of rotated boxes, each of which needs dozens of numbers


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


def pyramid_deform_roi_pool(
    maps: list[Tensor],
    scales: Sequence[float],
    rois: Tensor,
    levels: Tensor | None,
    offset: Tensor | None,
    mask: Tensor | None,
    bins: Sequence[int],
    sampling_ratio: int,
    gamma: float,
    dcnv2_sampling: bool,
    cells: int,
    mmcv_gradient: bool = False,
) -> Tensor:
    groups = 1 if offset is None else offset.shape[1] // 2
    group_channels = maps[0].shape[1] // (cells**2 * groups)
    items = len(rois), *bins, groups
    # Both as [K, bins_y, bins_x, G, ...], the shifts as (dy, dx).
    shifts = rois.new_zeros(*items, 2) if offset is None else offset.movedim(1, 3).unflatten(3, (groups, 2)).flip(4)
    factors = rois.new_ones(*items, 1) if mask is None else mask.movedim(1, 3)[..., None]
    shifts, factors = shifts.to(rois.dtype), factors.to(rois.dtype)
    bin_y, bin_x, group = torch.meshgrid(*(torch.arange(n, device=rois.device) for n in items[1:]), indexing="ij")
    cell = bin_y * cells // bins[0] * cells + bin_x * cells // bins[1]
    corners = rois[:, [2, 1, 4, 3]]
    if dcnv2_sampling:
        corners = _round_half_away(corners) + rois.new_tensor([0, 0, 1, 1])

    pooled = rois.new_zeros(*items, group_channels) + (shifts[:0].sum() + factors[:0].sum())  # a gradient without RoIs
    for level, (features, scale) in enumerate(zip(maps, scales)):
        batch, _, height, width = features.shape
        rows = _pixel_rows(features).unflatten(1, (cells**2 * groups, group_channels)).flatten(0, 1)
        pooled = pooled + rows[-1]
        starts, ends = (corners * scale - 0.5).split(2, 1)
        chosen = (rois[:, 0] >= 0) & (rois[:, 0] < batch) & (ends - starts).isfinite().all(1) & (group_channels > 0)
        if levels is not None:
            chosen &= levels == level
        lengths = (ends - starts).clamp(min=0.1) if dcnv2_sampling else ends - starts
        bin_sizes = lengths / rois.new_tensor(bins)
        grids = torch.full_like(starts, sampling_ratio) if sampling_ratio > 0 else bin_sizes.ceil().clamp(0, _FAR)
        for grid in {tuple(grid) for grid in grids[chosen].tolist()}:
            index = (chosen & (grids == grids.new_tensor(grid)).all(1)).nonzero()[:, 0]
            start, length, bin_size = (one[index].view(-1, 1, 1, 1, 2) for one in (starts, lengths, bin_sizes))
            origins = start + torch.stack([bin_y, bin_x], 3) * bin_size + gamma * length * shifts[index]
            y, *y_weights = _moved_taps(origins[..., :1], bin_size[..., :1], int(grid[0]), height, dcnv2_sampling)
            x, *x_weights = _moved_taps(origins[..., 1:], bin_size[..., 1:], int(grid[1]), width, dcnv2_sampling)
            y, x = y[..., :, None], x[..., None, :]  # together [k, bins_y, bins_x, G, taps_y, taps_x]
            pixels = (rois[index, 0].long().view(-1, 1, 1, 1, 1, 1) * height + y) * width + x
            taps = pixels * (cells**2 * groups) + (cell * groups + group)[..., None, None]
            taps = taps.where((y >= 0) & (x >= 0), len(rows) - 1).flatten(4).flatten(0, 3)
            weights, mmcvs = (
                (a[..., None] * b[..., None, :]).reshape(taps.shape) for a, b in zip(y_weights, x_weights)
            )
            if mmcv_gradient:
                weights = weights.detach() + (mmcvs - mmcvs.detach())
            means = functional.embedding_bag(taps, rows, per_sample_weights=weights, mode="sum")
            zero_or_nan = (0 * shifts[index].detach()).sum(4, keepdim=True)
            pooled = pooled.index_add(0, index, means.view(-1, *pooled.shape[1:]) * factors[index] + zero_or_nan)
    return channels_last(pooled.flatten(3).permute(0, 3, 1, 2).to(maps[0].dtype))


def _moved_taps(origins: Tensor, bin_sizes: Tensor, samples: int, size: int, dcnv2: bool) -> tuple[Tensor, ...]:
    """Pixels (-1 off the map), weights and the weights that mmcv differentiates, each [..., taps], along one axis.

    The bins begin at the [..., 1] origins.
    """
    steps = bin_sizes / max(samples, 1)
    if samples > 2 * size + 8 and (steps > 0.5).all():  # a huge box: begin at the map
        first = ((-1 - origins.detach()) / steps - 1).nan_to_num().clamp(0, _FAR).long()
        numbers = first + torch.arange(2 * size + 8, device=origins.device)
    else:
        numbers = torch.arange(max(samples, 1), device=origins.device)
    phase, margin = (0, 0.5) if dcnv2 else (0.5, 1)
    positions = origins + (numbers.to(origins.dtype) + phase) * steps
    inside = (positions >= -margin) & (positions <= size - 1 + margin) & (numbers < samples)
    unclamped, positions = positions, positions.where(inside & (positions >= 0), 0).clamp(max=size - 1)
    low = positions.long()
    high = (positions.ceil().long() if dcnv2 else low + 1).clamp(max=size - 1)
    fractions = (positions - low).where(high > low, 0)
    divisor = inside.sum(-1, keepdim=True).clamp(min=1) if dcnv2 else max(samples, 1)
    pixels = torch.cat([low.where(inside, -1), high.where(inside, -1)], -1)
    mmcvs = torch.cat([share.where(inside & (high > low), 0) for share in (high - unclamped, unclamped - low)], -1)
    return pixels, torch.cat([1 - fractions, fractions], -1) / divisor, mmcvs / divisor


def _round_half_away(values: Tensor) -> Tensor:
    """Round as C does. `Tensor.round` rounds halves to even."""
    return values.trunc() + (values.frac() * 2).trunc()


def roi_pool(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, mmcv_bins: bool = False
) -> tuple[Tensor, Tensor]:
    """The maxima, and the pixel of its image that each comes from, or -1."""
    batch, channels, height, width = input.shape
    rows = _pixel_rows(input)
    pixels = torch.arange(len(rows) - 1, device=input.device).view(batch, height, width)
    winners = pixels.new_full((len(rois), *bins, channels), len(rows) - 1)
    bin_spans = _mmcv_bin_spans if mmcv_bins else _bin_spans
    for k, roi in enumerate(rois.cpu()):
        if not (roi.isfinite().all() and 0 <= roi[0] < batch):
            continue
        x_spans = bin_spans(roi[1::2], scale, bins[1], width)
        for bin_y, y_span in enumerate(bin_spans(roi[2::2], scale, bins[0], height)):
            for bin_x, x_span in enumerate(x_spans):
                window = pixels[int(roi[0]), y_span, x_span].flatten()
                if len(window):
                    winners[k, bin_y, bin_x] = window[rows.detach()[window].argmax(0)]
    pooled = rows.gather(0, winners.flatten(0, 2)).view(winners.shape).to(input.dtype)
    winners = (winners % (height * width)).where(winners < len(rows) - 1, -1).int()
    return pooled.permute(0, 3, 1, 2), winners.permute(0, 3, 1, 2)


def _bin_spans(sides: Tensor, scale: float, bins: int, size: int) -> list[slice]:
    """The pixels of each bin along one axis, between a box's two sides."""
    first, last = _round_half_away(sides * scale).nan_to_num().clamp(-_FAR, _FAR).long().tolist()
    edges = torch.arange(bins + 1, dtype=sides.dtype) * (sides.new_tensor(max(last - first + 1, 1)) / bins)
    return _spans_between(first + edges.double(), size)


def _mmcv_bin_spans(sides: Tensor, scale: float, bins: int, size: int) -> list[slice]:
    start = sides[0] * scale
    length = (sides[1] + 1) * scale - start
    if not 0 < length < math.inf:
        return []
    return _spans_between(torch.arange(bins + 1, dtype=sides.dtype) * (length / bins) + start, size)


def _spans_between(edges: Tensor, size: int) -> list[slice]:
    begins, ends = (rounded.clamp(0, size).long().tolist() for rounded in (edges.floor(), edges.ceil()))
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
    """Of boxes [..., 4], or rotated ones [..., 5], that broadcast."""
    box, others = box.to(wide_dtype(box.dtype)), others.to(wide_dtype(box.dtype))
    if box.shape[-1] == 5:
        return rotated_iou(box, others, torch)
    shared = (box[..., 2:].minimum(others[..., 2:]) - box[..., :2].maximum(others[..., :2])).clamp(min=0).prod(-1)
    return shared / ((box[..., 2:] - box[..., :2]).prod(-1) + (others[..., 2:] - others[..., :2]).prod(-1) - shared)


def box_iou_rotated(boxes: Tensor, others: Tensor) -> Tensor:
    rows = boxes.split(max(1, _PAIRS_AT_A_TIME // max(1, others.numel() // 5)), -2)
    return torch.cat([_iou(part[..., None, :], others[..., None, :, :]) for part in rows], -2)


def keep_mask(boxes: Tensor, valid: Tensor | None, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    device, boxes = boxes.device, boxes.cpu()  # the loop is serial, so it belongs on the host
    keep = torch.ones(boxes.shape[:2], dtype=torch.bool) if valid is None else valid.cpu().clone()
    groups = torch.zeros(keep.shape) if groups is None else groups.cpu()
    for i in range(keep.shape[1]):
        if keep[:, i].any():
            overlapping = _iou(boxes[:, i, None], boxes[:, i + 1 :]).double() > threshold
            keep[:, i + 1 :] &= ~(overlapping & keep[:, i, None] & (groups[:, i + 1 :] == groups[:, i, None]))
    return (keep & (keep.cumsum(1) <= limit)).to(device)


def soft_nms(
    boxes: Tensor, scores: Tensor, threshold: float, sigma: float, min_score: float, method: str
) -> tuple[Tensor, Tensor]:
    """The kept boxes in the order in which they are taken, then -1; and the scores, lowered for those boxes."""
    order, lowered = torch.full_like(scores, -1, dtype=torch.int64), scores.to(wide_dtype(boxes.dtype), copy=True)
    candidates, current = torch.arange(len(scores), device=scores.device), lowered.clone()
    for step in range(len(scores)):
        if len(candidates) == 0:
            break
        best = current.argmax()
        taken = candidates[best]
        order[step], lowered[taken] = taken, current[best]
        overlaps = _iou(boxes[taken], boxes[candidates])
        if method == "gaussian":
            current = current * torch.exp(-(overlaps * overlaps) / sigma).where(overlaps > 0, 1)
        else:
            current = current * torch.where(overlaps >= threshold, 1 - overlaps if method == "linear" else 0, 1)
        stays = ~(current < min_score) & (candidates != taken)
        candidates, current = candidates[stays], current[stays]
    return order, lowered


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
