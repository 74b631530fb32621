"""The second stage: pool each proposal's features, and pass them through one box stage or a cascade of them."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import Proposals
from detector.model.heads.box_stage import BoxStage
from detector.model.heads.pooler import DeformablePooler, Pooler
from detector.model.parts import SampledRois
from detector.model.unlabelled import doubtful_rois

_ODDS_FACTOR = 2.5  # maps a score of 0.29 to 0.5


class RoIHeads(nn.Module):
    """Our `SecondStage`."""

    def __init__(self, config: ModelConfig, strides: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.iou_aware = config.iou_aware
        self.pooler = (
            DeformablePooler(config, strides)
            if config.roi_pooling == "deformable"
            else Pooler(strides, config.roi_size, config.roi_sampling_ratio, config.roi_aligned)
        )
        stages = [BoxStage(config, class_count, index) for index in range(len(config.cascade_ious) or 1)]
        self.stages = cast(Sequence[BoxStage], nn.ModuleList(stages))

    def forward(self, levels: list[Tensor], proposals: Proposals, stage: int = 0) -> tuple[Tensor, Tensor]:
        """Return one stage's logits [B, R, 1 + K] and deltas [B, R, K, 4] for the proposals."""
        return self.stages[stage](self.pooler(levels, proposals.boxes, proposals.valid), proposals.valid)

    def losses(self, levels: list[Tensor], proposals: Proposals, batch: Batch) -> tuple[dict[str, Tensor], SampledRois]:
        """Return the stages' losses and the first one's samples. From stage 2 on, a name ends in the stage's number."""
        losses = {}
        for number, stage in enumerate(self.stages, 1):
            proposals, samples = stage.sample(proposals, batch)
            logits, deltas = self(levels, proposals, number - 1)
            if number == 1:
                rois = SampledRois(proposals.boxes, proposals.valid, samples.positive, samples.gt_index)
                if batch.unlabelled is not None:
                    rois = rois._replace(doubtful=doubtful_rois(logits, rois, batch))
            for name, loss in stage.losses(logits, deltas, proposals.boxes, samples, batch).items():
                losses[name if number == 1 else f"{name}_{number}"] = loss
            if number < len(self.stages):
                proposals = stage.refine(logits, deltas, proposals, batch.sizes)
        return losses, rois

    def classify(self, levels: list[Tensor], proposals: Proposals, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stages' mean scores [B, K, R], -1 in empty slots, and the last stage's boxes [B, K, R, 4]."""
        probabilities = []
        for number, stage in enumerate(self.stages, 1):
            logits, deltas = self(levels, proposals, number - 1)
            probabilities.append(logits.to(proposals.boxes.dtype).softmax(-1)[..., 1:])  # without the background
            if number < len(self.stages):
                proposals = stage.refine(logits, deltas, proposals, image_sizes)
        scores = torch.stack(probabilities).mean(0)
        if proposals.scores is not None:
            scores = (scores * proposals.scores[..., None]).sqrt()  # the geometric mean with the first stage's
        if self.iou_aware:
            scores = calibrated(scores)
        return scores.where(proposals.valid[..., None], -1).transpose(1, 2), stage.boxes(deltas, proposals)


def calibrated(scores: Tensor) -> Tensor:
    """Raise `model.iou_aware`'s scores and keep their order. Their best F1 is near 0.3, whereas people cut at 0.5."""
    return _ODDS_FACTOR * scores / (1 + (_ODDS_FACTOR - 1) * scores)
