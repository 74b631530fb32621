"""The padded batch that the loader makes and the model takes. B images, G box slots, K classes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

COARSEST_STRIDE = 32


class Batch(NamedTuple):
    images: Tensor  # [B, C, H, W], channels-last, uint8 or float in 0..1; H and W are multiples of 32
    sizes: Tensor  # [B, 2] int64: each image's width and height, after resizing and before padding
    gt_boxes: Tensor  # [B, G, 4] xyxy
    gt_labels: Tensor  # [B, G] int64 from 1; 0 in an empty slot
    columns: dict[str, Tensor] = {}  # noqa: RUF012  # [B, G, ...]: what else is known of each object, for the heads
    # Only where some images are not labelled for every class. One that is no mosaic has four equal corners.
    unlabelled: Tensor | None = None  # [B, 4, K] bool: those classes, in each corner of a mosaic, row by row
    seams: Tensor | None = None  # [B, 2] int64: the x and y at which the corners meet

    def tensors(self) -> list[Tensor]:
        optional = [tensor for tensor in (self.unlabelled, self.seams) if tensor is not None]
        return [self.images, self.sizes, self.gt_boxes, self.gt_labels, *self.columns.values(), *optional]

    @staticmethod
    def of_tensors(column_names: Collection[str], tensors: Iterable[Tensor]) -> "Batch":
        """Undo `tensors`."""
        images, sizes, gt_boxes, gt_labels, *rest = tensors
        return Batch(images, sizes, gt_boxes, gt_labels, dict(zip(column_names, rest)), *rest[len(column_names) :])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `change` applied to each of its tensors."""
        return Batch.of_tensors(self.columns, map(change, self.tensors()))

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def with_columns(self, per_image: Sequence[Mapping[str, Tensor]]) -> "Batch":
        """Add each image's columns [N, ...], padded with zeros as the boxes are. All images have the same names."""
        columns = dict(self.columns)
        for name in per_image[0]:
            values = [one[name] for one in per_image]
            example = max(values, key=len)  # that of an image without objects may have any shape and dtype
            columns[name] = self.gt_labels.new_zeros(*self.gt_labels.shape, *example.shape[1:], dtype=example.dtype)
            for slots, rows in zip(columns[name], values, strict=True):
                if len(rows):
                    slots[: len(rows)].copy_(rows)
        return self._replace(columns=columns)


def round_up(value: int, step: int = COARSEST_STRIDE) -> int:
    return (value + step - 1) // step * step  # of no negative number, which an ONNX graph would round the other way


def pad_batch(
    images: Sequence[Tensor], boxes: Sequence[Tensor], labels: Sequence[Tensor], height: int, width: int
) -> Batch:
    """Pad images and their objects to fixed shapes. For inference, `boxes` and `labels` may be empty lists."""
    device = images[0].device
    slots = 2 ** (max([32, *map(len, labels)]) - 1).bit_length()  # few counts, since each takes a CUDA graph
    batch = Batch(
        images[0].new_zeros(len(images), height, width, len(images[0])).permute(0, 3, 1, 2),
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
