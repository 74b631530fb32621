"""Detection ops with torchvision's signatures, for any mix of fp16, bf16, fp32 and fp64."""

from detector.ops.box_iou_rotated import box_iou_rotated
from detector.ops.deform_conv import deform_conv2d
from detector.ops.deform_modules import DCN, DeformConv2d
from detector.ops.deform_roi_pool import deform_roi_pool
from detector.ops.nms import batched_nms, nms, nms_rotated
from detector.ops.roi_align import RoIAlign, roi_align
from detector.ops.roi_pool import RoIPool, roi_pool
from detector.ops.soft_nms import soft_nms

__all__ = [
    "DCN",
    "DeformConv2d",
    "RoIAlign",
    "RoIPool",
    "batched_nms",
    "box_iou_rotated",
    "deform_conv2d",
    "deform_roi_pool",
    "nms",
    "nms_rotated",
    "roi_align",
    "roi_pool",
    "soft_nms",
]
