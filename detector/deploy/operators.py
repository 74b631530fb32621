"""What PyTorch's exporter cannot translate, in standard ONNX operators. The values are those of a graph being built."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from onnxscript import FLOAT, INT64, UINT8, ir, opset19, script

from detector.batch import COARSEST_STRIDE

OPSET = 19  # the first with DeformConv
op: Any = opset19  # its annotations refuse the plain numbers and lists that it takes
_LONGEST_SIDE = 16000  # beyond it, a resized side may come out a pixel longer than the model's


def resizing(min_size: int, max_size: int, batch: bool) -> ir.Graph:
    """`make_batch` for one image, or for a batch of one size. Sizes are integers, since not all runtimes have fp64.

    The model's `int(side * (limit / reference))` is the exact quotient, rounded down, except that fp64 may put a whole
    quotient just below itself. It does where its division falls short by more than the product's rounding forgives.
    """
    limits = np.array([min_size, max_size], np.int64)
    forgiven = [Fraction(n - math.nextafter(n, 0)) / (2 * n) for n in range(1, max_size + 1)]
    # By twice the reference, plus 1 under max_size. Most are too small to matter, and are left out.
    cases = enumerate(product(range(1, _LONGEST_SIDE + 1), (min_size, max_size)), 2)
    shortfalls = {key: 1 - Fraction(limit / side) * side / limit for key, (side, limit) in cases}
    keys = np.array([key for key, value in shortfalls.items() if value > 2**-54], np.int32)
    shortfall_table, forgiven_table = (
        np.array(x, np.float32) * 2.0**53 for x in ([*map(shortfalls.get, keys)], forgiven)
    )

    @script()
    def resize(images: UINT8[...]) -> tuple[FLOAT[...], INT64[...], INT64[...]]:  # type: ignore
        original_size = op.Shape(images, start=2)
        short, long = op.ReduceMin(original_size, keepdims=0), op.ReduceMax(original_size, keepdims=0)
        bounded = op.Cast(short * max_size < long * min_size, to=INT64.dtype)  # 1 if max_size decides
        reference = short + bounded * (long - short)
        scaled = original_size * op.Gather(op.Constant(value=limits), bounded)
        size = op.Max(scaled / reference, 1)
        listed = op.Cast(op.Constant(value=keys), to=INT64.dtype) == 2 * reference + bounded
        shortfall = op.ReduceMax(op.Where(listed, op.Constant(value=shortfall_table), 0.0))
        slips = op.And(size * reference == scaled, shortfall > op.Gather(op.Constant(value=forgiven_table), size - 1))
        new_size = op.Max(size - op.Cast(slips, to=INT64.dtype), 1)
        padding = (new_size + COARSEST_STRIDE - 1) / COARSEST_STRIDE * COARSEST_STRIDE - new_size
        pixels = op.Resize(
            op.Cast(images, to=FLOAT.dtype),
            None,
            None,
            op.Concat(op.Shape(images, end=2), new_size, axis=0),
            mode="linear",
        )
        padded = op.Pad(pixels / 255, op.Concat([0, 0, 0, 0, 0, 0], padding, axis=0))
        width_first = op.Expand([1, 0], op.Concat(op.Shape(images, end=1), [2], axis=0))
        return padded, op.Gather(new_size, width_first), op.Gather(original_size, width_first)

    graph = ir.from_proto(resize.to_model_proto()).graph
    images = graph.inputs[0]
    images.shape = ir.Shape(["batch" if batch else 1, 3, "height", "width"])
    if not batch:
        image, axis = (
            ir.val("image", ir.DataType.UINT8, ir.Shape([3, "height", "width"])),
            ir.node("Constant", [], {"value_ints": [0]}),
        )
        graph.inputs[0] = image
        graph.insert_before(graph[0], [axis, ir.node("Unsqueeze", [image, axis.outputs[0]], outputs=[images])])
    return graph


def _deform_conv2d(
    input: Any,
    offset: Any,
    weight: Any,
    bias: Any,
    mask: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Any:
    _, group_channels, height, width = weight.shape
    geometry = {"kernel_shape": [height, width], "strides": stride, "pads": [*padding] * 2, "dilations": dilation}
    groups = {"group": input.shape[1] // group_channels, "offset_group": offset.shape[1] // (2 * height * width)}
    return op.DeformConv(input, weight, offset, bias, mask, **geometry, **groups)


def _poolers(rois: Any, levels: Any, bins: list[int], sampling_ratio: int, aligned: bool) -> tuple[Any, ...]:
    """The operator with its settings, and the RoIs' boxes, images and levels. That of a RoI of image -1 is -1."""
    mode = "half_pixel" if aligned else "output_half_pixel"
    settings = {"output_height": bins[0], "output_width": bins[1], "coordinate_transformation_mode": mode}
    images, boxes = op.Cast(op.Gather(rois, 0, axis=1), to=INT64.dtype), op.Gather(rois, [1, 2, 3, 4], axis=1)
    levels = op.Where(op.Less(images, 0), -1, 0 if levels is None else levels)
    return partial(op.RoiAlign, sampling_ratio=sampling_ratio, **settings), boxes, op.Max(images, 0), levels


