"""The work on which each op is timed, for us and for torchvision. Shapes are R50-FPN's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torchvision
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import Matcher
from torchvision.ops.poolers import LevelMapper

from benchmarks.recording import Recording
from benchmarks.scenes import random_boxes
from detector import ops
from detector.model.heads.pooler import Pooler
from detector.ops import reference
from detector.ops.match import match_boxes

Op = Callable[..., Tensor]
STRIDES = (4, 8, 16, 32)


@dataclass
class Case:
    title: str
    ours: Op
    theirs: Op
    features: list[Tensor]  # the arguments: maps, which take the dtype under test, or else fp32 boxes
    our_layout: torch.memory_format = torch.channels_last
    plain: Op | None = None  # the limit, where that is not the bytes moved
    oracle: Op | None = None  # gives the right result, where `theirs` does other work

    @property
    def on_maps(self) -> bool:
        return self.features[0].dim() == 4


@dataclass
class Setting:
    recording: Recording
    channels: int  # of the pyramid, and of stage 4's 3x3 convolutions
    device: torch.device

    def feature_map(self, stride: int) -> Tensor:
        height, width = self.recording.size
        return torch.randn(len(self.recording.proposals), self.channels, height // stride, width // stride)


def deform_conv(setting: Setting, stage: int, layout: torch.memory_format = torch.channels_last) -> Case:
    def run(op: Op, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return op(input, offset, weight, padding=(1, 1), mask=mask)

    # To the middle of an eighth of a pixel. On the pixel grid the gradient jumps, and either side's would be right.
    offsets = (setting.recording.offsets[stage] * 8).floor().clamp(-128, 127) / 8 + 1 / 16
    batch, _, height, width = offsets.shape
    channels = setting.channels * 2**stage // 2**4
    input = torch.randn(batch, channels, height, width)
    weight = torch.randn(channels, channels, 3, 3) / (3 * channels**0.5)
    return Case(
        f"DCNv2, {_shape(input, layout)}, offsets of {offsets.square().mean().sqrt():.1f} px RMS",
        partial(run, ops.deform_conv2d),
        partial(run, torchvision.ops.deform_conv2d),
        [input, offsets, weight, torch.rand(batch, 9, height, width)],
        layout,
        plain=lambda input, offset, weight, mask: functional.conv2d(input, weight, padding=1),
    )


def pyramid_pooling(setting: Setting) -> Case:
    """Each RoI from the level that suits its size. Both sides find the levels within the timed call."""
    boxes, names = setting.recording.proposals.to(setting.device), [str(stride) for stride in STRIDES]
    per_image, valid = list(boxes), boxes.new_ones(boxes.shape[:2], dtype=torch.bool)
    pooler = Pooler(STRIDES, size=7, sampling_ratio=2, aligned=False)
    multi_scale = torchvision.ops.MultiScaleRoIAlign(names, output_size=7, sampling_ratio=2)

    def ours(*maps: Tensor) -> Tensor:
        return pooler(list(maps), boxes, valid)

    def theirs(*maps: Tensor) -> Tensor:
        return multi_scale(dict(zip(names, maps)), per_image, [setting.recording.size] * len(boxes))

    levels = LevelMapper(k_min=2, k_max=5)(per_image)
    counts = " + ".join(map(str, levels.bincount(minlength=len(STRIDES)).tolist()))
    maps = [setting.feature_map(stride) for stride in STRIDES]
    return Case(f"RoIAlign, {counts} RoIs at strides 4 to 32", ours, theirs, maps)


def roi_align(
    setting: Setting, per_image: int | None = None, layout: torch.memory_format = torch.channels_last
) -> Case:
    ours, theirs = (partial(op, sampling_ratio=2) for op in (ops.roi_align, torchvision.ops.roi_align))
    return _pooling_from_one_map("RoIAlign", ours, theirs, setting, per_image, layout)


def roi_pool(setting: Setting) -> Case:
    return _pooling_from_one_map("RoIPool", ops.roi_pool, torchvision.ops.roi_pool, setting, None, torch.channels_last)


def _pooling_from_one_map(
    name: str, ours: Op, theirs: Op, setting: Setting, per_image: int | None, layout: torch.memory_format
) -> Case:
    """At stride 16, as in a detector without a pyramid."""
    boxes, input = list(setting.recording.proposals[:, :per_image].to(setting.device)), setting.feature_map(16)
    ours, theirs = (partial(op, boxes=boxes, output_size=7, spatial_scale=1 / 16) for op in (ours, theirs))
    return Case(f"{name}, {sum(map(len, boxes)):,} RoIs on {_shape(input, layout)}", ours, theirs, [input], layout)


def nms(setting: Setting, count: int | None = None) -> Case:
    ranked = setting.recording.candidates[:count]
    ranks = torch.randperm(len(ranked))  # so that both sides have to sort
    scores = (1 - ranks / len(ranks)).to(setting.device)
    ours, theirs = (partial(op, scores=scores, iou_threshold=0.7) for op in (ops.nms, torchvision.ops.nms))
    return Case(f"NMS, {len(ranked):,} boxes", ours, theirs, [ranked[ranks]])


def rotated_nms(setting: Setting) -> Case:
    """torchvision has none, so the peer is our upright NMS of the same boxes before each was turned at random."""
    ranked = setting.recording.candidates[:2000]
    ranks = torch.randperm(len(ranked))
    upright, scores = ranked[ranks].to(setting.device), (1 - ranks / len(ranks)).to(setting.device)
    angles = 180 * torch.rand(len(upright), 1).to(setting.device)
    boxes = torch.cat([torchvision.ops.box_convert(upright, "xyxy", "cxcywh"), angles], 1)

    def greedy(boxes: Tensor) -> Tensor:
        order = scores.argsort(descending=True)
        return order[reference.keep_mask(boxes[order][None], None, None, 0.5, len(boxes))[0]]

    title = f"rotated NMS, {len(boxes):,} boxes, beside our upright NMS"
    ours = partial(ops.nms_rotated, scores=scores, iou_threshold=0.5)
    return Case(title, ours, lambda _: ops.nms(upright, scores, 0.5), [boxes], oracle=greedy)


def match(setting: Setting) -> Case:
    height, width = setting.recording.size
    anchor_count = 3 * sum(height * width // stride**2 for stride in (*STRIDES, 64))
    gt_boxes = random_boxes(2 * 50, height, width).view(2, 50, 4).to(setting.device)
    gt_valid = torch.ones(2, 50, dtype=torch.bool, device=setting.device)
    matcher = Matcher(0.7, 0.3, allow_low_quality_matches=True)
    return Case(
        f"matcher, 2 x 50 boxes and {anchor_count:,} anchors",
        lambda anchors: match_boxes(anchors, gt_boxes, gt_valid, 0.3, 0.7, True),
        lambda anchors: torch.stack([matcher(torchvision.ops.box_iou(boxes, anchors)) for boxes in gt_boxes]),
        [random_boxes(anchor_count, height, width)],
    )


def _shape(input: Tensor, layout: torch.memory_format) -> str:
    return "x".join(map(str, input.shape)) + ("" if layout == torch.channels_last else " in NCHW")


CASES: dict[str, Callable[[Setting], Case]] = {
    "dcn_stage3": partial(deform_conv, stage=3),
    "dcn_stage4": partial(deform_conv, stage=4),
    "dcn_stage5": partial(deform_conv, stage=5),
    "roi_align": pyramid_pooling,
    "roi_pool": roi_pool,
    "nms": nms,
    "nms_rotated": rotated_nms,
    "match": match,
    # Where our cost on the host, or a change of layout, weighs most.
    "nms_1000": partial(nms, count=1000),
    "roi_align_few": partial(roi_align, per_image=2),
    "roi_align_nchw": partial(roi_align, layout=torch.contiguous_format),
    "dcn_nchw": partial(deform_conv, stage=5, layout=torch.contiguous_format),
}
