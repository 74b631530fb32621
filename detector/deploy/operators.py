"""What PyTorch's exporter cannot translate, in standard ONNX operators. The values are those of a graph being built."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import DOUBLE, FLOAT, INT64, UINT8, ir, opset19, script

from detector.batch import COARSEST_STRIDE

OPSET = 19  # the first with DeformConv
op: Any = opset19  # its annotations refuse the plain numbers and lists that it takes
_IMAGE: Any = UINT8[3, "height", "width"]  # type: ignore[misc]


def resizing(min_size: int, max_size: int) -> ir.Graph:
    """`make_batch` for one image. It is not traced, because tracing would compute the new size in fp32."""

    @script()
    def resize(image: _IMAGE) -> tuple[FLOAT[...], INT64[...], INT64[...]]:  # type: ignore
        original_size = op.Shape(image, start=1)
        sides = op.Cast(original_size, to=DOUBLE.dtype)  # in fp32, many sizes would come out a pixel apart
        # One division of pairs: OpenVINO gives the reciprocal where a single constant is divided.
        limits = op.Cast(op.Constant(value_ints=[min_size, max_size]), to=DOUBLE.dtype)
        scale = op.ReduceMin(limits / op.Concat(op.ReduceMin(sides), op.ReduceMax(sides), axis=0))
        size = op.Max(op.Cast(sides * scale, to=INT64.dtype), 1)
        padding = (size + COARSEST_STRIDE - 1) / COARSEST_STRIDE * COARSEST_STRIDE - size
        pixels = op.Unsqueeze(op.Cast(image, to=FLOAT.dtype), [0])
        pixels = op.Resize(pixels, None, None, op.Concat([1, 3], size, axis=0), mode="linear") / 255
        images = op.Pad(pixels, op.Concat([0, 0, 0, 0, 0, 0], padding, axis=0))
        width_first = op.Unsqueeze([1, 0], [0])
        return images, op.Gather(size, width_first), op.Gather(original_size, width_first)

    return ir.from_proto(resize.to_model_proto()).graph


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


def _roi_align(
    maps: Any, scales: list[float], rois: Any, levels: Any, bins: list[int], sampling_ratio: int, aligned: bool
) -> Any:
    """Each level pools its own RoIs. The results then return to the RoIs' order, with zeros for those of image -1."""
    mode = "half_pixel" if aligned else "output_half_pixel"
    settings = {"output_height": bins[0], "output_width": bins[1], "coordinate_transformation_mode": mode}
    images, boxes = op.Cast(op.Gather(rois, 0, axis=1), to=INT64.dtype), op.Gather(rois, [1, 2, 3, 4], axis=1)
    levels = op.Where(op.Less(images, 0), -1, 0 if levels is None else levels)
    members, pooled = [], []
    for level, (features, scale) in enumerate(zip(maps, scales)):
        members.append(op.Gather(op.NonZero(op.Equal(levels, level)), 0))
        chosen = op.Gather(boxes, members[-1]), op.Gather(images, members[-1])
        pooled.append(op.RoiAlign(features, *chosen, spatial_scale=scale, sampling_ratio=sampling_ratio, **settings))
    order, zeros = op.Concat(*members, axis=0), op.ConstantOfShape([1, maps[0].shape[1], *bins])
    places = op.ScatterElements(op.Expand(-1, op.Shape(levels)), order, op.Range(0, op.Size(order), 1))
    return op.Gather(op.Concat(*pooled, zeros, axis=0), places)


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
    return op.TopK(input, op.Gather(op.Shape(input), [dim]), axis=dim, largest=descending)


def _split(input: Any, sizes: Any, dim: int = 0) -> Any:
    """As slices, since the optimiser folds no constant through Split, and frozen norms' scales pass through one."""
    ends = op.CumSum(sizes, 0)
    starts = op.Sub(ends, sizes)
    return [op.Slice(input, op.Gather(starts, [i]), op.Gather(ends, [i]), [dim]) for i in range(len(sizes))]


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.detector.deform_conv2d.default: _deform_conv2d,
    torch.ops.detector.roi_align.default: _roi_align,
    torch.ops.detector.nms.default: _keep_mask,
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.split_with_sizes.default: _split,
}