def _roi_align(
    maps: Any, scales: list[float], rois: Any, levels: Any, bins: list[int], sampling_ratio: int, aligned: bool
) -> Any:
    """Each level pools its own RoIs. The results then return to the RoIs' order, with zeros for those of no level."""
    pool, boxes, images, levels = _poolers(rois, levels, bins, sampling_ratio, aligned)
    members, pooled = [], []
    for level, (features, scale) in enumerate(zip(maps, scales)):
        members.append(op.Gather(op.NonZero(op.Equal(levels, level)), 0))
        pooled.append(
            pool(features, op.Gather(boxes, members[-1]), op.Gather(images, members[-1]), spatial_scale=scale)
        )
    order, zeros = op.Concat(*members, axis=0), op.ConstantOfShape([1, maps[0].shape[1], *bins])
    places = op.ScatterElements(op.Expand(-1, op.Shape(levels)), order, op.Range(0, op.Size(order), 1))
    return op.Gather(op.Concat(*pooled, zeros, axis=0), places)


def _roi_align_in_fixed_shapes(
    maps: Any, scales: list[float], rois: Any, levels: Any, bins: list[int], sampling_ratio: int, aligned: bool
) -> Any:
    """Without NonZero: each level pools every RoI, those of other levels as empty boxes, and keeps its own."""
    pool, boxes, images, levels = _poolers(rois, levels, bins, sampling_ratio, aligned)
    pooled = 0.0
    for level, (features, scale) in enumerate(zip(maps, scales)):
        own = op.Unsqueeze(op.Equal(levels, level), [1])
        found = pool(features, op.Where(own, boxes, 0.0), images, spatial_scale=scale)
        pooled = op.Where(op.Unsqueeze(own, [2, 3]), found, pooled)
    return pooled


def _keep_mask(boxes: Any, valid: Any, groups: Any, threshold: float, limit: int) -> Any:
    """The operator shares boxes among its classes, so our lists are its images. It reads y first, which IoU ignores."""
    if valid is None or groups is not None:
        raise NotImplementedError("only keep_mask with `valid` and without `groups` has a translation")
    falling = op.Cast(op.Range(op.Gather(op.Shape(boxes), 1), 0, -1), to=FLOAT.dtype)
    scores = op.Where(valid, falling, 0.0)
    selected = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), limit, float(threshold), 0.5)
    kept = op.Gather(selected, [0, 2], axis=1)  # rows of list and slot
    marked = op.ScatterND(scores, kept, op.Neg(op.GatherND(scores, kept)))
    return op.Less(marked, 0.0)


def _stable_sort(input: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK breaks ties by index."""
    return op.TopK(
        input,
        [input.shape[dim]] if isinstance(input.shape[dim], int) else op.Gather(op.Shape(input), [dim]),
        axis=dim,
        largest=descending,
    )


def translations(batch: bool) -> dict[Any, Callable[..., Any]]:
    return {
        torch.ops.detector.deform_conv2d.default: _deform_conv2d,
        torch.ops.detector.roi_align.default: _roi_align_in_fixed_shapes if batch else _roi_align,
        torch.ops.detector.nms.default: _keep_mask,
        torch.ops.aten.sort.stable: _stable_sort,
    }
