"""The `model.*` keys. A checkpoint stores them all, so a new key's default must keep the old behaviour."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from detector.config.keys import Count, Fraction, means
from detector.errors import UserError

LEVELS = 5  # of the pyramid: strides 4, 8, 16, 32 and 64
# The keys that may change without a new model: no layer depends on them.
DETECTION_KEYS = (
    "min_size",
    "max_size",
    "contrast",
    "tile",
    "tile_overlap",
    "score_threshold",
    "nms_iou",
    "agnostic_nms",
    "voting_iou",
    "test_flip",
    "max_detections",
    "rpn_nms_iou",
    "test_candidates",
    "test_proposals",
    "keypoint_sigmas",
)
# The keys that give the pretrained tensors their shapes.
SHAPE_KEYS = ("backbone", "stem_channels", "version", "fpn_channels", "head_channels", "roi_size")
# The keys that say how a model trains. Its detections do not depend on them.
TRAINING_KEYS = (
    *("recompute", "train_norm_affine", "frozen_stages", "freeze_last_stage", "frozen_statistics", "box_loss"),
    *("rpn_negative_iou", "rpn_positive_iou", "rpn_samples", "rpn_positive_fraction", "train_candidates"),
    *("roi_negative_iou", "roi_positive_iou", "roi_samples", "roi_positive_fraction", "train_proposals"),
    *("keypoint_flips", "keypoint_samples"),
)
_PAIRED_POINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_KEYPOINTS = ("nose", *(f"{side}_{part}" for part in _PAIRED_POINTS for side in ("left", "right")))

_RESNETS = ("resnet10", "resnet18", "resnet34", "resnet50", "resnet101")

Norm = Literal["frozen_bn", "bn", "gn"]
Contrast = Literal["stretch", "fixed"]
Width = Annotated[int, Meta(ge=1, le=8192)]
Side = Annotated[int, Meta(ge=32, le=16384)]
Cap = Annotated[int, Meta(ge=1, le=100_000)]
Stage = Annotated[int, Meta(ge=2, le=5)]
Windows = Annotated[int, Meta(ge=1, le=16)]
StageCount = Annotated[int, Meta(ge=0, le=5)]
Sizes = tuple[Annotated[float, Meta(ge=4, le=16384)], ...]
Ratios = tuple[Annotated[float, Meta(ge=0.01, le=100)], ...]
Means = Annotated[tuple[float, ...], Meta(min_length=1)]
Deviations = Annotated[tuple[Annotated[float, Meta(ge=1e-6)], ...], Meta(min_length=1)]
Names = Annotated[tuple[str, ...], Meta(max_length=1000)]
Sigmas = tuple[Annotated[float, Meta(gt=0, le=10)], ...]
if TYPE_CHECKING:
    Threshold = float  # "best" becomes a number when the model is opened
else:
    Threshold = Fraction | Literal["best"]


@dataclass(frozen=True)
class ModelConfig:
    backbone: Annotated[str, means(f"{', '.join(_RESNETS)} or timm/NAME")] = "resnet50"
    stem_channels: Annotated[Width, means("the backbone's width; pretrained weights need 64")] = 64
    dcn_stages: Annotated[tuple[Stage, ...], means("of stages 2 to 5, those with deformable convolutions")] = (3, 4, 5)
    dcn_version: Annotated[Literal[1, 2], means("2 also predicts a modulation mask")] = 2
    attention_windows: Annotated[Windows, means("a ViT's windows along each side of an image; 1: none")] = 1
    norm: Annotated[Norm | None, means("null: frozen_bn if pretrained, gn from scratch")] = None
    norm_eps: Annotated[Fraction, means("added to the norms' variance")] = 1e-5
    train_norm_affine: Annotated[bool, means("train the scale and shift of frozen_bn")] = False
    frozen_stages: Annotated[StageCount | None, means("1: the stem, 2: and stage 2; null: 2 if pretrained")] = None
    freeze_last_stage: Annotated[bool, means("if any is frozen, also a ResNet's stage 5, for quicker steps")] = False
    frozen_statistics: Annotated[bool, means("under norm=bn, frozen stages keep their statistics too")] = True
    version: Annotated[Literal[1, 2], means("2: torchvision's v2, with norms and more convolutions in the heads")] = 1
    head_norm: Annotated[Norm | None, means("version 2's norms; null: the weights' own, or else bn or gn")] = None
    cascade_ious: Annotated[tuple[Fraction, ...], means("one box stage per IoU, like [0.5,0.6,0.7]")] = ()
    masks: Annotated[bool, means("Mask R-CNN: a mask for every detection")] = False
    aligned_masks: Annotated[bool, means("false: torchvision's masks, shifted and rounded by up to a pixel")] = True
    keypoints: Annotated[bool, means("Keypoint R-CNN: the data's points for every detection")] = False
    keypoint_names: Annotated[Names, means("[]: those of the training set; in detector.build, COCO's 17")] = ()
    keypoint_flips: Annotated[tuple[int, ...], means("each point's partner in a mirror, from 0; []: the data's")] = ()
    keypoint_sigmas: Annotated[Sigmas, means("of keypoint_AP; []: the data's, COCO's for its 17, or else 0.05")] = ()
    keypoint_convs: Annotated[tuple[Width, ...], means("the keypoint head's widths; []: by fpn_channels")] = ()
    keypoint_samples: Annotated[Count, means("positive proposals per image in the keypoints' loss")] = 32
    rotated: Annotated[bool, means("a rotated box for every detection")] = False
    recompute: Annotated[bool, means("save memory by running the backbone again in backward")] = False
    fpn_channels: Annotated[Width, means("the pyramid's width")] = 256
    head_channels: Annotated[Width, means("the box head's width")] = 1024

    min_size: Annotated[Side, means("images are resized to this short side")] = 800
    max_size: Annotated[Side, means("the maximum long side after resizing")] = 1333
    tile: Annotated[Side | None, means("work on tiles of this side, in the image's own pixels")] = None
    tile_overlap: Annotated[float, Meta(ge=0, le=0.9), means("the least share by which tiles overlap")] = 0.25
    channels: Annotated[Width | None, means("the images' bands; null: those of the training images, or RGB")] = None
    image_mean: Annotated[Means, means("each channel's mean, of RGB or of all bands, in 0..1")] = (0.485, 0.456, 0.406)
    image_std: Annotated[Deviations, means("each channel's standard deviation")] = (0.229, 0.224, 0.225)
    contrast: Annotated[Contrast | None, means("of 16-bit and float images; null: the weights', or stretch")] = None
    score_threshold: Annotated[Threshold, means("detections score above this; best: a trained model's best F1")] = 0.05
    nms_iou: Annotated[Fraction, means("the IoU threshold of the detections' NMS")] = 0.5
    agnostic_nms: Annotated[bool, means("class-agnostic NMS")] = False
    voting_iou: Annotated[Fraction | None, means("box voting: average the candidates from this IoU up")] = None
    test_flip: Annotated[bool, means("also detect in the mirror image: better boxes in twice the time")] = False
    max_detections: Annotated[Cap, means("the most detections in one image")] = 100

    first_stage: Annotated[Literal["rpn", "dense"], means("dense: anchor-free; its score enters the final one")] = "rpn"
    dense_stride: Annotated[Literal[4, 8, 16], means("with the dense stage, that of the pyramid's finest level")] = 8
    anchor_sizes: Annotated[Sizes, means("one per level, in resized pixels")] = (32.0, 64.0, 128.0, 256.0, 512.0)
    anchor_ratios: Annotated[Ratios, means("height over width")] = (0.5, 1.0, 2.0)
    rpn_negative_iou: Annotated[Fraction, means("anchors below this IoU are background")] = 0.3
    rpn_positive_iou: Annotated[Fraction, means("anchors from this IoU up are positive")] = 0.7
    rpn_samples: Annotated[Count, means("anchors per image in the loss")] = 256
    rpn_positive_fraction: Annotated[Fraction, means("the maximum fraction of positive anchors")] = 0.5
    rpn_nms_iou: Annotated[Fraction, means("the IoU threshold of the proposals' NMS")] = 0.7
    train_candidates: Annotated[Cap, means("pre-NMS top-k of proposals per level, in training")] = 2000
    train_proposals: Annotated[Cap, means("post-NMS top-k of proposals per image, in training")] = 2000
    test_candidates: Annotated[Cap, means("pre-NMS top-k of proposals per level")] = 1000
    test_proposals: Annotated[Cap, means("post-NMS top-k of proposals per image")] = 1000

    roi_pooling: Annotated[Literal["align", "deformable"], means("deformable: a box moves its own bins")] = "align"
    roi_size: Annotated[int, Meta(ge=1, le=64), means("bins along a pooled box's side")] = 7
    roi_sampling_ratio: Annotated[int, Meta(ge=0, le=64), means("samples along a bin's side; 0: adaptive")] = 2
    roi_aligned: Annotated[bool, means("RoIAlign without its old shift of half a pixel")] = True
    roi_negative_iou: Annotated[Fraction, means("proposals below this IoU are background")] = 0.5
    roi_positive_iou: Annotated[Fraction, means("proposals from this IoU up are positive")] = 0.5
    roi_samples: Annotated[Count, means("proposals per image in the loss")] = 512
    roi_positive_fraction: Annotated[Fraction, means("the maximum fraction of positive proposals")] = 0.25
    shared_regressor: Annotated[bool, means("all classes share a box regressor and a mask, to learn sooner")] = False
    iou_aware: Annotated[bool, means("a box learns to score its class by how well it ends up fitting")] = False
    box_loss: Annotated[Literal["l1", "smooth_l1", "giou"], means("giou is for the box stages; an RPN keeps l1")] = "l1"

    @property
    def bands(self) -> int:
        return self.channels or 3

    @property
    def from_timm(self) -> bool:
        return self.backbone.startswith("timm/")

    @property
    def point_names(self) -> tuple[str, ...]:
        return self.keypoint_names or COCO_KEYPOINTS

    def __post_init__(self) -> None:
        if len(set(self.keypoint_names)) < len(self.keypoint_names):
            raise UserError(f"model.keypoint_names must all differ, unlike {list(self.keypoint_names)}.")
        if self.backbone not in (*_RESNETS, "custom") and not self.from_timm:
            raise UserError(f"model.backbone must be {', '.join(_RESNETS)} or timm/NAME, not {self.backbone!r}.")
        if list(self.cascade_ious) != sorted(self.cascade_ious):
            raise UserError(f"model.cascade_ious must rise, unlike {list(self.cascade_ious)}.")
        if self.backbone != "custom" and len(self.anchor_sizes) != LEVELS:
            raise UserError(f"model.anchor_sizes must hold {LEVELS} numbers, not {list(self.anchor_sizes)}.")
        for key in ("image_mean", "image_std"):
            if len(getattr(self, key)) not in (3, self.channels):
                raise UserError(f"model.{key} must be a list of 3 items, or of as many as model.channels is set to.")
        if not self.anchor_ratios:
            raise UserError("model.anchor_ratios must hold at least one ratio.")
        for stage in ("rpn", "roi"):
            if getattr(self, f"{stage}_negative_iou") > getattr(self, f"{stage}_positive_iou"):
                raise UserError(f"model.{stage}_negative_iou must not be above model.{stage}_positive_iou.")
