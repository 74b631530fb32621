"""RoIPool. B images, C channels, K RoIs."""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor

from detector.ops import reference
from detector.ops.arguments import Pair, checked_rois, pair
from detector.ops.backend.launch import launch_teams
from detector.ops.dispatch import Operator, public_op
from detector.ops.tensors import Sums, channels_last, empty_channels_last, in_layout_of, largest


@public_op
def roi_pool(input: Tensor, boxes: Tensor | list[Tensor], output_size: Pair, spatial_scale: float = 1.0) -> Tensor:
    """torchvision's `roi_pool`: [K, C, *output_size] in the dtype and layout of `input`, whatever the boxes' dtype."""
    return _pool(input, boxes, pair(output_size), spatial_scale, False)


@public_op
def mmcv_roi_pool(input: Tensor, boxes: Tensor, output_size: Pair, spatial_scale: float = 1.0) -> Tensor:
    """`roi_pool` with mmcv's bins, which are cut from the box as given, where torchvision rounds the box first."""
    return _pool(input, boxes, pair(output_size), spatial_scale, True)


class RoIPool(torchvision.ops.RoIPool):
    """torchvision's module on our op."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)


@torch.jit.ignore
def _pool(input: Tensor, boxes: Tensor | list[Tensor], bins: tuple[int, int], scale: float, mmcv_bins: bool) -> Tensor:
    pooled, _ = _operator(input, checked_rois("roi_pool", input, boxes, bins), bins, scale, mmcv_bins)
    return in_layout_of(input, pooled)


def _forward(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, mmcv_bins: bool = False
) -> tuple[Tensor, Tensor]:
    pooled, winners = _empty_results(input, rois, bins)
    _launch("forward", channels_last(input), pooled, winners, rois, scale=scale, mmcv_bins=mmcv_bins)
    return pooled, winners


def _empty_results(input: Tensor, rois: Tensor, bins: Sequence[int], *_: object) -> tuple[Tensor, Tensor]:
    shape = (rois.shape[0], input.shape[1], *bins)
    return empty_channels_last(shape, input), empty_channels_last(shape, input, torch.int32)


@torch.library.custom_op("detector::roi_pool_backward", mutates_args=())
def _backward(grad: Tensor, shape: Sequence[int], winners: Tensor, rois: Tensor, scale: float) -> Tensor:
    sums = Sums(shape, grad, lambda: largest(grad) * grad[:, 0].numel())
    _launch(sums.kernel, sums.map, channels_last(grad), channels_last(winners), rois, scale=scale, unit=sums.unit)
    return sums.result()


_backward.register_fake(lambda grad, shape, *_: empty_channels_last(shape, grad))


def _launch(kernel: str, features: Tensor, pooled: Tensor, winners: Tensor, rois: Tensor, **settings: Any) -> None:
    count, channels, bins_y, bins_x = pooled.shape
    fields = {
        "map" if kernel == "forward" else "grad_map": features,
        "rois": rois.contiguous(),
        "pooled": pooled,
        "winners": winners,
        "batch": features.shape[0],
        "height": features.shape[2],
        "width": features.shape[3],
        "channels": channels,
        "roi_count": count,
        "bins_y": bins_y,
        "bins_x": bins_x,
        **settings,
    }
    launch_teams("roi_pool", kernel, [pooled, features, winners], fields, count * bins_y * bins_x, channels)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, rois, _, ctx.scale, _ = inputs
    ctx.shape = input.shape
    ctx.save_for_backward(output[1], rois)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    winners, rois = ctx.saved_tensors
    return _backward(grad, ctx.shape, winners, rois, ctx.scale), None, None, None, None


_operator = Operator("roi_pool", "roi_pool", _forward, _empty_results, reference.roi_pool)
_operator.custom_op.register_autograd(_differentiate, setup_context=_save)
