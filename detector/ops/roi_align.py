"""RoIAlign, on one map or on a pyramid in one launch. B images, C channels, K RoIs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import Pair, check_pyramid, checked_rois, pair
from detector.ops.backend.cuda import BLOCK, TEAM
from detector.ops.backend.launch import launch, widest_pack
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import cast, channels_last, empty_channels_last, in_layout_of, wide_dtype

_PATCH_HEIGHT, _PATCH_WIDTH, _ROUNDS = 4, 8, 4  # as in roi_align.cu


@public_op
def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """torchvision's `roi_align`: [K, C, *output_size] in the dtype and layout of `input`, whatever the boxes' dtype."""
    return _pool(input, boxes, pair(output_size), spatial_scale, sampling_ratio, aligned)


class RoIAlign(torchvision.ops.RoIAlign):
    """torchvision's module on our op."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


@torch.jit.ignore
def _pool(
    input: Tensor, boxes: Tensor | list[Tensor], bins: tuple[int, int], scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    rois = checked_rois("roi_align", input, boxes, bins)
    return in_layout_of(input, _operator([input], [scale], rois, None, bins, sampling_ratio, aligned))


@torch.jit.ignore
@public_op
def pyramid_roi_align(
    maps: list[Tensor],
    scales: list[float],
    rois: Tensor,
    levels: Tensor | None,
    bins: tuple[int, int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Pool RoI k from `maps[levels[k]]`. The up to eight maps share dtype, B and C. The result is channels-last."""
    check_pyramid("roi_align", maps, scales, rois, levels)
    rois, levels = rois.to(wide_dtype(maps[0].dtype)), cast(levels, torch.int64)
    return _operator(maps, scales, rois, levels, bins, sampling_ratio, aligned)


def _forward(maps: list[Tensor], scales: Any, rois: Tensor, levels: Any, bins: Sequence[int], *sampling: Any) -> Tensor:
    pooled = _empty_result(maps, scales, rois, levels, bins)
    maps = [channels_last(level) for level in maps]
    _launch("forward", maps, pooled, scales, rois, levels, *sampling)
    return pooled


def _empty_result(maps: list[Tensor], scales: Any, rois: Tensor, levels: Any, bins: Sequence[int], *_: Any) -> Tensor:
    return empty_channels_last((rois.shape[0], maps[0].shape[1], *bins), maps[0])


@torch.library.custom_op("detector::roi_align_backward", mutates_args=())
def _backward(
    grad: Tensor,
    shapes: Sequence[int],
    scales: Sequence[float],
    rois: Tensor,
    levels: Tensor | None,
    sampling_ratio: int,
    aligned: bool,
) -> list[Tensor]:
    grad_maps = _empty_maps(grad, shapes)
    _launch("backward", grad_maps, channels_last(grad), scales, rois, levels, sampling_ratio, aligned)
    return grad_maps


def _empty_maps(grad: Tensor, shapes: Sequence[int], *_: Any) -> list[Tensor]:
    """`shapes` holds four sizes for each map, since a custom op takes no nested list."""
    return [empty_channels_last(shapes[i : i + 4], grad) for i in range(0, len(shapes), 4)]


_backward.register_fake(_empty_maps)


def _launch(kernel: str, maps: list[Tensor], pooled: Tensor, *arguments: Any) -> None:
    scales, rois, levels, sampling_ratio, aligned = arguments
    count, channels, bins_y, bins_x = pooled.shape
    fields = {
        "maps" if kernel == "forward" else "grad_maps": maps,
        "heights": [level.shape[2] for level in maps],
        "widths": [level.shape[3] for level in maps],
        "scales": scales,
        "rois": rois.contiguous(),
        "levels": None if levels is None else levels.contiguous(),
        "pooled": pooled,
        "level_count": len(maps),
        "batch": maps[0].shape[0],
        "channels": channels,
        "roi_count": count,
        "bins_y": bins_y,
        "bins_x": bins_x,
        "sampling_ratio": sampling_ratio,
        "aligned": aligned,
    }
    pack, threads = widest_pack([pooled, *maps], channels), count * bins_y * bins_x * TEAM
    if kernel == "backward":
        patches = sum(math.ceil(one.shape[2] / _PATCH_HEIGHT) * math.ceil(one.shape[3] / _PATCH_WIDTH) for one in maps)
        threads = len(maps[0]) * patches * math.ceil(channels / (_ROUNDS * TEAM * pack)) * BLOCK
    launch("roi_align", kernel, pooled, fields, threads, pack)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    maps, ctx.scales, rois, levels, _, ctx.sampling_ratio, ctx.aligned = inputs
    ctx.shapes = [size for level in maps for size in level.shape]
    ctx.save_for_backward(rois, levels)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rois, levels = ctx.saved_tensors
    grad_maps = _backward(grad, ctx.shapes, ctx.scales, rois, levels, ctx.sampling_ratio, ctx.aligned)
    return grad_maps, None, None, None, None, None, None


_operator = Operator("roi_align", "roi_align", _forward, _empty_result, reference.pyramid_roi_align)
_operator.custom_op.register_autograd(_differentiate, setup_context=_save)
