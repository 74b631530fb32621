"""What PyTorch's exporter cannot translate, in standard ONNX operators. The values are those of a graph being built."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnxscript import FLOAT, INT64, UINT8, ir, opset19, script

from detector.batch import COARSEST_STRIDE
from detector.deploy.rotated_operators import box_iou_rotated, rotated_nms

OPSET = 19  # the first with DeformConv
op: Any = opset19  # its annotations refuse the plain numbers and lists that it takes


def resizing(min_size: int, max_size: int, channels: int, batch: bool) -> ir.Graph:
    """Return a graph that does what `make_batch` does, for one image or for a batch of one size.

    It computes sizes in integers, since not all runtimes have fp64. See `exact_resized_size` for where that shows.
    A height and width in its second input, `resized_size`, take the place of the computed ones, unless they are 0.
    """

    @script()
    def resize(images: UINT8[...], resized_size: INT64[2]) -> tuple[FLOAT[...], INT64[...], INT64[...]]:  # type: ignore
        pixels = op.Cast(images, to=FLOAT.dtype)
        original_size = op.Shape(images, start=2)
        by_short_side = original_size * min_size / op.ReduceMin(original_size)  # a division of integers rounds down
        by_long_side = original_size * max_size / op.ReduceMax(original_size)
        size = op.Where(op.Greater(resized_size, 0), resized_size, op.Max(op.Min(by_short_side, by_long_side), 1))
        resized = op.Resize(pixels, None, None, op.Concat(op.Shape(images, end=2), size, axis=0), mode="linear")

        padded_size = (size + COARSEST_STRIDE - 1) / COARSEST_STRIDE * COARSEST_STRIDE
        padded = op.Pad(resized / 255, op.Concat([0, 0, 0, 0, 0, 0], padded_size - size, axis=0))
        rows, columns = op.Split(padded_size / COARSEST_STRIDE, num_outputs=2)
        side = op.Constant(value_ints=[COARSEST_STRIDE])
        blocks = op.Reshape(padded, op.Concat([0, 0], rows, side, columns, side, axis=0))
        width_first = op.Expand([1, 0], op.Concat(op.Shape(images, end=1), [2], axis=0))  # [B, 2]
        return blocks, op.Gather(size, width_first), op.Gather(original_size, width_first)

    graph = ir.from_proto(resize.to_model_proto()).graph
    images = graph.inputs[0]
    images.shape = ir.Shape(["batch" if batch else 1, channels, "height", "width"])
    if not batch:
        image = ir.val("image", ir.DataType.UINT8, ir.Shape([channels, "height", "width"]))
        axis = ir.node("Constant", [], {"value_ints": [0]})
        graph.inputs[0] = image
        graph.insert_before(graph[0], [axis, ir.node("Unsqueeze", [image, axis.outputs[0]], outputs=[images])])
        _resize_plane_by_plane(graph, channels)
    return graph


def _resize_plane_by_plane(graph: ir.Graph, channels: int) -> None:
    """OpenVINO would put an image's few channels last, and take four times as long."""
    [whole] = [node for node in graph if node.op_type == "Resize"]
    values, nodes = {value.name: value for node in graph for value in node.outputs}, []

    def add(kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        nodes.append(ir.node(kind, inputs, attributes))
        return nodes[-1].outputs[0]

    planes = [add("Gather", graph.inputs[0], add("Constant", value_int=channel)) for channel in range(channels)]
    planes = [add("Cast", plane, to=ir.DataType.FLOAT) for plane in planes]
    planes = [add("Resize", plane, None, None, values["size"], mode="linear") for plane in planes]
    whole.outputs[0].replace_all_uses_with(add("Reshape", add("Concat", *planes, axis=0), whole.inputs[3]))
    graph.insert_before(whole, nodes)
    graph.remove(whole, safe=True)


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
    output_channels, group_channels, height, width = weight.shape
    if bias is None:  # before a mask it would be written as an empty input, which TensorRT cannot parse
        bias = op.Constant(value=ir.tensor(np.zeros(output_channels, weight.dtype.numpy())))
    geometry = {"kernel_shape": [height, width], "strides": stride, "pads": [*padding] * 2, "dilations": dilation}
    groups = {"group": input.shape[1] // group_channels, "offset_group": offset.shape[1] // (2 * height * width)}
    return op.DeformConv(input, weight, offset, bias, mask, **geometry, **groups)


def _poolers(rois: Any, levels: Any, bins: list[int], sampling_ratio: int, aligned: bool) -> tuple[Any, ...]:
    """Return RoiAlign with its settings, and the RoIs' boxes, images and levels. An empty slot gets the level -1."""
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
    if boxes.shape[-1] == 5:
        return op.Less(rotated_nms(op, boxes, scores, threshold, limit), 0.0)
    selected = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), limit, float(threshold), 0.5)
    kept = op.Gather(selected, [0, 2], axis=1)  # rows of list and slot
    marked = op.ScatterND(scores, kept, op.Neg(op.GatherND(scores, kept)))
    return op.Less(marked, 0.0)


def _group_norm(
    input: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Any:
    """From each channel's means. Reshaping the map into groups would make a runtime change its layout and back."""
    channels, pixel_axes = input.shape[1], list(range(2, len(input.shape)))
    by_channel = [-1, channels, *[1] * len(pixel_axes)]

    def group_means(values: Any) -> Any:
        grouped = op.Reshape(op.GlobalAveragePool(values), [-1, groups, channels // groups])
        return op.Reshape(op.Expand(op.ReduceMean(grouped, [2]), [1, 1, channels // groups]), by_channel)

    if not pixel_axes:  # GlobalAveragePool needs one
        input = op.Unsqueeze(input, [2])
        by_channel.append(1)
    centred = op.Sub(input, group_means(input))
    deviations = op.Sqrt(op.Add(group_means(op.Mul(centred, centred)), eps))
    output = op.Mul(centred, op.Div(1.0 if weight is None else op.Reshape(weight, by_channel), deviations))
    output = output if bias is None else op.Add(output, op.Reshape(bias, by_channel))
    return output if pixel_axes else op.Squeeze(output, [2])


def _stable_sort(input: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK breaks ties by index."""
    return op.TopK(
        input,
        [input.shape[dim]] if isinstance(input.shape[dim], int) else op.Gather(op.Shape(input), [dim]),
        axis=dim,
        largest=descending,
    )


def _nan_to_num(input: Any, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Any:
    """Without IsNaN and IsInf: OpenVINO 2026.5 miscomputes a Where of those, which upsets the pooling."""
    largest = float(np.finfo(input.dtype.numpy()).max)
    numbers = op.Where(op.Equal(input, input), input, nan or 0.0)
    numbers = op.Where(op.Greater(numbers, largest), largest if posinf is None else posinf, numbers)
    return op.Where(op.Less(numbers, -largest), -largest if neginf is None else neginf, numbers)


def translations(batch: bool) -> dict[Any, Callable[..., Any]]:
    return {
        torch.ops.detector.deform_conv2d.default: _deform_conv2d,
        torch.ops.detector.roi_align.default: _roi_align_in_fixed_shapes if batch else _roi_align,
        torch.ops.detector.nms.default: _keep_mask,
        torch.ops.detector.box_iou_rotated.default: lambda boxes, others: box_iou_rotated(op, boxes, others),
        torch.ops.aten.group_norm.default: _group_norm,
        torch.ops.aten.nan_to_num.default: _nan_to_num,
        torch.ops.aten.sort.stable: _stable_sort,
    }
