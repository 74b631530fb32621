"""The padded batch that the loader makes and the model takes. B images, G box slots."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

COARSEST_STRIDE = 32
MASK_SIDE = 56  # S, twice the side of the mask head's output


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W], channels-last, uint8 or float in 0..1; H and W are multiples of 32
    sizes: Tensor  # [B, 2] int64: each image's width and height, after resizing and before padding
    gt_boxes: Tensor  # [B, G, 4] xyxy
    gt_labels: Tensor  # [B, G] int64 from 1; 0 in an empty slot
    gt_masks: Tensor | None = None  # [B, G, S, S] uint8 from 0 to 255: each object's mask inside its own box
    has_mask: Tensor | None = None  # [B, G] bool; false for an object with only a box
    mask_windows: Tensor | None = None  # [B, G, 4]: what each of `gt_masks` shows of the image, if not its box

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `change` applied to each tensor that it has."""
        tensors: list[Any] = [None if tensor is None else change(tensor) for tensor in self]
        return Batch(*tensors)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def with_masks(self, masks: Sequence[Tensor], has_mask: Sequence[Tensor]) -> "Batch":
        """Add each image's masks [N, S, S], and which of its objects have one [N], padded as the boxes are."""
        padded = self.gt_labels.new_zeros(*self.gt_labels.shape, *masks[0].shape[1:], dtype=torch.uint8)
        present = torch.zeros_like(self.gt_labels, dtype=torch.bool)
        for i, (image_masks, image_has_mask) in enumerate(zip(masks, has_mask)):
            padded[i, : len(image_masks)].copy_(image_masks)
            present[i, : len(image_masks)].copy_(image_has_mask)
        return self._replace(gt_masks=padded, has_mask=present)


def resized_size(height: int, width: int, min_size: float, max_size: float) -> tuple[int, int]:
    """Scale the short side to `min_size`, unless the long one would pass `max_size`. Rounds as torchvision does."""
    # On numbers these are min, max and int, but they leave the sizes open under torch.export.
    scale: Any = torch.sym_min(min_size / torch.sym_min(height, width), max_size / torch.sym_max(height, width))
    sides: Any = [torch.sym_max(1, math.trunc(side * scale)) for side in (height, width)]
    return sides[0], sides[1]


def round_up(value: int, step: int = COARSEST_STRIDE) -> int:
    return -(-value // step) * step


def pad_batch(
    images: Sequence[Tensor], boxes: Sequence[Tensor], labels: Sequence[Tensor], height: int, width: int
) -> Batch:
    """Pad images and their objects to fixed shapes. For inference, `boxes` and `labels` may be empty lists."""
    device = images[0].device
    slots = 2 ** (max([32, *map(len, labels)]) - 1).bit_length()  # few counts, since each takes a CUDA graph
    batch = Batch(
        images[0].new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2),
        torch.tensor([[image.shape[2], image.shape[1]] for image in images]).to(device, non_blocking=True),
        torch.zeros(len(images), slots, 4, dtype=boxes[0].dtype if boxes else torch.float32, device=device),
        torch.zeros(len(images), slots, dtype=torch.int64, device=device),
    )
    for i, image in enumerate(images):
        batch.images[i, :, : image.shape[1], : image.shape[2]].copy_(image)
    for i, (image_boxes, image_labels) in enumerate(zip(boxes, labels)):
        batch.gt_boxes[i, : len(image_labels)].copy_(image_boxes)
        batch.gt_labels[i, : len(image_labels)].copy_(image_labels)
    return batch
