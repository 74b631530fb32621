"""Mask R-CNN's head: for each box, a small grid that says which parts of it belong to the object."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.heads.mask_grids import MASK_SIZE, mask_targets
from detector.model.heads.pooler import Pooler
from detector.model.heads.roi_heads import SampledRois
from detector.model.layers.conv_linear import Conv
from detector.model.layers.folding import roi_convolutions
from detector.model.layers.norms import make_norm
from detector.model.postprocess import PaddedDetections
from detector.model.sampling import at_most
from detector.ops.cpu.widened import conv_bias_act
from detector.ops.dispatch import is_eager, is_exporting

_CONVOLUTIONS = 4
_SLOTS_AT_A_TIME = 128  # of each image, in inference
_VALUES_AT_A_TIME = 2**22  # before upsampling: 83 boxes of 256 channels


class PaddedMasks(NamedTuple):
    """`PaddedDetections`, with a mask for each."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    counts: Tensor
    masks: Tensor  # [B, D, 28, 28] probabilities, on a grid over the box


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
    """torchvision's mask head, as wide as the pyramid."""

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
            return self._predict(hidden)
        # The last two layers are an eighth of the head's work, but most of its memory. So they run on a part of the
        # boxes at a time, and again in backward.
        parts = hidden.chunk(math.ceil(hidden.numel() / _VALUES_AT_A_TIME))
        return torch.cat(
            [checkpoint(self._predict, one, use_reentrant=False, preserve_rng_state=False) for one in parts]
        )

    def losses(self, levels: list[Tensor], rois: SampledRois, batch: Batch) -> dict[str, Tensor]:
        """Return the mean cross-entropy over the grids of the positive samples whose objects have a mask."""
        if batch.has_mask is None:
            raise ValueError("model.masks is true, but the batch has no gt_masks")
        quota = max(1, int(self.config.roi_samples * self.config.roi_positive_fraction))
        slots = at_most(quota, rois.boxes.shape[1])  # the positives come first
        boxes, gt_index = rois.boxes[:, :slots], rois.gt_index[:, :slots]
        counted = rois.positive[:, :slots] & batch.has_mask.gather(1, gt_index)
        # With no mask to learn, the first box runs all the same: norms need statistics, and ranks need gradients.
        is_first = torch.arange(counted.numel(), device=boxes.device).view_as(counted) == 0
        runs = counted | (is_first & ~counted.any())

        rows = _rows_to_run(runs)
        logits = self._logits(levels, boxes, batch.gt_labels.gather(1, gt_index), runs, rows)
        targets = mask_targets(batch, boxes, gt_index, counted, self.config.aligned_masks)[rows]
        errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((1, 2))
        return {"loss_mask": errors.where(counted.flatten()[rows], 0).sum() / counted.sum().clamp(min=1)}

    def segment(self, levels: list[Tensor], found: PaddedDetections) -> PaddedMasks:
        """Return the detections with their masks. An empty slot's is zero."""
        valid = torch.arange(found.scores.shape[1], device=found.scores.device) < found.counts[:, None]
        columns = found.boxes, found.labels, valid
        # An exported graph would grow with the number of parts.
        parts = [columns] if is_exporting() else zip(*(column.split(_SLOTS_AT_A_TIME, 1) for column in columns))
        return PaddedMasks(*found, torch.cat([self._probabilities(levels, *part) for part in parts], 1))

    def _predict(self, hidden: Tensor) -> Tensor:
        return self.predictor(self.upsample(hidden).relu())

    def _probabilities(self, levels: list[Tensor], boxes: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
        rows = _rows_to_run(valid)
        if isinstance(rows, slice):
            masks = self._logits(levels, boxes, labels, valid, rows).sigmoid()
        else:
            masks = boxes.new_zeros(valid.numel(), MASK_SIZE, MASK_SIZE)
            if is_exporting() or len(rows):
                masks[rows] = self._logits(levels, boxes, labels, valid, rows).sigmoid()
        return masks.unflatten(0, valid.shape).where(valid[..., None, None], 0)

    def _logits(
        self, levels: list[Tensor], boxes: Tensor, labels: Tensor, valid: Tensor, rows: Tensor | slice
    ) -> Tensor:
        """Return, for those `rows` of the flattened boxes [B, R, 4], the logits [N, 28, 28] of each one's own class."""
        logits = self(self.pooler(levels, boxes, valid)[rows], valid.flatten()[rows])
        if logits.shape[1] > 1:  # `gather` would save all classes' logits for backward
            is_own = labels.flatten()[rows, None] == torch.arange(1, logits.shape[1] + 1, device=labels.device)
            return logits.where(is_own[..., None, None], 0).sum(1, dtype=boxes.dtype)
        return logits[:, 0].to(boxes.dtype)


def _rows_to_run(valid: Tensor) -> Tensor | slice:
    """Return the slots to run the head on. The empty ones, often nine in ten, can cost as much as the backbone.

    They run all the same, to keep shapes fixed, except eagerly on a CPU and in an export that takes a single image.
    """
    if is_exporting() and statically_known_true(valid.shape[0] == 1):
        rows = (valid[0] | (torch.arange(valid.shape[1]) == 0)).nonzero()[:, 0]  # not every runtime takes no rows
        torch._check(rows.shape[0] > 0)
        return rows
    return slice(None) if _keeps_shapes(valid) else valid.flatten().nonzero()[:, 0]


def _keeps_shapes(tensor: Tensor) -> bool:
    """Return whether no shape may depend on values: on a GPU, or while the step is traced or recorded."""
    return not (tensor.is_cpu and is_eager(tensor)) or torch._C._len_torch_dispatch_stack() > 0
