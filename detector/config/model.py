"""The `model.*` keys. A checkpoint stores them all, so a new key's default must keep the old behaviour."""

from dataclasses import dataclass
from typing import Literal

from detector.config.keys import require_range
from detector.errors import UserError

LEVELS = 5  # of the pyramid: strides 4, 8, 16, 32 and 64


@dataclass(frozen=True)
class ModelConfig:
    backbone: Literal["resnet10", "resnet18", "resnet34", "resnet50", "resnet101"] = "resnet50"
    stem_channels: int = 64  # the backbone's width; pretrained weights need 64
    dcn_stages: tuple[int, ...] = (3, 4, 5)  # of stages 2 to 5, those with deformable 3x3 convolutions
    dcn_version: Literal[1, 2] = 2
    norm: Literal["frozen_bn", "bn", "gn"] | None = None  # null: frozen_bn if pretrained, gn from scratch
    norm_eps: float = 1e-5
    train_norm_affine: bool = False  # train the scale and shift of frozen_bn
    frozen_stages: int | None = None  # 1: the stem, 2: and stage 2, ...; null: 2 if pretrained, 0 from scratch
    fpn_channels: int = 256
    head_channels: int = 1024

    min_size: int = 800  # images are resized to this short side,
    max_size: int = 1333  # or less if the long side would pass this
    image_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    image_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    score_threshold: float = 0.05
    nms_iou: float = 0.5
    max_detections: int = 100  # per image

    anchor_sizes: tuple[float, ...] = (32, 64, 128, 256, 512)  # one per pyramid level, in resized pixels
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)  # height over width
    rpn_negative_iou: float = 0.3
    rpn_positive_iou: float = 0.7
    rpn_samples: int = 256  # anchors per image in the loss
    rpn_positive_fraction: float = 0.5
    rpn_nms_iou: float = 0.7
    train_candidates: int = 2000  # per level, before the RPN's NMS
    train_proposals: int = 2000  # per image, after it
    test_candidates: int = 1000
    test_proposals: int = 1000

    roi_size: int = 7
    roi_sampling_ratio: int = 2  # 0: adaptive
    roi_aligned: bool = True
    roi_negative_iou: float = 0.5
    roi_positive_iou: float = 0.5
    roi_samples: int = 512  # proposals per image in the loss
    roi_positive_fraction: float = 0.25
    box_loss: Literal["l1", "smooth_l1"] = "l1"

    def __post_init__(self) -> None:
        for names, low, high in (
            ("stem_channels fpn_channels head_channels", 1, 8192),
            ("dcn_stages", 2, 5),
            ("frozen_stages", 0, 5),
            ("min_size max_size", 32, 16384),
            ("anchor_sizes", 4, 16384),
            ("anchor_ratios", 0.01, 100),
            ("image_std", 1e-6, 1e6),
            ("roi_size", 1, 64),
            ("roi_sampling_ratio", 0, 64),
            ("max_detections train_candidates train_proposals test_candidates test_proposals", 1, 100_000),
            ("rpn_samples roi_samples", 1, 10**9),
            ("norm_eps score_threshold nms_iou rpn_nms_iou rpn_positive_fraction roi_positive_fraction", 0, 1),
            ("rpn_negative_iou rpn_positive_iou roi_negative_iou roi_positive_iou", 0, 1),
        ):
            require_range(self, "model.", names, low, high)
        for name, length in (("anchor_sizes", LEVELS), ("image_mean", 3), ("image_std", 3)):
            if len(getattr(self, name)) != length:
                raise UserError(f"model.{name} must hold {length} numbers, not {list(getattr(self, name))}.")
        if not self.anchor_ratios:
            raise UserError("model.anchor_ratios must hold at least one ratio.")
        for stage in ("rpn", "roi"):
            if getattr(self, f"{stage}_negative_iou") > getattr(self, f"{stage}_positive_iou"):
                raise UserError(f"model.{stage}_negative_iou must not be above model.{stage}_positive_iou.")
