"""A box stage: classify each proposal and refine its box."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import Proposals, clip, decode, encode, giou_loss, sizes_of, take
from detector.model.layers.conv_linear import Conv, Linear
from detector.model.layers.folding import roi_convolutions
from detector.model.layers.norms import make_norm
from detector.model.losses import iou_aware_loss, regression_loss, weighted
from detector.model.sampling import Samples, sample
from detector.model.unlabelled import merged_into_background, unlabelled_at
from detector.ops.match import match_boxes
from detector.ops.reference import IGNORED

_V2_CONVOLUTIONS = 4


class BoxStage(nn.Module):
    def __init__(self, config: ModelConfig, class_count: int, index: int = 0) -> None:
        """`index` is the stage's place in a cascade. Later stages predict finer deltas, and their losses weigh less."""
        super().__init__()
        self.config, self.index = config, index
        self.delta_weights = (10.0 * (index + 1), 5.0 * (index + 1))
        self.thresholds = config.roi_negative_iou, config.roi_positive_iou
        if config.cascade_ious:
            self.thresholds = config.cascade_ious[index], config.cascade_ious[index]

        channels, depth = config.fpn_channels, _V2_CONVOLUTIONS if config.version == 2 else 0
        self.convs = nn.ModuleList(Conv(channels, channels, 3, bias=False) for _ in range(depth))
        self.norms = nn.ModuleList(make_norm(config.head_norm, channels, config, masked=True) for _ in range(depth))
        for weight in self.convs.parameters():
            nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu")
        # fc1 takes the pooled features as they lie in memory: by row, column and channel.
        self.fc1 = Linear(config.roi_size**2 * channels, config.head_channels)
        self.fc2 = Linear(config.head_channels, config.head_channels) if config.version == 1 else None
        self.classifier = Linear(config.head_channels, 1 + class_count)  # background first
        self.regressor = Linear(config.head_channels, 4 if config.shared_regressor else 4 * class_count)
        for layer, std in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [B, R, 1 + K] and deltas [B, R, K, 4] for pooled features. `valid` [B, R] marks real boxes."""
        pooled = roi_convolutions(self.convs, self.norms, pooled, valid)
        hidden = self.fc1(pooled.permute(0, 2, 3, 1).flatten(1)).relu()
        if self.fc2 is not None:
            hidden = self.fc2(hidden).relu()
        logits = self.classifier(hidden).reshape(*valid.shape, -1)
        deltas = self.regressor(hidden).reshape(*valid.shape, -1, 4)
        class_count = logits.shape[2] - 1
        return logits, deltas.expand(-1, -1, class_count, -1)  # a shared regressor's deltas serve every class

    def sample(self, proposals: Proposals, batch: Batch) -> tuple[Proposals, Samples]:
        """Draw the boxes to train on. The ground truth joins the proposals, so even the first step has positives."""
        config, gt_valid = self.config, batch.gt_labels > 0
        boxes = torch.cat([proposals.boxes, batch.gt_boxes], 1)
        valid = torch.cat([proposals.valid, gt_valid], 1)
        matches = match_boxes(boxes, batch.gt_boxes, gt_valid, *self.thresholds, rescue=False).where(valid, IGNORED)
        samples = sample(matches, config.roi_samples, config.roi_positive_fraction)
        return Proposals(take(boxes, samples.index), samples.valid), samples

    def losses(
        self, logits: Tensor, deltas: Tensor, boxes: Tensor, samples: Samples, batch: Batch
    ) -> dict[str, Tensor]:
        """Return the classification loss and the box loss of the sampled `boxes`."""
        labels = batch.gt_labels.gather(1, samples.gt_index).where(samples.positive, 0)
        pred_deltas, logits = _of_class(deltas, (labels - 1).clamp(min=0)), logits.to(boxes.dtype)
        gt_boxes = take(batch.gt_boxes, samples.gt_index)
        if batch.unlabelled is not None:
            logits = merged_into_background(logits, unlabelled_at(boxes, batch) & ~samples.positive[..., None])
        if self.config.iou_aware:
            refined = decode(pred_deltas.detach(), boxes, self.delta_weights)
            classification = iou_aware_loss(logits, labels, refined, gt_boxes, samples.valid)
        else:
            targets = labels.where(samples.valid, -1).flatten()
            classification = functional.cross_entropy(logits.flatten(0, 1), targets, ignore_index=-1, reduction="sum")
        if self.config.box_loss == "giou":
            errors = giou_loss(decode(pred_deltas, boxes, self.delta_weights), gt_boxes).where(samples.positive, 0)
            regression = errors.sum() / samples.positive.sum().clamp(min=1)
        else:
            gt_deltas = encode(gt_boxes, boxes, self.delta_weights)
            regression = regression_loss(pred_deltas, gt_deltas, samples.positive, self.config.box_loss)
            regression = regression / samples.total
        losses = {"loss_classifier": classification / samples.total, "loss_box_reg": regression}
        return weighted(losses, self.config, self.index)

    def boxes(self, deltas: Tensor, proposals: Proposals) -> Tensor:
        """Return each proposal's refined box for each class, as [B, K, R, 4]."""
        return decode(deltas.transpose(1, 2), proposals.boxes[:, None], self.delta_weights)

    @torch.no_grad()
    def refine(self, logits: Tensor, deltas: Tensor, proposals: Proposals, image_sizes: Tensor) -> Proposals:
        """Return the next stage's proposals: each box moved by the deltas of its most probable class."""
        best_classes = logits[..., 1:].argmax(-1)
        boxes = decode(_of_class(deltas, best_classes), proposals.boxes, self.delta_weights)
        boxes = clip(boxes[:, None], image_sizes)[:, 0]
        return proposals._replace(boxes=boxes, valid=proposals.valid & (sizes_of(boxes) > 0).all(-1))


def _of_class(deltas: Tensor, classes: Tensor) -> Tensor:
    """Pick one class's deltas for each box: [B, R, K, 4] at [B, R] gives [B, R, 4]."""
    return take(deltas, classes[..., None]).squeeze(2)
