"""An image with its objects, from the reader to the batch. Whatever moves the pixels moves the objects too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from detector.batch import Batch, pad_batch, round_up
from detector.datasets.annotations import Annotations
from detector.loading.decoding import DecodedImage
from detector.loading.sample_masks import SampleMasks


@dataclass(frozen=True)
class Sample:
    image: Tensor  # [3, H, W]
    boxes: Tensor  # [N, 4] x1, y1, x2, y2 in the image's pixels
    labels: Tensor  # [N] from 1
    masks: SampleMasks | None = None  # only for a model with masks

    @staticmethod
    def of(split: Annotations, index: int, image: DecodedImage) -> "Sample":
        """Pair a decoded image of the split with the objects that training uses."""
        boxes, labels = split.targets(index)
        masks = SampleMasks.of(split.target_masks(index), 1 / image.reduction) if split.segmentations else None
        return Sample(image.pixels, boxes / image.reduction, labels, masks)

    @staticmethod
    def without_objects(image: Tensor) -> "Sample":
        return Sample(image, torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64))

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        return self.image.shape[1], self.image.shape[2]

    @property
    def box_sizes(self) -> Tensor:
        """The boxes' widths and heights [N, 2]."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    def as_target(self) -> dict[str, Tensor]:
        """Return the objects as the model's `forward` takes them."""
        return {"boxes": self.boxes, "labels": self.labels}

    def select(self, keep: Tensor) -> "Sample":
        """Keep the objects where the mask `keep` is true."""
        masks = self.masks and self.masks.select(keep.numpy())
        return replace(self, boxes=self.boxes[keep], labels=self.labels[keep], masks=masks)

    def resize(self, height: int, width: int, antialias: bool = False) -> "Sample":
        """Resize bilinearly. Without antialiasing, that is how the model resizes at inference."""
        old_height, old_width = self.size
        image = functional.resize(self.image, [height, width], antialias=antialias)
        x_scale, y_scale = width / old_width, height / old_height
        masks = self.masks and self.masks.moved((x_scale, 0, 0), (0, y_scale, 0))
        return replace(self, image=image, boxes=self.boxes * torch.tensor([x_scale, y_scale] * 2), masks=masks)

    def crop(self, x1: int, y1: int, x2: int, y2: int) -> "Sample":
        """Cut out a window. Every object stays, clipped to it, so one that lies outside has an empty box.

        The box of an object that the window cuts shrinks to what is left of its mask.
        """
        shifted = self.boxes - torch.tensor([x1, y1] * 2)
        boxes = shifted.clamp(min=0).minimum(torch.tensor([x2 - x1, y2 - y1] * 2))
        masks = self.masks and self.masks.moved((1, 0, -x1), (0, 1, -y1))
        if masks:
            cut = (boxes != shifted).any(1).numpy() & masks.present
            boxes.numpy()[cut] = masks.select(cut).tightened(boxes.numpy()[cut])
        return replace(self, image=self.image[:, y1:y2, x1:x2], boxes=boxes, masks=masks)

    def crop_visible(self, window: tuple[int, int, int, int], least_share: float) -> "Sample":
        """Cut out a window, with the objects of whose box it shows at least that share."""
        clipped = replace(self, masks=None).crop(*window)  # tightened to its mask, a box would seem less visible
        cropped = self.select(clipped.box_sizes.prod(1) >= least_share * self.box_sizes.prod(1)).crop(*window)
        return cropped.select((cropped.box_sizes > 0).all(1))

    def flip(self, vertically: bool = False) -> "Sample":
        """Mirror left and right, or top and bottom."""
        dim, start, end = (1, 1, 3) if vertically else (2, 0, 2)
        boxes = self.boxes.clone()
        boxes[:, [start, end]] = self.image.shape[dim] - self.boxes[:, [end, start]]
        rows = ((1, 0, 0), (0, -1, self.size[0])) if vertically else ((-1, 0, self.size[1]), (0, 1, 0))
        return replace(self, image=self.image.flip(dim), boxes=boxes, masks=self.masks and self.masks.moved(*rows))

    def transpose(self) -> "Sample":
        """Swap x and y."""
        masks = self.masks and self.masks.moved((0, 1, 0), (1, 0, 0))
        return replace(self, image=self.image.transpose(1, 2), boxes=self.boxes[:, [1, 0, 3, 2]], masks=masks)


def collate(samples: Sequence[Sample], padded_size: tuple[int, int] | None = None) -> Batch:
    """Pad the samples into a batch of that height and width, or else of the smallest that the model takes."""
    height, width = padded_size or map(round_up, largest_size(samples))
    images = [sample.image for sample in samples]
    batch = pad_batch(images, [one.boxes for one in samples], [one.labels for one in samples], height, width)
    return add_masks(batch, samples)


def add_masks(batch: Batch, samples: Sequence[Sample]) -> Batch:
    """Give a batch the masks of the samples that it was made from, if they have any. It may be resized."""
    masks = [torch.from_numpy(one.masks.inside(one.boxes.numpy())) for one in samples if one.masks]
    has_mask = [torch.from_numpy(one.masks.present) for one in samples if one.masks]
    columns = [{"masks": one, "has_mask": has} for one, has in zip(masks, has_mask)]
    return batch.with_columns(columns) if masks else batch


def largest_size(samples: Sequence[Sample]) -> tuple[int, int]:
    return max(sample.size[0] for sample in samples), max(sample.size[1] for sample in samples)
