"""Deformable RoI pooling, on one map or on a pyramid in one launch. B images, C channels, K RoIs, G offset groups."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import Pair, check_floats, check_pyramid, check_shape, checked_rois, pair
from detector.ops.backend.launch import launch_teams
from detector.ops.backend.sources import DTYPES
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import Sums, cast, channels_last, empty_channels_last, in_layout_of, largest, wide_dtype

_OP = "deform_roi_pool"


@public_op
def deform_roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    offset: Tensor | None,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    gamma: float = 0.1,
    mask: Tensor | None = None,
    sampling: str = "mmcv",
    group_size: int = 1,
) -> Tensor:
    """Pool each box into bins that its offsets move: [K, C, *output_size] in the dtype and layout of `input`.

    `offset` is [K, 2 * G, *output_size], as (dx, dy) for each of G equal groups of channels, in units of `gamma` times
    the box's width and height. `mask`, of shape [K, G, *output_size], multiplies the bins. Both may have any dtype.

    With `sampling="mmcv"` and no offsets this is the aligned `roi_align`. "dcnv2" samples as the DCNv2 extension does;
    kernels/deform_roi_pool.h lists the differences. With a `group_size` of S it is position-sensitive: `input` has
    C * S * S channels, and a bin in cell (y, x) of the box reads channel (c * S + y) * S + x for its channel c.
    """
    bins = pair(output_size)
    return _pool(input, boxes, offset, mask, bins, spatial_scale, sampling_ratio, gamma, sampling, group_size, False)


def mmcv_deform_roi_pool(
    input: Tensor, boxes: Tensor, offset: Tensor | None, output_size: Pair, scale: float, ratio: int, gamma: float
) -> Tensor:
    """`deform_roi_pool` with mmcv's gradient for the offsets, which differs from the true one at the map's border."""
    return _pool(input, boxes, offset, None, pair(output_size), scale, ratio, gamma, "mmcv", 1, True)


@torch.jit.ignore
def _pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    offset: Tensor | None,
    mask: Tensor | None,
    bins: tuple[int, int],
    scale: float,
    sampling_ratio: int,
    gamma: float,
    sampling: str,
    cells: int,
    mmcv_gradient: bool,
) -> Tensor:
    rois = checked_rois(_OP, input, boxes, bins)
    if sampling not in ("mmcv", "dcnv2"):
        raise ValueError(f"{_OP}: sampling must be 'mmcv' or 'dcnv2', not {sampling!r}")
    if cells < 1 or input.shape[1] % cells**2:
        raise ValueError(f"{_OP}: the square of group_size ({cells}) must divide the channels ({input.shape[1]})")
    channels = input.shape[1] // cells**2
    _check_offset_and_mask(input, channels, rois, offset, mask, bins)
    features = input
    if cells > 1:  # the kernel wants the channels of a cell side by side
        features = input.unflatten(1, (channels, cells**2)).permute(0, 3, 4, 2, 1).flatten(3).permute(0, 3, 1, 2)
    settings = bins, sampling_ratio, gamma, sampling == "dcnv2", cells, mmcv_gradient
    return in_layout_of(input, _operator([channels_last(features)], [scale], rois, None, offset, mask, *settings))


@torch.jit.ignore
@public_op
def pyramid_deform_roi_pool(
    maps: list[Tensor],
    scales: list[float],
    rois: Tensor,
    levels: Tensor | None,
    offset: Tensor | None,
    mask: Tensor | None,
    bins: tuple[int, int],
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    """Pool RoI k from `maps[levels[k]]`, with mmcv's sampling. It takes what `pyramid_roi_align` does, and offsets."""
    check_pyramid(_OP, maps, scales, rois, levels)
    _check_offset_and_mask(maps[0], maps[0].shape[1], rois, offset, mask, bins)
    rois, levels = rois.detach().to(wide_dtype(maps[0].dtype)), cast(levels, torch.int64)
    return _operator(maps, scales, rois, levels, offset, mask, bins, sampling_ratio, gamma, False, 1, False)


