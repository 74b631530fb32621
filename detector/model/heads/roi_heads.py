"""The second stage: pool each proposal's features, and pass them through one box stage or a cascade of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.model.boxes import Proposals
from detector.model.heads.iou_aware import calibrated


class SampledRois(NamedTuple):
    """The boxes that the first box stage trained on. In each image the positives come first."""

    boxes: Tensor  # [B, S, 4]
    valid: Tensor  # [B, S]: which slots hold a box
    positive: Tensor  # [B, S]: which of them lie on an object
    gt_index: Tensor  # [B, S]: that object's slot in the batch, and 0 where not positive


class RoIHeads:
    """Runs a pooler and box stages. It is not an nn.Module, so that the state dict's keys stay `box_head.*`."""

    def __init__(self, pooler: nn.Module, stages: Sequence[Any], iou_aware: bool = False) -> None:
        self.pooler, self.stages, self.iou_aware = pooler, stages, iou_aware

    def losses(self, levels: list[Tensor], proposals: Proposals, batch: Batch) -> tuple[dict[str, Tensor], SampledRois]:
        """Return the stages' losses and the first one's samples. From stage 2 on, a name ends in the stage's number."""
        losses = {}
        for number, stage in enumerate(self.stages, 1):
            proposals, samples = stage.sample(proposals, batch)
            if number == 1:
                rois = SampledRois(proposals.boxes, proposals.valid, samples.positive, samples.gt_index)
            logits, deltas = self._run(stage, levels, proposals)
            for name, loss in stage.losses(logits, deltas, proposals.boxes, samples, batch).items():
                losses[name if number == 1 else f"{name}_{number}"] = loss
            if number < len(self.stages):
                proposals = stage.refine(logits, deltas, proposals, batch.sizes)
        return losses, rois

    def classify(self, levels: list[Tensor], proposals: Proposals, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stages' mean scores [B, K, R], -1 in empty slots, and the last stage's boxes [B, K, R, 4]."""
        probabilities = []
        for number, stage in enumerate(self.stages, 1):
            logits, deltas = self._run(stage, levels, proposals)
            probabilities.append(logits.to(proposals.boxes.dtype).softmax(-1)[..., 1:])  # without the background
            if number < len(self.stages):
                proposals = stage.refine(logits, deltas, proposals, image_sizes)
        scores = torch.stack(probabilities).mean(0)
        if proposals.scores is not None:
            scores = (scores * proposals.scores[..., None]).sqrt()  # the geometric mean with the first stage's
        if self.iou_aware:
            scores = calibrated(scores)
        return scores.where(proposals.valid[..., None], -1).transpose(1, 2), stage.boxes(deltas, proposals)

    def _run(self, stage: nn.Module, levels: list[Tensor], proposals: Proposals) -> tuple[Tensor, Tensor]:
        pooled = self.pooler(levels, proposals.boxes, proposals.valid)
        return stage(pooled, proposals.valid)
