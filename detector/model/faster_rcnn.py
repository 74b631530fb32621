"""The detector."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.keys import from_dict
from detector.config.model import ModelConfig
from detector.model.anchors import AnchorGrid, Anchors
from detector.model.backbone import checked_pyramid, make_backbone
from detector.model.box_stage import BoxStage
from detector.model.boxes import Proposals
from detector.model.fpn import FeaturePyramid
from detector.model.inputs import make_batch, normalize, to_original
from detector.model.pooler import Pooler
from detector.model.resnet import ResNet
from detector.model.rpn import RegionProposalNetwork
from detector.model.selection import PaddedDetections, select_detections, select_proposals
from detector.ops.tensors import compute_dtype, wide_dtype
from detector.ops.widened import widened_layers


class FasterRCNN(nn.Module):
    """Features are in autocast's dtype, or else in the weights'. Boxes and losses are never below fp32.

    A part that is not given is the one that `config` describes. A backbone is any module that returns a list of
    maps, finest first, and states their `channels` and `strides`.
    """

    def __init__(
        self,
        config: ModelConfig,
        classes: Sequence[str],
        backbone: nn.Module | None = None,
        pooler: nn.Module | None = None,
        stages: Sequence[BoxStage] | None = None,
        postprocess: Callable[[Tensor, Tensor, Tensor, ModelConfig], PaddedDetections] = select_detections,
    ) -> None:
        super().__init__()
        self.config = config
        self.classes = list(classes)  # label k is classes[k - 1]
        self.category_ids: list[int | str] = list(range(1, len(classes) + 1))  # the training set's own ids
        self.backbone: Any = make_backbone(config) if backbone is None else backbone
        channels, strides = checked_pyramid(self.backbone, config)
        self.fpn = FeaturePyramid(channels, config)
        self.anchors = AnchorGrid(config)
        self.rpn = RegionProposalNetwork(config)
        pooling = config.roi_size, config.roi_sampling_ratio, config.roi_aligned
        self.pooler = pooler or Pooler(strides, *pooling)
        stages = stages or [BoxStage(config, len(classes), index) for index in range(len(config.cascade_ious) or 1)]
        # The first stage has a name of its own, which checkpoints hold.
        self.box_head, *later_stages = stages
        self.later_stages = nn.ModuleList(later_stages)
        self.postprocess = postprocess
        self.to(memory_format=torch.channels_last).train()

    @property
    def stages(self) -> list[Any]:
        return [self.box_head, *self.later_stages]

    @property
    def score_threshold(self) -> float:
        return self.config.score_threshold

    @score_threshold.setter
    def score_threshold(self, value: float) -> None:
        checked = from_dict(ModelConfig, {"score_threshold": value}, "model.")
        self.config = replace(self.config, score_threshold=checked.score_threshold)

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Mapping[str, Tensor]] | None = None
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        """As torchvision's: the losses in training mode, or else boxes, scores and labels for each image."""
        if self.training and targets is None:
            raise ValueError("targets are needed in training mode; call model.eval() to detect")
        weight = self.rpn.conv.weight
        targets = targets if self.training else None
        batch, sizes = make_batch(
            images, targets, self.config, len(self.classes), wide_dtype(weight.dtype), weight.device
        )
        if self.training:
            return self.losses(batch)
        found = self.detect(batch)
        boxes = to_original(found.boxes, batch.sizes, sizes)
        return [
            {"boxes": boxes[i, :count], "scores": found.scores[i, :count], "labels": found.labels[i, :count]}
            for i, count in enumerate(found.counts.tolist())
        ]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config, losses = self.config, {}
        levels, anchors = self.features(batch)
        batch = batch._replace(gt_boxes=batch.gt_boxes.to(anchors.boxes.dtype))
        proposals = self.propose(levels, anchors, batch.sizes, config.train_candidates, config.train_proposals)
        for number, stage in enumerate(self.stages, 1):
            proposals, samples = stage.sample(proposals, batch)
            logits, deltas = stage(self.pooler(levels, *proposals), proposals.valid)
            for name, loss in stage.losses(logits, deltas, proposals.boxes, samples, batch).items():
                losses[name if number == 1 else f"{name}_{number}"] = loss
            if number < len(self.stages):
                proposals = stage.refine(logits, deltas, proposals, batch.sizes)
        return {**losses, **self.rpn.losses(levels, anchors, batch)}

    def detect(self, batch: Batch) -> PaddedDetections:
        config = self.config
        levels, anchors = self.features(batch)
        proposals = self.propose(levels, anchors, batch.sizes, config.test_candidates, config.test_proposals)
        scores, boxes = self.classify(levels, proposals, batch.sizes)
        return self.postprocess(scores, boxes, batch.sizes, config)

    def features(self, batch: Batch) -> tuple[list[Tensor], Anchors]:
        """The pyramid's levels, finest first, and their anchors."""
        images = normalize(batch, self.config, compute_dtype(self.rpn.conv.weight))
        has_plain_layers = not isinstance(self.backbone, ResNet)
        with widened_layers() if has_plain_layers and images.is_cpu else nullcontext():
            maps = self.backbone(images)
        levels = self.fpn(maps)
        return levels, self.anchors(levels, images.shape[2], images.shape[3], wide_dtype(images.dtype))

    @torch.no_grad()
    def propose(
        self, levels: list[Tensor], anchors: Anchors, image_sizes: Tensor, candidates: int, count: int
    ) -> Proposals:
        return select_proposals(
            self.rpn(levels), anchors.boxes, image_sizes, candidates, count, self.config.rpn_nms_iou
        )

    def classify(self, levels: list[Tensor], proposals: Proposals, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """The stages' mean scores [B, K, R], which are -1 in empty slots, and the last one's boxes [B, K, R, 4]."""
        chances = []
        for stage in self.stages:
            logits, deltas = stage(self.pooler(levels, *proposals), proposals.valid)
            chances.append(logits.to(proposals.boxes.dtype).softmax(-1)[..., 1:])
            if len(chances) < len(self.stages):
                proposals = stage.refine(logits, deltas, proposals, image_sizes)
        scores = torch.stack(chances).mean(0).where(proposals.valid[..., None], -1)
        return scores.transpose(1, 2), stage.boxes(deltas, proposals)