def _check_offset_and_mask(
    input: Tensor, channels: int, rois: Tensor, offset: Tensor | None, mask: Tensor | None, bins: tuple[int, int]
) -> None:
    check_floats(_OP, input=input, offset=offset, mask=mask)
    check_shape(_OP, "offset", offset, rois.shape[0], "2 * offset groups", *bins)
    found = 2 if offset is None else offset.shape[1]
    if found == 0 or found % 2 or channels % (found // 2):
        raise ValueError(f"{_OP}: offset has {found} channels, not twice a divisor of the {channels} pooled ones")
    check_shape(_OP, "mask", mask, rois.shape[0], found // 2, *bins)


def _forward(maps: list[Tensor], *arguments: Any) -> Tensor:
    pooled = _empty_result(maps, *arguments)
    _launch("forward", pooled, {}, maps, *arguments[:10])  # without `mmcv_gradient`
    return pooled


def _empty_result(maps: list[Tensor], scales: Any, rois: Tensor, *rest: Any) -> Tensor:
    _levels, _offset, _mask, bins, _ratio, _gamma, _dcnv2_sampling, cells, *_ = rest
    return empty_channels_last((rois.shape[0], maps[0].shape[1] // cells**2, *bins), maps[0])


@torch.library.custom_op("detector::deform_roi_pool_backward", mutates_args=())
def _backward(
    grad: Tensor,
    maps_need_grad: bool,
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
) -> list[Tensor]:
    """The gradients of offset and mask where there are any, then those of the maps if they are needed."""

    @functools.cache
    def bound() -> Tensor:
        """As if every bin fell on one pixel."""
        return largest(grad) * (1 if mask is None else largest(mask)) * grad[:, 0].numel()

    sums = [Sums(level.shape, grad, bound) for level in maps] if maps_need_grad else []
    grad_offset, grad_mask = (None if one is None else one.new_empty(one.shape) for one in (offset, mask))
    gradients = {
        "grad_maps": [level.map for level in sums],
        "units": [level.unit for level in sums],
        "grad_offset": grad_offset,
        "grad_mask": grad_mask,
        "mmcv_gradient": mmcv_gradient,
    }
    arguments = maps, scales, rois, levels, offset, mask, bins, sampling_ratio, gamma, dcnv2_sampling, cells
    _launch(sums[0].kernel if sums else "backward", channels_last(grad), gradients, *arguments)
    return [one for one in (grad_offset, grad_mask) if one is not None] + [level.result() for level in sums]


@_backward.register_fake
def _empty_gradients(grad: Tensor, maps_need_grad: bool, maps: list[Tensor], *rest: Any) -> list[Tensor]:
    _scales, _rois, _levels, offset, mask, *_ = rest
    grad_maps = [empty_channels_last(level.shape, grad) for level in maps] if maps_need_grad else []
    return [one.new_empty(one.shape) for one in (offset, mask) if one is not None] + grad_maps


def _launch(kernel: str, pooled: Tensor, gradients: dict[str, Any], maps: list[Tensor], *arguments: Any) -> None:
    scales, rois, levels, offset, mask, (bins_y, bins_x), sampling_ratio, gamma, dcnv2_sampling, cells = arguments
    maps = [channels_last(level) for level in maps]
    groups = 1 if offset is None else offset.shape[1] // 2
    items, group_channels = len(rois) * groups * bins_y * bins_x, pooled.shape[1] // groups
    if items >= 2**31:
        raise ValueError(f"{_OP}: the RoIs times their bins and offset groups must be fewer than 2^31, not {items}")
    fields = {
        "maps": maps,
        "heights": [level.shape[2] for level in maps],
        "widths": [level.shape[3] for level in maps],
        "scales": scales,
        "rois": rois.contiguous(),
        "levels": None if levels is None else levels.contiguous(),
        "pooled": pooled,
        "level_count": len(maps),
        "batch": maps[0].shape[0],
        "channels": pooled.shape[1],
        "offset_groups": groups,
        "group_channels": group_channels,
        "cells": cells,
        "items": items,
        "bins_y": bins_y,
        "bins_x": bins_x,
        "sampling_ratio": sampling_ratio,
        "dcnv2_sampling": dcnv2_sampling,
        "gamma": gamma,
    }
    if offset is not None:
        fields.update(offset=offset.contiguous(), offset_dtype=list(DTYPES).index(offset.dtype))
    if mask is not None:
        fields.update(mask=mask.contiguous(), mask_dtype=list(DTYPES).index(mask.dtype))
    launch_teams(_OP, kernel, [pooled, *maps], fields | gradients, items, group_channels)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    maps, ctx.scales, rois, levels, offset, mask, *ctx.settings = inputs
    ctx.maps_need_grad = any(level.requires_grad for level in maps)
    ctx.save_for_backward(rois, levels, offset, mask, *maps)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rois, levels, offset, mask, *maps = ctx.saved_tensors
    gradients = list(_backward(grad, ctx.maps_need_grad, maps, ctx.scales, rois, levels, offset, mask, *ctx.settings))
    grad_offset = None if offset is None else gradients.pop(0)
    grad_mask = None if mask is None else gradients.pop(0)
    grad_maps = gradients if ctx.maps_need_grad else [None] * len(maps)
    return grad_maps, None, None, None, grad_offset, grad_mask, *[None] * len(ctx.settings)


_operator = Operator(_OP, _OP, _forward, _empty_result, reference.pyramid_deform_roi_pool)
_operator.custom_op.register_autograd(_differentiate, setup_context=_save)
