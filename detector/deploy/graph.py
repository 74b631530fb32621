"""The ONNX graph from image to detections, with its geometry in fp32. R proposals, K classes.

It is written out rather than traced, so nothing in it depends on the size of an example image.
"""

import json
import math

import onnx
import torch
from torch import Tensor

from detector import __version__
from detector.batch import COARSEST_STRIDE
from detector.config.model import ModelConfig
from detector.deploy.builder import Graph, Signature, Value
from detector.deploy.network import Network
from detector.model import box_head, rpn
from detector.model.boxes import _MAX_LOG_GROWTH
from detector.model.faster_rcnn import FasterRCNN

_INPUTS: Signature = {"image": (torch.uint8, [3, "height", "width"])}
_OUTPUTS: Signature = {
    "boxes": (torch.float32, ["detections", 4]),
    "scores": (torch.float32, ["detections"]),
    "labels": (torch.int64, ["detections"]),
}


@torch.no_grad()
def to_onnx(model: FasterRCNN, dtype: torch.dtype, header: dict[str, object]) -> onnx.ModelProto:
    """Each key of `header` goes into the metadata, as JSON. `comparison.py` reads the values that are `named`."""
    config, graph = model.config, Graph()
    network = Network(graph, model, dtype)
    with graph.scope("resize"):
        image = Value(graph, "image")
        original_size = image.op("Shape", start=1)  # sizes are height and width
        size = _resized_size(original_size, config)
        padded_size = (size + (COARSEST_STRIDE - 1)) / COARSEST_STRIDE * COARSEST_STRIDE
        pixels = _pixels(image, size, padded_size, config)
        limits, original_limits = (_xyxy(x).to(torch.float32) for x in (size, original_size))
    with graph.scope("pyramid"):
        levels, predictions = network.pyramid(pixels)
    with graph.scope("proposals"):
        found = []
        for number, (level, predicted, shapes) in enumerate(zip(levels, predictions, model.anchors.shapes)):
            level.named(f"features_{number}")
            logits, index = _best(predicted.named(f"rpn_{number}").take(0, axis=1), config.test_candidates)
            anchors = _anchors(index, shapes, level.op("Shape", start=2), padded_size)
            boxes = _decode(predicted.take(index).slice(1), anchors, rpn.DELTA_WEIGHTS, limits)
            lists = boxes.op("Unsqueeze", [0]), logits.op("Unsqueeze", [0])
            found.append(_nms(*lists, rpn.MIN_PROPOSAL_SIZE, config.test_proposals, config.rpn_nms_iou, -math.inf)[:2])
        boxes, logits = (graph.op("Concat", *parts, axis=0) for parts in zip(*found))
        proposals = boxes.take(_best(logits, config.test_proposals)[1]).named("proposals")
    with graph.scope("box_head"):
        logits, deltas = network.box_head(_pool(levels, proposals, config))
    with graph.scope("detections"):
        scores = logits.named("logits").op("Softmax").slice(1).op("Transpose")  # [K, R]
        deltas = deltas.named("deltas").op("Transpose", perm=[1, 0, 2])
        boxes = _decode(deltas, proposals, box_head.DELTA_WEIGHTS, limits)
        threshold = graph.constant(float(config.score_threshold), "score_threshold")
        rules = box_head.MIN_DETECTION_SIZE, config.max_detections, config.nms_iou, threshold
        boxes, scores, classes = _nms(boxes, scores, *rules)
        scores, index = _best(scores, config.max_detections)
        (boxes.take(index) * (original_limits / limits)).op("Min", original_limits).named("boxes")
        scores.named("scores")
        (classes.take(index) + 1).named("labels")
    result = graph.to_model(_INPUTS, _OUTPUTS, producer_name="amp-detector", producer_version=__version__)
    onnx.helper.set_model_props(result, {key: json.dumps(value) for key, value in header.items()})
    return result


def _resized_size(size: Value, config: ModelConfig) -> Value:
    """In fp64 as `batch.resized_size` is: in fp32 many sizes would come out a pixel apart."""
    size = size.to(torch.float64)
    sides = size.graph.op("Concat", size.op("ReduceMin"), size.op("ReduceMax"), axis=0)
    wanted = size.graph.constant(torch.tensor([config.min_size, config.max_size], dtype=torch.float64))
    return (size * (wanted / sides).op("ReduceMin")).op("Max", torch.ones(1, dtype=torch.float64)).to(torch.int64)


