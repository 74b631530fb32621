"""The detector: a backbone, a neck, a first stage that proposes boxes, and RoI heads that classify them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import COARSEST_STRIDE, Batch, round_up
from detector.config.keys import from_dict
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.backbones.backbone import checked_pyramid, finest_level, make_backbone
from detector.model.backbones.fpn import FeaturePyramid
from detector.model.backbones.resnet import ResNet
from detector.model.boxes import Proposals
from detector.model.heads.keypoint_head import KeypointHead
from detector.model.heads.mask_head import MaskHead
from detector.model.heads.roi_heads import RoIHeads
from detector.model.heads.rotated_head import RotatedHead
from detector.model.parts import Backbone, FirstStage, Neck, SecondStage, Targets, Tensors, is_head
from detector.model.postprocess import PaddedDetections, detection_depths, joined_candidates, select_detections
from detector.model.preprocess import make_batch, normalize, to_original, with_mirror_images
from detector.model.proposals.dense_stage import DenseStage
from detector.model.proposals.rpn import RegionProposalNetwork, recomputes_sampled_anchors
from detector.ops.cpu.widened import widened_layers
from detector.ops.tensors import compute_dtype, wide_dtype
from detector.portable.counting import with_best_threshold

_HEADS = {"masks": MaskHead, "keypoints": KeypointHead, "rotated": RotatedHead}  # by their `model.*` keys
_OUR_PARTS = ResNet, FeaturePyramid, RegionProposalNetwork, DenseStage, RoIHeads, *_HEADS.values()


class FasterRCNN(nn.Module):
    """Faster R-CNN. Features are in autocast's dtype, or else in the weights'. Boxes and losses are never below fp32.

    A part that is not given is the one that `config` describes. parts.py has their contracts.
    `heads` are those that `config` asks for, and `extra_heads` the user's own.
    """

    given_keys: frozenset[str] = frozenset()  # the `model.*` keys that the user chose, which a predictor leaves alone
    reports_depths = False  # whether detections get their proposals' `depths`, which tell a predictor that a cap binds
    wanted_classes: Tensor | None = None  # bool [K], where a predictor asks for only some

    def __init__(
        self,
        config: ModelConfig,
        classes: Sequence[str],
        backbone: nn.Module | None = None,
        *,
        neck: Neck | None = None,
        rpn: FirstStage | None = None,
        roi_heads: SecondStage | None = None,
        extra_heads: Mapping[str, nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.classes = list(classes)  # label k is classes[k - 1]
        self.category_ids: list[int | str] = list(range(1, len(classes) + 1))  # the training set's own ids
        self.best_threshold: float | None = None  # the score from which these weights had the best F1 on val
        self.training_scale: float | None = None  # the median factor by which training resized its images or tiles

        self.backbone = make_backbone(config) if backbone is None else backbone
        channels, strides = checked_pyramid(cast(Backbone, self.backbone), config)
        self.padding = math.lcm(strides[-1], getattr(self.backbone, "size_divisor", 1))  # divides the backbone's input
        finest = finest_level(strides, config)
        self.strides = strides = strides[finest:]  # of the pyramid's levels, but for the coarsest
        self.fpn: Neck = FeaturePyramid(channels, config, finest) if neck is None else neck
        if rpn is None:
            is_dense = config.first_stage == "dense"
            rpn = DenseStage(config, strides) if is_dense else RegionProposalNetwork(config, self.padding)
        self.rpn: FirstStage = rpn
        self.roi_heads: SecondStage = RoIHeads(config, strides, len(classes)) if roi_heads is None else roi_heads
        self.extra_heads = nn.ModuleDict(extra_heads)
        self.heads = nn.ModuleDict(
            {key: head(config, strides, len(classes)) for key, head in _HEADS.items() if getattr(config, key)}
        )
        self.to(memory_format=torch.channels_last).train()

    def forward(
        self, images: Sequence[Tensor], targets: Targets | None = None, *, pasted: bool = True
    ) -> Tensors | list[Tensors]:
        """Return the losses in training mode, or else each image's boxes, scores and labels, as torchvision does.

        `detector train` calls `losses` on a ready batch instead.
        The heads add their columns. Without `pasted`, one that would be as large as the image stays a grid in its box.
        """
        if self.training and targets is None:
            raise ValueError("targets are needed in training mode; call model.eval() to detect")
        weight = self._example_weight()
        targets = targets if self.training else None
        batch, original_sizes = make_batch(
            images, targets, self.config, len(self.classes), wide_dtype(weight.dtype), weight.device
        )
        if targets is not None:
            for add_targets in self._head_options("add_targets"):
                batch = add_targets(batch, images, targets, self.config)
            return self.losses(batch)
        results = self.to_original(self.detect(batch), batch.sizes, original_sizes).per_image()
        for paste in self._head_options("paste") if pasted else []:
            results = [result | paste(result, image.shape[1:]) for result, image in zip(results, images)]
        return results

    def losses(self, batch: Batch) -> Tensors:
        """Return every part's losses by name. Training minimises their sum."""
        levels = self.pyramid(batch)
        batch = batch._replace(gt_boxes=batch.gt_boxes.to(wide_dtype(levels[0].dtype)))
        proposals, rpn_outputs = self.propose(levels, batch, training=True)
        with _upcast_on_cpu(self.roi_heads, batch):
            losses, rois = self.roi_heads.losses(levels, proposals, batch)
        judged = None if getattr(rois, "doubtful", None) is None else rois  # the user's own RoI heads judge none
        losses = _merged(losses, self.rpn.losses(levels, rpn_outputs, batch, judged), "losses")
        for head in self._all_heads():
            with _upcast_on_cpu(head, batch):
                losses = _merged(losses, (head.losses if is_head(head) else head)(levels, rois, batch), "losses")
        return losses

    def detect(self, batch: Batch) -> PaddedDetections:
        """Return the detections with the heads' columns, in the pixels of the batch's resized images."""
        views = with_mirror_images(batch) if self.config.test_flip else batch
        levels = self.pyramid(views)
        proposals, _ = self.propose(levels, views, training=False)
        with _upcast_on_cpu(self.roi_heads, views):
            scores, boxes = self.roi_heads.classify(levels, proposals, views.sizes)
        if self.config.test_flip:
            scores, boxes = joined_candidates(scores, boxes, batch.sizes)
            levels = [level[::2] for level in levels]  # from here on, the images themselves
            proposals = Proposals._make(None if column is None else column[::2] for column in proposals)
        rotated = self.rotated_candidates(levels, scores, boxes, batch.sizes)
        found = select_detections(scores, boxes, batch.sizes, self.config, self.wanted_classes, rotated)
        for head in filter(is_head, self._all_heads()):
            with _upcast_on_cpu(head, batch):
                found = _with_columns(found, head.predict(levels, found))
        if self.reports_depths and proposals.depths is not None:
            found = _with_columns(found, {"list_depths": detection_depths(found.boxes, proposals)})
        return found

    def to_original(self, found: PaddedDetections, sizes: Tensor, original_sizes: Tensor) -> PaddedDetections:
        """Move the detections from the resized images to the original ones. Sizes are [B, 2], as in a Batch."""
        columns = found.columns
        for rescale in self._head_options("rescale"):
            columns = columns | rescale(columns, original_sizes.float() / sizes.float())
        return found._replace(boxes=to_original(found.boxes, sizes, original_sizes), columns=columns)

    def pyramid(self, batch: Batch) -> list[Tensor]:
        """Return the pyramid's levels, finest first."""
        if "pooler" in dict(self.named_children()):  # nn.Module takes it in spite of the property, and it would not run
            raise UserError("The pooler belongs to the RoI heads. Replace model.roi_heads.pooler, not model.pooler.")
        images = normalize(batch, self.config, compute_dtype(self._example_weight()))
        if COARSEST_STRIDE % self.padding:  # a batch's own padding is not enough
            height, width = images.shape[2:]
            more = round_up(width, self.padding) - width, round_up(height, self.padding) - height
            images = functional.pad(images, (0, more[0], 0, more[1]))
        with _upcast_on_cpu(self.backbone, batch):
            maps = self.backbone(images)
        with _upcast_on_cpu(self.fpn, batch):
            levels = self.fpn(maps)
        # A neck of the user's own also makes the levels that are finer than model.dense_stride.
        return levels[-len(self.strides) - 1 :] if self.config.first_stage == "dense" else levels

    def propose(self, levels: list[Tensor], batch: Batch, training: bool) -> tuple[Proposals, Any]:
        """Run the first stage. Return its proposals, and what its `losses` needs."""
        # Proposals need no gradients, and our RPN's loss recomputes its few sampled anchors with them.
        needs_gradients = training and not recomputes_sampled_anchors(self.rpn)
        with nullcontext() if needs_gradients else torch.no_grad(), _upcast_on_cpu(self.rpn, batch):
            predictions = self.rpn(levels)
        return self.rpn.propose(levels, predictions, batch, self.config, training)

    def rotated_candidates(self, levels: list[Tensor], scores: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor | None:
        """Return the proposals' rotated boxes [B, R, 5] if the model has them, since NMS then goes by those."""
        if "rotated" not in self.heads:
            return None
        return cast(RotatedHead, self.heads["rotated"]).candidates(levels, scores, boxes, sizes)

    def with_example_targets(self, batch: Batch) -> Batch:
        """Give a batch of boxes made-up columns for the heads, so that a step can be timed without data."""
        for example_targets in self._head_options("example_targets"):
            batch = batch._replace(columns=batch.columns | example_targets(batch))
        return batch

    def output_parts(self) -> list[nn.Module]:
        """Return the parts that end in output layers, which are named `predictor`, `classifier` or `regressor`."""
        roi_heads = self.roi_heads
        second_stage = [roi_heads.pooler, *roi_heads.stages] if isinstance(roi_heads, RoIHeads) else [roi_heads]
        return cast(list[nn.Module], [self.rpn, *second_stage, *self._all_heads()])

    @property
    def pooler(self) -> nn.Module:
        """That of the RoI heads, for a head to pool its own boxes with."""
        return self.get_submodule("roi_heads.pooler")

    @property
    def has_own_parts(self) -> bool:
        """Whether a part is the user's own, so that the config alone cannot build this model again."""
        are_ours = all(isinstance(part, _OUR_PARTS) for part in (self.fpn, self.rpn, self.roi_heads))
        return self.config.backbone == "custom" or not are_ours or len(self.extra_heads) > 0

    @property
    def score_threshold(self) -> float:
        return self.config.score_threshold

    @score_threshold.setter
    def score_threshold(self, value: float | Literal["best"]) -> None:
        checked = from_dict(ModelConfig, with_best_threshold({"score_threshold": value}, self.best_threshold), "model.")
        self.given_keys |= {"score_threshold"}
        self.config = replace(self.config, score_threshold=checked.score_threshold)

    def _all_heads(self) -> list[nn.Module]:
        return [*self.heads.values(), *self.extra_heads.values()]

    def _head_options(self, name: str) -> list[Callable[..., Any]]:
        """Return that method of `HeadOptions`, of each head that has it."""
        return [getattr(head, name) for head in self._all_heads() if is_head(head) and hasattr(head, name)]

    def _example_weight(self) -> Tensor:
        """Return a weight with the model's dtype and device. A norm's would not do: it stays fp32 in a half model."""
        for part in (self.get_submodule("rpn"), self):
            for parameter in part.parameters():
                if parameter.dim() > 1:
                    return parameter
        raise UserError("The model has no weights.")


def _upcast_on_cpu(part: object, batch: Batch) -> AbstractContextManager[Any]:
    """Return the context to run `part` in. PyTorch's own layers, unlike ours, are very slow in half on a CPU."""
    return widened_layers() if batch.images.is_cpu and not isinstance(part, _OUR_PARTS) else nullcontext()


def _merged(tensors: Tensors, more: Tensors, kind: str) -> Tensors:
    if not isinstance(more, Mapping):
        raise UserError(f"A head must return a dict of {kind} by name, not a {type(more).__name__}.")
    for name in more:
        if name in tensors:
            raise UserError(f"Two parts of the model return {kind} named '{name}'. Rename one.")
    return {**tensors, **more}


def _with_columns(found: PaddedDetections, predicted: Tensors) -> PaddedDetections:
    """Check and add what a head's `predict` returned. Like the boxes, a float column is never below fp32."""
    columns = dict(found.columns)
    _merged({"boxes": found.boxes, "scores": found.scores, "labels": found.labels, **columns}, predicted, "columns")
    for name, column in predicted.items():
        if not isinstance(column, Tensor) or column.shape[:2] != found.scores.shape:
            given = list(column.shape) if isinstance(column, Tensor) else f"a {type(column).__name__}"
            images, slots = found.scores.shape
            raise UserError(f"A head's column '{name}' must be a tensor [{images}, {slots}, ...], not {given}.")
        columns[name] = column.to(wide_dtype(column.dtype)) if column.is_floating_point() else column
    return found._replace(columns=columns)
