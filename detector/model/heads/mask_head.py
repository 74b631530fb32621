"""Mask R-CNN's head: for each box, a small grid that says which parts of it belong to the object.

It learns from these columns of the batch:
    masks [B, G, S, S]: uint8 from 0 to 255, each object's mask inside its own box, at any S
    has_mask [B, G]: false for an object with only a box
    mask_windows [B, G, 4], optional: what each mask shows of the image, if not its box

Without `aligned_masks`, targets and pasting keep the half-pixel shift and rounding of torchvision's weights.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import sizes_of, take
from detector.model.heads.pooler import Pooler
from detector.model.heads.slots import Rows, for_each_detection, or_first, positive_slots, rows_to_run
from detector.model.layers.conv_linear import Conv
from detector.model.layers.folding import roi_convolutions
from detector.model.layers.norms import make_norm
from detector.model.losses import weighted
from detector.model.parts import SampledRois, Targets, Tensors
from detector.model.postprocess import PaddedDetections
from detector.ops.cpu.widened import conv_bias_act
from detector.ops.dispatch import is_exporting
from detector.ops.roi_align import pyramid_roi_align
from detector.portable.detecting import bilinear_weights, grid_places
from detector.portable.pixels import resized_size

MASK_SIZE = 28  # cells along a grid's side
_CONVOLUTIONS = 4
_SATURATED = 1e-3  # nearer than this to 0 or 1, a probability says little of its logit
_VALUES_AT_A_TIME = 2**22  # before upsampling: 83 boxes of 256 channels


class Upsample(nn.ConvTranspose2d):
    """A 2x2 transposed convolution of stride 2. It runs as a 1x1 convolution, which is fast in any dtype on a CPU."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 2, 2)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if is_exporting():
            return super().forward(input)
        count, _, height, width = input.shape
        weight = self.weight.permute(2, 3, 1, 0).reshape(-1, self.in_channels, 1, 1)
        bias = None if self.bias is None else self.bias.repeat(4)
        blocks = conv_bias_act(input, weight, bias, 1, None, relu=False)  # each pixel's channels hold a 2x2 block
        blocks = blocks.permute(0, 2, 3, 1).unflatten(3, (2, 2, self.out_channels))  # [N, y, x, dy, dx, C]
        return blocks.transpose(2, 3).reshape(count, 2 * height, 2 * width, self.out_channels).permute(0, 3, 1, 2)


