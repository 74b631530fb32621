"""What would make a kernel misread memory is refused before the launch, by the name of the argument."""

import pytest
import torch
from torch import ones

from detector.ops import DCN, DeformConv2d, batched_nms, deform_conv2d, nms, roi_align, roi_pool
from detector.ops.match import match_boxes
from detector.ops.nms import keep_mask
from detector.ops.roi_align import pyramid_roi_align

MAP = ones(2, 4, 5, 5)
ROIS = {"input": MAP, "boxes": ones(3, 5), "output_size": 2}
BOXES = {"boxes": ones(3, 4), "scores": ones(3), "iou_threshold": 0.5}
GOOD = {
    roi_align: ROIS,
    roi_pool: ROIS,
    pyramid_roi_align: {"maps": [MAP, MAP], "scales": [1, 1], "rois": ones(3, 5), "levels": ones(3).long()}
    | {"bins": (2, 2), "sampling_ratio": 2, "aligned": True},
    nms: BOXES,
    batched_nms: BOXES | {"idxs": ones(3).long()},
    keep_mask: {"boxes": ones(2, 3, 4), "valid": ones(2, 3).bool(), "groups": ones(2, 3).long()}
    | {"threshold": 0.5, "limit": 3},
    deform_conv2d: {"input": MAP, "offset": ones(2, 18, 3, 3), "weight": ones(6, 4, 3, 3)}
    | {"bias": ones(6), "mask": ones(2, 9, 3, 3)},
    match_boxes: {"boxes": ones(2, 5, 4), "gt_boxes": ones(2, 3, 4), "gt_valid": ones(2, 3).bool()}
    | {"low": 0.3, "high": 0.7, "rescue": True},
    DeformConv2d: {"in_channels": 4, "out_channels": 6, "kernel_size": 3},
    DCN: {"in_channels": 4, "out_channels": 6, "kernel_size": 3, "stride": 1, "padding": 1},
}
ROI_MISTAKES = [
    ("input", ones(4, 5, 5), r"input must have shape \[B, C, H, W\], not \[4, 5, 5\]"),
    ("input", ones(2, 4, 0, 5), r"between 1 and 2\^31 pixels"),
    ("input", ones(1).expand(1, 1, 2**16, 2**15), r"between 1 and 2\^31 pixels"),
    ("input", ones(1).expand(1, 1, 1, 2**31 - 1), r"sides must be at most 2\^29"),
    ("input", MAP.byte(), "input must be float16, .* not torch.uint8"),
    ("boxes", ones(3, 4), r"boxes must have shape \[K, 5\]"),
    ("boxes", ones(3, 5).long(), "boxes must be float16"),
    ("boxes", [ones(3, 4), ones(3, 5)], r"boxes\[1\] must have shape \[K, 4\]"),
    ("boxes", [ones(3, 4)] * 3, "boxes lists 3 images, but input has 2"),
    ("boxes", [ones(3, 4, device="meta")], "one device"),
    ("output_size", (2, 0), "output_size must be positive"),
]
MISTAKES = [
    *((op, *mistake) for op in (roi_align, roi_pool) for mistake in ROI_MISTAKES),
    (pyramid_roi_align, "maps", [MAP, MAP.half()], "must share a dtype"),
    (pyramid_roi_align, "maps", [MAP, MAP[:1]], r"maps\[1\] must have shape \[2, 4, H, W\]"),
    (pyramid_roi_align, "maps", [MAP, MAP[:, :2]], r"maps\[1\] must have shape \[2, 4, H, W\]"),
    (pyramid_roi_align, "maps", [MAP, MAP.to("meta")], "one device"),
    (pyramid_roi_align, "maps", [MAP] * 9, "1 to 8 maps"),
    (pyramid_roi_align, "scales", [1], "as many scales"),
    (pyramid_roi_align, "rois", ones(3, 4), r"rois must have shape \[K, 5\]"),
    (pyramid_roi_align, "levels", ones(2).long(), r"levels must have shape \[3\]"),
    (nms, "boxes", ones(3, 5), r"boxes must have shape \[N, 4\]"),
    (nms, "boxes", ones(3, 4).long(), "boxes must be float16"),
    (nms, "scores", ones(4), r"scores must have shape \[3\]"),
    (batched_nms, "idxs", ones(3, 1), r"idxs must have shape \[3\]"),
    (keep_mask, "boxes", ones(3, 4), r"boxes must have shape \[S, N, 4\]"),
    (keep_mask, "valid", ones(3).bool(), r"valid must have shape \[2, 3\]"),
    (keep_mask, "groups", ones(1, 3).long(), r"groups must have shape \[2, 3\]"),
    (deform_conv2d, "offset", ones(2, 18, 5, 5), r"offset must have shape \[2, .*, 3, 3\]"),
    (deform_conv2d, "offset", ones(2, 17, 3, 3), "offset has 17 channels"),
    (deform_conv2d, "offset", ones(2, 54, 3, 3), "offset has 54 channels"),
    (deform_conv2d, "mask", ones(2, 18, 3, 3), r"mask must have shape \[2, 9, 3, 3\]"),
    (deform_conv2d, "weight", ones(6, 3, 3, 3), "does not fit 4 input channels"),
    (deform_conv2d, "weight", ones(6, 1, 3, 3), "does not fit 4 input channels"),
    (deform_conv2d, "weight", ones(6, 4, 7, 3), "kernel is larger than the padded input"),
    (deform_conv2d, "bias", ones(4), r"bias must have shape \[6\]"),
    (deform_conv2d, "stride", 0, "must be positive"),
    (deform_conv2d, "padding", (0, -1), "not negative"),
    (match_boxes, "boxes", ones(1, 5, 4), r"boxes must have shape \[2, N, 4\]"),
    (match_boxes, "gt_boxes", ones(3, 4), r"gt_boxes must have shape \[B, G, 4\]"),
    (match_boxes, "gt_valid", ones(2, 2).bool(), r"gt_valid must have shape \[2, 3\]"),
    (DeformConv2d, "groups", 4, "out_channels must be divisible by groups"),
    (DCN, "deformable_groups", 3, r"deformable_groups \(3\) must divide"),
]


@pytest.mark.parametrize(
    ("op", "name", "value", "message"), MISTAKES, ids=[f"{op.__name__}-{name}" for op, name, *_ in MISTAKES]
)
def test_a_wrong_argument_is_named(op, name, value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(**GOOD[op] | {name: value})


@pytest.mark.parametrize("op", [op for op in GOOD if not isinstance(op, type)], ids=lambda op: op.__name__)
def test_any_one_tensor_on_another_device_is_refused(op):
    op(**GOOD[op])
    for name, value in GOOD[op].items():
        if isinstance(value, torch.Tensor):
            with pytest.raises(ValueError, match=f"one device, but found .*{name} on meta"):
                op(**GOOD[op] | {name: value.to("meta")})
