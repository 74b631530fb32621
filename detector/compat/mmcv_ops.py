"""Our ops with the signatures of the functions in `mmcv.ops`. Errors have the types that mmcv's tests expect."""

import torch
from torch import Tensor

from detector import ops
from detector.compat.convolution import original_deform_conv2d
from detector.compat.max_roi_align import max_roi_align
from detector.ops.arguments import Pair, pair
from detector.ops.deform_roi_pool import mmcv_deform_roi_pool
from detector.ops.roi_pool import mmcv_roi_pool


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    assert pool_mode in ("avg", "max"), f"pool_mode must be 'avg' or 'max', not {pool_mode!r}"
    _check_rois(rois)
    if pool_mode == "max":
        return max_roi_align(input, rois, pair(output_size), spatial_scale, sampling_ratio, aligned)[0]
    return ops.roi_align(input, rois, output_size, spatial_scale, sampling_ratio, bool(aligned)).contiguous()


def roi_pool(input: Tensor, rois: Tensor, output_size: Pair, spatial_scale: float = 1.0) -> Tensor:
    _check_rois(rois)
    return mmcv_roi_pool(input, rois, output_size, spatial_scale).contiguous()


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    _check_rois(rois)
    if offset is not None and offset.shape == (0,):  # mmcv's other way to say None
        offset = None
    return mmcv_deform_roi_pool(
        input, rois, offset, output_size, spatial_scale, int(sampling_ratio), gamma
    ).contiguous()


def _check_rois(rois: Tensor) -> None:
    assert rois.shape[1:] == (5,), f"rois must be rows of (image, x1, y1, x2, y2), but have shape {list(rois.shape)}"


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """DCN v1. Our op chooses its own chunks, so `im2col_step` is only checked."""
    input = _checked_input(input, offset, weight, groups)
    assert bias is False, "deform_conv2d has no bias"
    assert len(input) <= im2col_step or len(input) % im2col_step == 0, "batch size must be divisible by im2col_step"
    return original_deform_conv2d(input, offset, None, weight, None, stride, padding, dilation, deform_groups)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    input = _checked_input(input, offset, weight, groups)
    axes = zip(input.shape[2:], weight.shape[2:], pair(stride), pair(padding), pair(dilation))
    height, width = ((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)
    offset, mask = _leading_values(offset, height, width), _leading_values(mask, height, width)
    return original_deform_conv2d(input, offset, mask, weight, bias, stride, padding, dilation, deform_groups)


def _checked_input(input: Tensor, offset: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Return `input` in the dtype of the convolution. Outside autocast, mmcv takes that from the offsets."""
    if input.dim() != 4:
        raise ValueError(f"input must have shape [B, C, H, W], not {list(input.shape)}")
    if input.shape[1] != groups * weight.shape[1]:
        raise RuntimeError(f"input has {input.shape[1]} channels, but weight needs {groups} x {weight.shape[1]}")
    return input if torch.is_autocast_enabled(input.device.type) else input.to(offset.dtype)


def _leading_values(maps: Tensor, height: int, width: int) -> Tensor:
    """Reread each image's first values as maps of the output's size, if `maps` are larger.

    mmcv's kernel does so, for it never checks the size. mmdet's DyHead and its checkpoints depend on that.
    """
    if maps.dim() != 4 or min(height, width) < 1 or maps.shape[2] * maps.shape[3] <= height * width:
        return maps
    return maps.flatten(1)[:, : maps.shape[1] * height * width].unflatten(1, (-1, height, width))
