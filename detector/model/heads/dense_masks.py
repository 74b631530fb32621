"""Targets whose masks are as large as their images, as torchvision takes them. The loader's are compact instead."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from detector.batch import Batch, resized_size
from detector.config.model import ModelConfig


def with_dense_masks(
    batch: Batch, images: Sequence[Tensor], targets: Sequence[Mapping[str, Tensor]], config: ModelConfig
) -> Batch:
    """Add the targets' masks to their batch, resized as torchvision does. Any value but 0 is the object."""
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
    return batch._replace(gt_masks=bitmaps, has_mask=batch.gt_labels > 0, mask_windows=windows)


def _checked_masks(masks: object, name: str, shape: list[int]) -> Tensor:
    if not isinstance(masks, Tensor) or list(masks.shape) != shape:
        found = list(masks.shape) if isinstance(masks, Tensor) else type(masks).__name__
        raise ValueError(f"model.masks is true, so {name} must be a tensor of shape {shape}, not {found}")
    return masks