class MaskHead(nn.Module):
    """A `Head`: torchvision's, as wide as the pyramid."""

    def __init__(self, config: ModelConfig, strides: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.config, channels, has_norms = config, config.fpn_channels, config.version == 2
        self.pooler = Pooler(strides, MASK_SIZE // 2, config.roi_sampling_ratio, config.roi_aligned)
        self.convs = nn.ModuleList(Conv(channels, channels, 3, bias=not has_norms) for _ in range(_CONVOLUTIONS))
        self.norms = nn.ModuleList(
            make_norm(config.head_norm, channels, config, masked=True) if has_norms else nn.Identity()
            for _ in self.convs
        )
        self.upsample = Upsample(channels)
        self.predictor = Conv(channels, 1 if config.shared_regressor else class_count, 1)
        for name, parameter in self.named_parameters():
            if name == "predictor.weight":
                nn.init.normal_(parameter, std=channels**-0.5)  # from 0.001, learning takes over twice the steps
            elif parameter.dim() > 1:
                nn.init.kaiming_normal_(parameter, mode="fan_out", nonlinearity="relu")
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, pooled: Tensor, valid: Tensor) -> Tensor:
        """Return logits [N, K, 28, 28], where K is 1 if the classes share a mask. `valid` marks the real boxes."""
        hidden = roi_convolutions(self.convs, self.norms, pooled, valid)
        if is_exporting() or hidden.numel() <= _VALUES_AT_A_TIME:
            return self._last_layers(hidden)
        # The last two layers are an eighth of the head's work, but most of its memory. So they run on a part of the
        # boxes at a time, and again in backward.
        parts = hidden.chunk(math.ceil(hidden.numel() / _VALUES_AT_A_TIME))
        return torch.cat(
            [checkpoint(self._last_layers, one, use_reentrant=False, preserve_rng_state=False) for one in parts]
        )

    def losses(self, levels: list[Tensor], rois: SampledRois, batch: Batch) -> Tensors:
        """Return the mean cross-entropy over the grids of the positive samples whose objects have a mask."""
        if "masks" not in batch.columns:
            raise ValueError("model.masks is true, but the batch has no column of masks")
        slots = positive_slots(rois, self.config)
        boxes, gt_index = rois.boxes[:, :slots], rois.gt_index[:, :slots]
        counted = rois.positive[:, :slots] & batch.columns["has_mask"].gather(1, gt_index)
        rows = rows_to_run(runs := or_first(counted))
        logits = self._logits(levels, boxes, batch.gt_labels.gather(1, gt_index), runs, rows)
        targets = mask_targets(batch, boxes, gt_index, counted, self.config.aligned_masks)[rows]
        errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((1, 2))
        loss = errors.where(counted.flatten()[rows], 0).sum() / counted.sum().clamp(min=1)
        return weighted({"loss_mask": loss}, self.config)

    def predict(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """Return `masks` [B, D, 28, 28]: probabilities on a grid over each box, and zeros in an empty slot."""
        grids = for_each_detection(detections, (MASK_SIZE,) * 2, lambda *part: self._logits(levels, *part).sigmoid())
        return {"masks": grids}

    def comparable(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """An untrained head's probabilities are all about 0.5."""
        return {"logits of the masks": detections.columns["masks"].logit(_SATURATED)}

    def paste(self, result: Tensors, size: Sequence[int]) -> Tensors:
        return {"masks": paste(result["masks"], result["boxes"], size, self.config.aligned_masks)}

    def add_targets(self, batch: Batch, images: Sequence[Tensor], targets: Targets, config: ModelConfig) -> Batch:
        """Add masks that are as large as their images, resized as torchvision does. Any value but 0 is the object."""
        counts = [target["labels"].numel() for target in targets]
        height, width = (side + 1 for side in batch.images.shape[2:])
        bitmaps = batch.images.new_zeros(len(images), max(1, *counts), height, width, dtype=torch.uint8)
        for i, (image, target, count) in enumerate(zip(images, targets, counts)):
            if count == 0:
                continue
            masks = _checked_masks(target.get("masks"), f"targets[{i}]['masks']", [count, *image.shape[1:]])
            size = resized_size(image.shape[1], image.shape[2], config.min_size, config.max_size)
            coverage = (masks.to(bitmaps.device, non_blocking=True) != 0).byte() * 255
            own = bitmaps[i, :count, : size[0] + 1, : size[1] + 1]
            own[:, :-1, :-1] = functional.interpolate(coverage[:, None], size)[:, 0]
            own[:, -1] = own[:, -2].clone()  # torchvision's RoIAlign repeats the image's edge
            own[:, :, -1] = own[:, :, -2].clone()
        windows = torch.zeros_like(batch.gt_boxes)
        windows[..., 2].fill_(width)
        windows[..., 3].fill_(height)
        columns = {"masks": bitmaps, "has_mask": batch.gt_labels > 0, "mask_windows": windows}
        return batch._replace(columns=batch.columns | columns)

    def example_targets(self, batch: Batch) -> Tensors:
        masks = batch.gt_labels.new_ones(*batch.gt_labels.shape, 8, 8, dtype=torch.uint8)
        return {"masks": masks, "has_mask": batch.gt_labels > 0}

    def _last_layers(self, hidden: Tensor) -> Tensor:
        return self.predictor(self.upsample(hidden).relu())

    def _logits(self, levels: list[Tensor], boxes: Tensor, labels: Tensor, valid: Tensor, rows: Rows) -> Tensor:
        """Return, for those `rows` of the flattened boxes [B, R, 4], the logits [N, 28, 28] of each one's own class."""
        logits = self(self.pooler(levels, boxes, valid)[rows], valid.flatten()[rows])
        if logits.shape[1] > 1:  # `gather` would save all classes' logits for backward
            is_own = labels.flatten()[rows, None] == torch.arange(1, logits.shape[1] + 1, device=labels.device)
            return logits.where(is_own[..., None, None], 0).sum(1, dtype=boxes.dtype)
        return logits[:, 0].to(boxes.dtype)


def mask_targets(batch: Batch, boxes: Tensor, gt_index: Tensor, valid: Tensor, aligned: bool) -> Tensor:
    """Return how much of each grid cell [B * R, 28, 28] of boxes [B, R, 4] their objects cover, from 0 to 1."""
    image_count, slots, height, width = batch.columns["masks"].shape
    if not aligned:
        corners = boxes[..., :2] + 0.5
        boxes = torch.cat([corners, corners + sizes_of(boxes).clamp(min=1)], -1)
    windows = take(batch.columns.get("mask_windows", batch.gt_boxes), gt_index)
    window_widths, window_heights = sizes_of(windows).unbind(-1)
    zoom = torch.stack([window_widths / width, window_heights / height] * 2, -1)
    boxes = (boxes - windows[..., :2].repeat(1, 1, 2)) / zoom  # in the bitmaps' pixels

    # Each bitmap is an image of one channel. RoIAlign repeats an image's edge, so it gets a border of zeros.
    bitmaps = functional.pad(batch.columns["masks"].flatten(0, 1)[:, None], (1, 1, 1, 1)).to(boxes.dtype)
    bitmap_index = torch.arange(image_count, device=boxes.device)[:, None] * slots + gt_index
    rois = torch.cat([bitmap_index.where(valid, -1)[..., None], (boxes + 1).where(valid[..., None], 0)], -1)
    return pyramid_roi_align([bitmaps], [1.0], rois.flatten(0, 1), None, (MASK_SIZE, MASK_SIZE), 0, True)[:, 0] / 255


def paste(grids: Tensor, boxes: Tensor, size: Sequence[int], aligned: bool) -> Tensor:
    """Stretch grids [N, 28, 28] over their boxes in an image of that height and width, which gives [N, 1, H, W]."""
    x1, y1, x2, y2 = grid_places(boxes, MASK_SIZE, aligned, torch)[..., None].unbind(1)
    y, x, cells = (torch.arange(count, device=boxes.device) for count in (*size, MASK_SIZE))
    rows, columns = bilinear_weights(y, cells, y1, y2), bilinear_weights(x, cells, x1, x2)
    with torch.autocast(grids.device.type, enabled=False):
        return (rows @ grids @ columns.mT).clamp_(max=1)[:, None]


def _checked_masks(masks: object, name: str, shape: list[int]) -> Tensor:
    if not isinstance(masks, Tensor) or list(masks.shape) != shape:
        found = list(masks.shape) if isinstance(masks, Tensor) else type(masks).__name__
        raise ValueError(f"model.masks is true, so {name} must be a tensor of shape {shape}, not {found}")
    return masks