def _pixels(image: Value, size: Value, padded_size: Value, config: ModelConfig) -> Value:
    """[1, 3, H, W]: resized, standardised, and padded with zeros below and to the right."""
    graph = image.graph
    pixels = image.to(torch.float32).op("Unsqueeze", [0])
    pixels = pixels.op("Resize", None, None, graph.op("Concat", [1, 3], size, axis=0), mode="linear")
    mean, std = (255.0 * torch.tensor(x).view(3, 1, 1) for x in (config.image_mean, config.image_std))
    return ((pixels - mean) / std).op("Pad", graph.op("Concat", [0] * 6, padded_size - size, axis=0))


def _xyxy(height_and_width: Value) -> Value:
    return height_and_width.take([1, 0, 1, 0], axis=-1)


def _best(scores: Value, limit: int) -> list[Value]:
    """The highest scores and their indices. TopK refuses a count above the length."""
    return scores.graph.op_with_outputs(2, "TopK", scores, scores.op("Shape").op("Min", [limit]))


def _anchors(index: Value, shapes: Tensor, grid: Value, padded_size: Value) -> Value:
    """[N, 4]: only the anchors at `index`, of those that lie by row, column and ratio on a map of size `grid`."""
    cell, columns = (index / len(shapes)).op("Unsqueeze", [1]), grid.take(1)
    origins = index.graph.op("Concat", cell / columns, cell.op("Mod", columns), axis=1) * (padded_size / grid)
    return (_xyxy(origins) + index.graph.constant(shapes).take(index.op("Mod", len(shapes)))).to(torch.float32)


def _sizes(boxes: Value) -> Value:
    return boxes.slice(2) - boxes.slice(0, 2)


def _decode(deltas: Value, references: Value, weights: tuple[float, float], limits: Value) -> Value:
    """`boxes.decode`, then `boxes.clip`."""
    sizes = _sizes(references)
    centres = deltas.slice(0, 2) / weights[0] * sizes + (references.slice(0, 2) + sizes * 0.5)
    half_sizes = (deltas.slice(2) / weights[1]).op("Min", _MAX_LOG_GROWTH).op("Exp") * 0.5 * sizes
    return deltas.graph.op("Concat", centres - half_sizes, centres + half_sizes, axis=-1).op("Relu").op("Min", limits)


def _nms(
    boxes: Value, scores: Value, min_size: float, limit: int, iou: float, threshold: Value | float
) -> tuple[Value, Value, Value]:
    """Within each list of boxes [S, N, 4] with scores [S, N]. Returns the boxes kept, their scores and their lists."""
    large = _sizes(boxes).op("GreaterOrEqual", min_size)
    scores = large.take(0, axis=2).op("And", large.take(1, axis=2)).op("Where", scores, -math.inf)
    # The operator shares boxes among its classes, so our lists are its images. It reads y first, which IoU ignores.
    kept = boxes.op("NonMaxSuppression", scores.op("Unsqueeze", [1]), limit, float(iou), threshold).take([0, 2], axis=1)
    return boxes.op("GatherND", kept), scores.op("GatherND", kept), kept.take(0, axis=1)


def _pool(levels: list[Value], proposals: Value, config: ModelConfig) -> Value:
    """[R, C, S, S]: each proposal from the level that suits its size."""
    graph, sizes = proposals.graph, _sizes(proposals)
    side = (sizes.take(0, axis=1) * sizes.take(1, axis=1)).op("Sqrt")
    octaves = (side / float(box_head.CANONICAL_SIZE)).op("Log") / math.log(2)
    chosen = (octaves + float(box_head.CANONICAL_LEVEL) + 1e-6).op("Clip", 0.0, len(box_head.POOLED_SCALES) - 1.0)
    chosen = chosen.to(torch.int64)
    settings = {
        "output_height": config.roi_size,
        "output_width": config.roi_size,
        "sampling_ratio": config.roi_sampling_ratio,
        "coordinate_transformation_mode": "half_pixel" if config.roi_aligned else "output_half_pixel",
    }
    pooled, indices = [], []
    for number, (level, scale) in enumerate(zip(levels, box_head.POOLED_SCALES)):
        index = chosen.op("Equal", number).op("NonZero").take(0)
        pooled.append(level.op("RoiAlign", proposals.take(index), index * 0, spatial_scale=scale, **settings))
        indices.append(index)
    order = graph.op("Concat", *indices, axis=0)
    places = graph.op("Range", 0, order.op("Size"), 1)
    return graph.op("Concat", *pooled, axis=0).take(order.op("ScatterElements", order, places))
