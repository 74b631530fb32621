"""For each op, small random problems that make all of its kernels run, with what they should give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from detector.ops import box_iou_rotated, deform_conv2d, deform_roi_pool, reference, roi_pool, soft_nms
from detector.ops.cpu import widened, winograd
from detector.ops.cpu.stem import stem
from detector.ops.deform_roi_pool import mmcv_deform_roi_pool, pyramid_deform_roi_pool
from detector.ops.fused.bias_act import bias_act, plain_bias_act
from detector.ops.fused.fold import FrozenNorm, Layer, fold, plain_fold
from detector.ops.fused.group_norm import group_norm
from detector.ops.match import match_boxes
from detector.ops.nms import keep_mask
from detector.ops.roi_align import pyramid_roi_align
from detector.ops.roi_pool import mmcv_roi_pool

# CUDA has one build of a kernel for counts that allow 16-byte loads, and one for the rest.
_CHANNELS = (72, 5)


@dataclass
class Problem:
    """Both functions take the features, which have the dtype under test, and then the other tensors."""

    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    features: list[Tensor]
    others: Sequence[Tensor] = ()


def _boxes(generator: Generator, *shape: int) -> Tensor:
    """In and around an image of 100 px."""
    corners = torch.rand(*shape, 2, generator=generator) * 100 - 20
    return torch.cat([corners, corners + 4 + torch.rand(*shape, 2, generator=generator) * 60], -1)


def _rotated_boxes(generator: Generator, *shape: int) -> Tensor:
    boxes, angles = _boxes(generator, *shape), torch.rand(*shape, 1, generator=generator) * 360 - 180
    return torch.cat([boxes[..., :2], boxes[..., 2:] - boxes[..., :2], angles], -1)


def _rois(generator: Generator) -> Tensor:
    return torch.cat([torch.arange(24)[:, None] % 2, _boxes(generator, 24)], 1)


def _roi_align(generator: Generator) -> Iterator[Problem]:
    def pool(op: Callable[..., Tensor], ratio: int, fine: Tensor, coarse: Tensor, *rois_and_levels: Tensor) -> Tensor:
        return op([fine, coarse], [0.25, 0.125], *rois_and_levels, (3, 4), ratio, ratio > 0)

    for channels, ratio in zip(_CHANNELS, (2, -1)):
        maps = [torch.randn(2, channels, size, size + 1, generator=generator) for size in (24, 12)]
        ours, oracle = (partial(pool, op, ratio) for op in (pyramid_roi_align, reference.pyramid_roi_align))
        yield Problem(ours, oracle, maps, [_rois(generator), torch.arange(24) // 12])


def _roi_pool(generator: Generator) -> Iterator[Problem]:
    def plain(mmcv_bins: bool, input: Tensor, rois: Tensor) -> Tensor:
        return reference.roi_pool(input, rois, (3, 4), 0.25, mmcv_bins)[0]

    for channels, mmcv_bins in zip(_CHANNELS, (False, True)):
        yield Problem(
            partial(mmcv_roi_pool if mmcv_bins else roi_pool, output_size=(3, 4), spatial_scale=0.25),
            partial(plain, mmcv_bins),
            [torch.randn(2, channels, 24, 25, generator=generator)],
            [_rois(generator)],
        )


def _deform_roi_pool(generator: Generator) -> Iterator[Problem]:
    def on_pyramid(op: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        fine, coarse, offset, mask, rois, levels = tensors
        return op([fine, coarse], [0.25, 0.125], rois, levels, offset, mask, (3, 4), -1, 0.1)

    plain = partial(reference.pyramid_deform_roi_pool, dcnv2_sampling=False, cells=1)
    ours, oracle = (partial(on_pyramid, op) for op in (pyramid_deform_roi_pool, plain))
    shapes = (2, _CHANNELS[0], 24, 25), (2, _CHANNELS[0], 12, 13), (8, 2, 3, 4), (8, 1, 3, 4)
    yield Problem(ours, oracle, _normal(generator, *shapes), [_rois(generator)[:8], torch.arange(8) // 4])

    def position_sensitive(input: Tensor, offset: Tensor, rois: Tensor) -> Tensor:
        return deform_roi_pool(input, rois, offset, (3, 4), 0.25, 3, 0.1, sampling="dcnv2", group_size=2)

    def plain_position_sensitive(input: Tensor, offset: Tensor, rois: Tensor) -> Tensor:
        by_cell = input.unflatten(1, (-1, 4)).transpose(1, 2).flatten(1, 2)
        return reference.pyramid_deform_roi_pool([by_cell], [0.25], rois, None, offset, None, (3, 4), 3, 0.1, True, 2)

    tensors = _normal(generator, (2, 8 * _CHANNELS[1], 24, 25), (8, 4, 3, 4))  # two offset groups
    yield Problem(position_sensitive, plain_position_sensitive, tensors, [_rois(generator)[:8]])

    yield Problem(
        lambda input, offset, rois: mmcv_deform_roi_pool(input, rois, offset, (3, 4), 0.25, 2, 0.1),
        lambda input, offset, rois: plain(
            [input], [0.25], rois, None, offset, None, (3, 4), 2, 0.1, mmcv_gradient=True
        ),
        _normal(generator, (2, _CHANNELS[1], 12, 13), (8, 2, 3, 4)),
        [_rois(generator)[:8]],
    )


def _deform_conv(generator: Generator) -> Iterator[Problem]:
    for channels in _CHANNELS:
        shapes = (2, 2 * channels, 9, 11), (2, 36, 9, 11), (8, 2 * channels, 3, 3), (8,), (2, 18, 9, 11)
        yield Problem(
            lambda input, offset, weight, bias, mask: deform_conv2d(input, offset, weight, bias, 1, 1, 1, mask),
            partial(reference.deform_conv2d, stride=(1, 1), padding=(1, 1), dilation=(1, 1)),
            _normal(generator, *shapes),
        )


def _nms(generator: Generator) -> Iterator[Problem]:
    ours, oracle = (partial(op, threshold=0.5, limit=150) for op in (keep_mask, reference.keep_mask))
    valid, groups = torch.rand(2, 600, generator=generator) < 0.9, (torch.arange(600) // 400).expand(2, -1)
    yield Problem(ours, oracle, [_boxes(generator, 2, 600)], [valid, groups])
    ours, oracle = (partial(op, threshold=0.5, limit=600) for op in (keep_mask, reference.keep_mask))
    yield Problem(ours, oracle, [_boxes(generator, 2, 600)], [valid, groups])  # CUDA sweeps each group by itself
    yield Problem(ours, oracle, [_rotated_boxes(generator, 1, 300)], [valid[:1, :300], groups[:1, 200:500]])


def _box_iou_rotated(generator: Generator) -> Iterator[Problem]:
    def plain(boxes: Tensor, others: Tensor) -> Tensor:
        return reference.box_iou_rotated(boxes, others).detach()

    yield Problem(box_iou_rotated, plain, [_rotated_boxes(generator, 2, count) for count in (20, 270)])


def _soft_nms(generator: Generator) -> Iterator[Problem]:
    def ours(method: str, boxes: Tensor, scores: Tensor) -> Tensor:
        kept, lowered = soft_nms(boxes, scores, 0.3, 0.5, 0.05, method)
        return torch.zeros_like(scores).index_copy(0, kept, lowered)

    def plain(method: str, boxes: Tensor, scores: Tensor) -> Tensor:
        order, lowered = reference.soft_nms(boxes.detach(), scores, 0.3, 0.5, 0.05, method)
        return lowered * torch.isin(torch.arange(len(scores)), order)

    for method in reference.SOFT_NMS_METHODS:
        boxes, scores = _boxes(generator, 100), torch.rand(100, generator=generator)
        yield Problem(partial(ours, method), partial(plain, method), [boxes], [scores])


def _match(generator: Generator) -> Iterator[Problem]:
    ours, oracle = (partial(op, low=0.3, high=0.7, rescue=True) for op in (match_boxes, reference.match_boxes))
    boxes = [_boxes(generator, 700), _boxes(generator, 2, 9)]
    yield Problem(ours, oracle, boxes, [torch.rand(2, 9, generator=generator) < 0.8])


def _winograd(generator: Generator) -> Iterator[Problem]:
    def plain(input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return torch.conv2d(input, weight, bias, padding=1) + residual

    for size in ((13, 15), (47, 45)):  # few tiles and many take different ways
        shapes = (2, 64, *size), (80, 64, 3, 3), (80,), (2, 80, *size)
        yield Problem(winograd.conv2d, plain, _normal(generator, *shapes))


def _conv_gradient(generator: Generator) -> Iterator[Problem]:
    def ours(input: Tensor, weight: Tensor, groups: int) -> Tensor:
        # With AMX, `widened.conv2d` would leave bf16 to PyTorch.
        return widened.WidenedConvolution.apply(input, weight, None, (2, 2), (1, 1), (1, 1), groups)

    for groups, weight in ((1, (128, 64, 3, 3)), (64, (64, 1, 5, 5))):
        plain = partial(torch.conv2d, stride=2, padding=1, groups=groups)
        yield Problem(partial(ours, groups=groups), plain, _normal(generator, (2, 64, 13, 16), weight))


def _stem(generator: Generator) -> Iterator[Problem]:
    def plain(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.max_pool2d(torch.conv2d(images, weight, bias, 2, 3), 3, 2, 1).relu().detach()

    yield Problem(stem, plain, _normal(generator, (2, 3, 70, 37), (64, 3, 7, 7), (64,)))


def _bias_act(generator: Generator) -> Iterator[Problem]:
    def run(op: Callable[..., Tensor], sums: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return op(sums.clone(), bias, residual, True)

    for channels in _CHANNELS:
        shapes = (2, max(8, channels), 5, 7), (channels,), (2, channels, 5, 7)
        yield Problem(partial(run, bias_act), partial(run, plain_bias_act), _normal(generator, *shapes))


def _fold(generator: Generator) -> Iterator[Problem]:
    def run(op: Callable[..., Any], first: Tensor, second: Tensor, *norm: Tensor) -> Tensor:
        wide = norm[0].dtype
        layers = [Layer(first.to(wide), FrozenNorm(norm[0], norm[1], norm[2], norm[3].exp(), 1e-5))]
        (weight, shift), (other, _) = op([*layers, Layer(second.to(wide), None, padding=3)], first.dtype)
        return torch.cat([weight.flatten(), shift, other[:5].flatten(), other[5:].sum()[None]])

    def plain(layers: list[Layer], dtype: torch.dtype) -> Any:
        return [plain_fold(layer, dtype) for layer in layers]

    for channels in _CHANNELS:
        weights = _normal(generator, (6, channels, 3, 3), (5, channels, 1, 1))
        yield Problem(partial(run, fold), partial(run, plain), weights, _normal(generator, *[(6,)] * 4))


def _group_norm(generator: Generator) -> Iterator[Problem]:
    def run(op: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return op(input, 2, weight, bias, 1e-5)

    for channels in _CHANNELS:
        operands = _normal(generator, (2, 2 * channels, 23, 25), (2 * channels,), (2 * channels,))
        yield Problem(partial(run, group_norm), partial(run, torch.group_norm), operands)


def _normal(generator: Generator, *shapes: Sequence[int]) -> list[Tensor]:
    return [torch.randn(shape, generator=generator) for shape in shapes]


PROBLEMS = {
    "conv_gradient": _conv_gradient,
    "deform_conv": _deform_conv,
    "deform_roi_pool": _deform_roi_pool,
    "bias_act": _bias_act,
    "box_iou_rotated": _box_iou_rotated,
    "fold": _fold,
    "group_norm": _group_norm,
    "match": _match,
    "nms": _nms,
    "roi_align": _roi_align,
    "roi_pool": _roi_pool,
    "soft_nms": _soft_nms,
    "stem": _stem,
    "winograd": _winograd,
}
