"""A box stage: classify each proposal and refine its box."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import Proposals, clip, decode, encode, regression_loss, sizes_of, take
from detector.model.layers import Linear
from detector.model.sampling import Samples, sample
from detector.ops.match import match_boxes
from detector.ops.reference import IGNORED

_DELTA_WEIGHTS = (10.0, 5.0)


class BoxStage(nn.Module):
    def __init__(self, config: ModelConfig, class_count: int) -> None:
        super().__init__()
        self.config = config
        # fc1 takes the pooled features as they lie in memory: by row, column and channel.
        self.fc1 = Linear(config.roi_size**2 * config.fpn_channels, config.head_channels)
        self.fc2 = Linear(config.head_channels, config.head_channels)
        self.classifier = Linear(config.head_channels, 1 + class_count)  # background first
        self.regressor = Linear(config.head_channels, 4 * class_count)
        for layer, std in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, R, 1 + K] and deltas [B, R, K, 4] for the pooled features of the slots `valid` [B, R]."""
        hidden = self.fc1(pooled.permute(0, 2, 3, 1).flatten(1)).relu()
        hidden = self.fc2(hidden).relu()
        return self.classifier(hidden).reshape(*valid.shape, -1), self.regressor(hidden).reshape(*valid.shape, -1, 4)

    def sample(self, proposals: Proposals, batch: Batch) -> tuple[Proposals, Samples]:
        """The boxes to train on. The ground truth joins the proposals, so there are positives from the first step."""
        config, gt_valid = self.config, batch.gt_labels > 0
        boxes = torch.cat([proposals.boxes, batch.gt_boxes], 1)
        valid = torch.cat([proposals.valid, gt_valid], 1)
        thresholds = config.roi_negative_iou, config.roi_positive_iou
        matches = match_boxes(boxes, batch.gt_boxes, gt_valid, *thresholds, rescue=False).where(valid, IGNORED)
        samples = sample(matches, config.roi_samples, config.roi_positive_fraction)
        return Proposals(take(boxes, samples.index), samples.valid), samples

    def losses(
        self, logits: Tensor, deltas: Tensor, boxes: Tensor, samples: Samples, batch: Batch
    ) -> dict[str, Tensor]:
        labels = batch.gt_labels.gather(1, samples.gt_index).where(samples.positive, 0)
        targets = labels.where(samples.valid, -1).flatten()
        classification = functional.cross_entropy(
            logits.flatten(0, 1).to(boxes.dtype), targets, ignore_index=-1, reduction="sum"
        )
        pred_deltas = _of_class(deltas, (labels - 1).clamp(min=0))
        gt_deltas = encode(take(batch.gt_boxes, samples.gt_index), boxes, _DELTA_WEIGHTS)
        regression = regression_loss(pred_deltas, gt_deltas, samples.positive, self.config.box_loss)
        return {"loss_classifier": classification / samples.total, "loss_box_reg": regression / samples.total}

    def boxes(self, deltas: Tensor, proposals: Proposals) -> Tensor:
        """[B, K, R, 4]: where each class would put each proposal."""
        return decode(deltas.transpose(1, 2), proposals.boxes[:, None], _DELTA_WEIGHTS)

    @torch.no_grad()
    def refine(self, logits: Tensor, deltas: Tensor, proposals: Proposals, image_sizes: Tensor) -> Proposals:
        """The next stage's proposals: each box as its likeliest class puts it."""
        boxes = decode(_of_class(deltas, logits[..., 1:].argmax(-1)), proposals.boxes, _DELTA_WEIGHTS)
        boxes = clip(boxes[:, None], image_sizes)[:, 0]
        return Proposals(boxes, proposals.valid & (sizes_of(boxes) > 0).all(-1))


def _of_class(deltas: Tensor, classes: Tensor) -> Tensor:
    """[B, R, K, 4] at [B, R] gives [B, R, 4]."""
    return take(deltas, classes[..., None]).squeeze(2)
