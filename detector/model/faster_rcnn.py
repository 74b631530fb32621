"""The detector: a backbone, a neck, a first stage that proposes boxes, and RoI heads that classify them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.keys import from_dict
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.backbones.backbone import checked_pyramid, finest_level, make_backbone
from detector.model.backbones.fpn import FeaturePyramid
from detector.model.backbones.resnet import ResNet
from detector.model.boxes import Proposals
from detector.model.heads.box_stage import BoxStage
from detector.model.heads.deformable_pooler import DeformablePooler
from detector.model.heads.dense_masks import with_dense_masks
from detector.model.heads.mask_grids import paste
from detector.model.heads.mask_head import MaskHead, PaddedMasks
from detector.model.heads.pooler import Pooler
from detector.model.heads.roi_heads import RoIHeads
from detector.model.mirroring import joined_candidates, with_mirror_images
from detector.model.postprocess import PaddedDetections, select_detections
from detector.model.preprocess import make_batch, normalize, to_original
from detector.model.proposals.dense_stage import DenseStage
from detector.model.proposals.rpn import RegionProposalNetwork, recomputes_sampled_anchors
from detector.ops.cpu.widened import widened_layers
from detector.ops.tensors import compute_dtype, wide_dtype


class FasterRCNN(nn.Module):
    """Faster R-CNN. Features are in autocast's dtype, or else in the weights'. Boxes and losses are never below fp32.

    A part that is not given is the one that `config` describes. docs/extending.md has the contracts in full.

    backbone: from images to a list of maps, finest first. It states their `channels` and `strides`.
    neck: from those maps to the pyramid's levels. It is kept as `fpn`.
    rpn: the first stage, with the `forward`, `propose` and `losses` of `RegionProposalNetwork`.
    roi_heads: the second stage, with the `losses` and `classify` of `RoIHeads`. Ours is `pooler` and `stages`.
    extra_heads: by name, modules from `(levels, rois, batch)` to a dict of further losses.
    postprocess: from the scored boxes to the detections.
    """

    def __init__(
        self,
        config: ModelConfig,
        classes: Sequence[str],
        backbone: nn.Module | None = None,
        pooler: nn.Module | None = None,
        stages: Sequence[BoxStage] | None = None,
        postprocess: Callable[[Tensor, Tensor, Tensor, ModelConfig], PaddedDetections] = select_detections,
        *,
        neck: nn.Module | None = None,
        rpn: nn.Module | None = None,
        roi_heads: nn.Module | None = None,
        extra_heads: Mapping[str, nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.classes = list(classes)  # label k is classes[k - 1]
        self.category_ids: list[int | str] = list(range(1, len(classes) + 1))  # the training set's own ids
        self.best_threshold: float | None = None  # the score from which these weights had the best F1 on val
        self.training_scale: float | None = None  # the median factor by which training resized its images or tiles

        # Checkpoints hold the parts' names, and the optimiser's state follows their order.
        self.backbone: Any = make_backbone(config) if backbone is None else backbone
        channels, strides = checked_pyramid(self.backbone, config)
        finest = finest_level(strides, config)
        self.strides = strides = strides[finest:]  # of the pyramid's levels, but for the coarsest
        self.fpn = FeaturePyramid(channels, config, finest) if neck is None else neck
        if rpn is None:
            rpn = DenseStage(config, strides) if config.first_stage == "dense" else RegionProposalNetwork(config)
        self.rpn: Any = rpn
        if roi_heads is None:
            if pooler is None and config.roi_pooling == "deformable":
                pooler = DeformablePooler(config, strides)
            self.pooler = pooler or Pooler(strides, config.roi_size, config.roi_sampling_ratio, config.roi_aligned)
            stage_count = len(config.cascade_ious) or 1
            stages = stages or [BoxStage(config, len(classes), index) for index in range(stage_count)]
            self.box_head, *later_stages = stages
            self.later_stages = nn.ModuleList(later_stages)
        elif pooler is None and stages is None:
            self.roi_heads = roi_heads
        else:
            raise UserError("roi_heads takes the place of pooler and stages. Pass either it or those.")
        self.extra_heads = nn.ModuleDict(extra_heads)
        if config.masks:
            self.mask_head = MaskHead(config, strides, len(classes))
        self.postprocess = postprocess
        self.to(memory_format=torch.channels_last).train()

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Mapping[str, Tensor]] | None = None, *, pasted: bool = True
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        """Return the losses in training mode, or else each image's boxes, scores and labels, as torchvision does.

        `detector train` calls `losses` on a ready batch instead.
        With `model.masks` there are also `masks`: [N, 1, H, W] if `pasted`, or else grids [N, 28, 28] over the boxes.
        """
        if self.training and targets is None:
            raise ValueError("targets are needed in training mode; call model.eval() to detect")
        weight = self._example_weight()
        targets = targets if self.training else None
        batch, original_sizes = make_batch(
            images, targets, self.config, len(self.classes), wide_dtype(weight.dtype), weight.device
        )
        if targets is not None:
            return self.losses(with_dense_masks(batch, images, targets, self.config) if self.config.masks else batch)
        found = self.detect(batch)
        boxes = to_original(found.boxes, batch.sizes, original_sizes)
        results = [
            {"boxes": boxes[i, :count], "scores": found.scores[i, :count], "labels": found.labels[i, :count]}
            for i, count in enumerate(found.counts.tolist())
        ]
        if isinstance(found, PaddedMasks):
            for result, grids, image in zip(results, found.masks, images):
                grids, boxes = grids[: len(result["boxes"])], result["boxes"]
                result["masks"] = paste(grids, boxes, image.shape[1:], self.config.aligned_masks) if pasted else grids
        return results

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return every part's losses by name. Training minimises their sum."""
        levels = self.pyramid(batch)
        batch = batch._replace(gt_boxes=batch.gt_boxes.to(wide_dtype(levels[0].dtype)))
        proposals, rpn_outputs = self.propose(levels, batch, training=True)
        with _upcast_on_cpu(self.roi_heads, batch):
            losses, rois = self.roi_heads.losses(levels, proposals, batch)
        losses = _merged(losses, self.rpn.losses(levels, rpn_outputs, batch))
        if self.config.masks:
            losses = _merged(losses, self.mask_head.losses(levels, rois, batch))
        for head in self.extra_heads.values():
            with _upcast_on_cpu(head, batch):
                losses = _merged(losses, head(levels, rois, batch))
        return losses

    def detect(self, batch: Batch) -> PaddedDetections | PaddedMasks:
        """Return the detections, in the pixels of the batch's resized images."""
        views = with_mirror_images(batch) if self.config.test_flip else batch
        levels = self.pyramid(views)
        proposals, _ = self.propose(levels, views, training=False)
        with _upcast_on_cpu(self.roi_heads, views):
            scores, boxes = self.roi_heads.classify(levels, proposals, views.sizes)
        if self.config.test_flip:
            scores, boxes = joined_candidates(scores, boxes, batch.sizes)
            levels = [level[::2] for level in levels]  # masks come from the images themselves
        found = self.postprocess(scores, boxes, batch.sizes, self.config)
        return self.mask_head.segment(levels, found) if self.config.masks else found

    def features(self, batch: Batch) -> tuple[list[Tensor], Any]:
        """Return the pyramid's levels, and the RPN's anchors for them, or None if the first stage has none."""
        levels, (height, width) = self.pyramid(batch), batch.images.shape[2:]
        has_anchors = hasattr(self.rpn, "anchors")
        return levels, self.anchors(levels, height, width, wide_dtype(levels[0].dtype)) if has_anchors else None

    def pyramid(self, batch: Batch) -> list[Tensor]:
        """Return the pyramid's levels, finest first."""
        images = normalize(batch, self.config, compute_dtype(self._example_weight()))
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

    @property
    def roi_heads(self) -> Any:
        """The user's own module, or else ours over the current `pooler` and `stages`."""
        if "roi_heads" in self._modules:
            return self._modules["roi_heads"]
        return RoIHeads(self.pooler, self.stages, self.config.iou_aware)

    @roi_heads.setter
    def roi_heads(self, module: nn.Module) -> None:
        for name in ("pooler", "box_head", "later_stages"):  # or their weights would be stored, and never trained
            self._modules.pop(name, None)
        self._modules["roi_heads"] = module

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "roi_heads":  # nn.Module would register the module and skip the setter
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def stages(self) -> list[Any]:
        """The box stages in their order. There are none if the RoI heads are the user's own."""
        return [] if "roi_heads" in self._modules else [self.box_head, *self.later_stages]

    @property
    def has_own_parts(self) -> bool:
        """Whether a part is the user's own, so that the config alone cannot build this model again."""
        are_ours = isinstance(self.fpn, FeaturePyramid) and isinstance(self.rpn, RegionProposalNetwork | DenseStage)
        return self.config.backbone == "custom" or not are_ours or not self.stages or len(self.extra_heads) > 0

    @property
    def anchors(self) -> nn.Module:
        return self.rpn.anchors

    @property
    def score_threshold(self) -> float:
        return self.config.score_threshold

    @score_threshold.setter
    def score_threshold(self, value: float) -> None:
        checked = from_dict(ModelConfig, {"score_threshold": value}, "model.")
        self.config = replace(self.config, score_threshold=checked.score_threshold)

    def _example_weight(self) -> Tensor:
        """Return a weight with the model's dtype and device. A norm's would not do: it stays fp32 in a half model."""
        for part in (self.rpn, self):
            for parameter in part.parameters():
                if parameter.dim() > 1:
                    return parameter
        raise UserError("The model has no weights.")


def _upcast_on_cpu(part: object, batch: Batch) -> AbstractContextManager[Any]:
    """Return the context to run `part` in. PyTorch's own layers, unlike ours, are very slow in half on a CPU."""
    is_ours = isinstance(part, (ResNet, FeaturePyramid, RegionProposalNetwork, DenseStage, RoIHeads))
    return widened_layers() if batch.images.is_cpu and not is_ours else nullcontext()


def _merged(losses: dict[str, Tensor], more: dict[str, Tensor]) -> dict[str, Tensor]:
    if not isinstance(more, Mapping):
        raise UserError(f"A head must return a dict of losses by name, not a {type(more).__name__}.")
    for name in more:
        if name in losses:
            raise UserError(f"Two parts of the model return a loss named '{name}'. Rename one.")
    return {**losses, **more}
