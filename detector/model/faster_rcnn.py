"""The detector."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.anchors import AnchorGrid, Anchors
from detector.model.box_head import BoxHead, Detections
from detector.model.fpn import FeaturePyramid
from detector.model.inputs import make_batch, rescale
from detector.model.resnet import ResNet
from detector.model.rpn import RegionProposalNetwork
from detector.ops.tensors import compute_dtype, wide_dtype


class FasterRCNN(nn.Module):
    """Features are in autocast's dtype, or else in the weights'. Boxes and losses are never below fp32.

    The dtype is read once and autocast is off inside, because its rules would widen activations again.
    """

    def __init__(self, config: ModelConfig, classes: Sequence[str]) -> None:
        super().__init__()
        self.config = config
        self.classes = list(classes)  # label k is classes[k - 1]
        self.category_ids: list[int | str] = list(range(1, len(classes) + 1))  # the training set's own ids
        self.backbone = ResNet(config)
        self.fpn = FeaturePyramid(self.backbone.channels, config.fpn_channels)
        self.anchors = AnchorGrid(config)
        self.rpn = RegionProposalNetwork(config)
        self.box_head = BoxHead(config, len(classes))
        self.to(memory_format=torch.channels_last).train()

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
        boxes = rescale(found.boxes, batch.sizes, sizes).minimum(sizes.repeat(1, 2)[:, None])
        return [
            {"boxes": boxes[i, :count], "scores": found.scores[i, :count], "labels": found.labels[i, :count]}
            for i, count in enumerate(found.counts.tolist())
        ]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config, images = self.config, self._normalize(batch)
        with torch.autocast(images.device.type, enabled=False):
            levels, anchors = self._pyramid(images)
            batch = batch._replace(gt_boxes=batch.gt_boxes.to(anchors.boxes.dtype))
            proposals = self.rpn.propose(levels, anchors, batch.sizes, config.train_candidates, config.train_proposals)
            return {**self.box_head.losses(levels, *proposals, batch), **self.rpn.losses(levels, anchors, batch)}

    def detect(self, batch: Batch) -> Detections:
        config, images = self.config, self._normalize(batch)
        with torch.autocast(images.device.type, enabled=False):
            levels, anchors = self._pyramid(images)
            proposals = self.rpn.propose(levels, anchors, batch.sizes, config.test_candidates, config.test_proposals)
            return self.box_head.detect(levels, *proposals, batch.sizes)

    def _normalize(self, batch: Batch) -> Tensor:
        """Standardised pixels in the features' dtype, with zeros in the padding."""
        dtype = compute_dtype(self.rpn.conv.weight)
        white = 255 if batch.images.dtype == torch.uint8 else 1
        planes = zip(batch.images.to(wide_dtype(dtype)).unbind(1), self.config.image_mean, self.config.image_std)
        pixels = torch.stack([(plane - white * mean) / (white * std) for plane, mean, std in planes], -1)
        rows = torch.arange(pixels.shape[1], device=pixels.device) < batch.sizes[:, 1:]
        columns = torch.arange(pixels.shape[2], device=pixels.device) < batch.sizes[:, :1]
        return pixels.to(dtype).where(rows[:, :, None, None] & columns[:, None, :, None], 0).permute(0, 3, 1, 2)

    def _pyramid(self, images: Tensor) -> tuple[list[Tensor], Anchors]:
        levels = self.fpn(self.backbone(images))
        return levels, self.anchors(levels, images.shape[2], images.shape[3], wide_dtype(images.dtype))
