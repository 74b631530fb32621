"""An image with its objects, from the reader to the batch. Whatever moves the pixels moves the objects too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from detector.batch import Batch, pad_batch, round_up
from detector.datasets.annotations import Annotations
from detector.datasets.objects import Objects
from detector.loading.decoding import DecodedImage
from detector.loading.sample_keypoints import SampleKeypoints
from detector.loading.sample_masks import SampleMasks
from detector.loading.sample_rotated import SampleRotatedBoxes

Size = tuple[int, int]  # height and width
Window = tuple[int, int, int, int]  # x1, y1, x2, y2
Row = tuple[float, float, float]  # a new x or y, as factors on the old x, y and 1


class Geometry(Protocol):
    """A column of a sample's objects that lies in the image. One that is a plain array is only carried along."""

    def moved(self, matrix: np.ndarray) -> "Geometry":
        """Follow an affine map [3, 3] of x, y, 1 that keeps boxes upright."""

    def cropped(self, size: Size, boxes: np.ndarray, cut: np.ndarray) -> tuple["Geometry", np.ndarray]:
        """Follow the image's being cut down to `size`, which has `cut` some of the boxes. They may shrink further."""

    def batched(self, boxes: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns [N, ...] that a head finds in `Batch.columns`."""


# What a split's stored columns become in an image of some size.
_GEOMETRIES: dict[str, Callable[[Any, Annotations, Size], Geometry]] = {
    "segmentations": lambda outlines, split, size: SampleMasks.of_outlines(outlines, size),
    "keypoints": lambda points, split, size: SampleKeypoints(points, split.skeleton.flips),
    "rotated_boxes": lambda boxes, split, size: SampleRotatedBoxes(boxes),
}


@dataclass(frozen=True)
class Sample:
    image: Tensor  # [C, H, W]
    objects: Objects  # `boxes`, `labels`, and any further columns
    unlabelled: np.ndarray | None = None  # [4, K], as in a Batch
    seams: tuple[int, int] = (0, 0)  # of a mosaic, which is moved no further

    @staticmethod
    def of(split: Annotations, index: int, image: DecodedImage) -> "Sample":
        """Pair a decoded image of the split with the objects that training uses."""
        objects, scale = split.target_objects(index), 1 / image.reduction
        for name in objects.keys() & _GEOMETRIES:
            objects[name] = _GEOMETRIES[name](objects[name], split, image.original_size)
        unlabelled = np.tile(split.unlabelled_in(index), (4, 1)) if any(split.gaps) else None
        return Sample(image.pixels, objects, unlabelled).moved(image.pixels, (scale, 0, 0), (0, scale, 0))

    @property
    def boxes(self) -> np.ndarray:
        """[N, 4] float32 x1, y1, x2, y2 in the image's pixels."""
        return self.objects["boxes"]

    @property
    def labels(self) -> np.ndarray:
        """[N] from 1."""
        return self.objects["labels"]

    @property
    def size(self) -> Size:
        return self.image.shape[1], self.image.shape[2]

    @property
    def box_sizes(self) -> np.ndarray:
        """The boxes' widths and heights [N, 2]."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    def as_target(self) -> dict[str, Tensor]:
        """Return the boxes and labels as the model's `forward` takes them."""
        return {"boxes": torch.from_numpy(self.boxes), "labels": torch.from_numpy(self.labels)}

    def batch_columns(self) -> dict[str, Tensor]:
        """Return the other columns as `Batch.with_columns` takes them."""
        columns: dict[str, np.ndarray] = {}
        for name, column in self.objects.items():
            if name not in ("boxes", "labels"):
                columns |= {name: column} if isinstance(column, np.ndarray) else column.batched(self.boxes)
        return {name: torch.from_numpy(column) for name, column in columns.items()}

    def select(self, keep: np.ndarray) -> "Sample":
        """Keep the objects where `keep` is true."""
        return replace(self, objects=self.objects.select(keep))

    def moved(self, image: Tensor, x_row: Row, y_row: Row) -> "Sample":
        """Return the objects in another image, to which these rows map this one."""
        matrix = np.array([x_row, y_row, (0, 0, 1)], np.float64)
        x, y, shift = matrix[:2].T.astype(self.boxes.dtype)
        corners = self.boxes[:, ::2, None] * x + self.boxes[:, 1::2, None] * y + shift  # [N, 2, 2]
        others = {name: column.moved(matrix) for name, column in self.geometries().items()}
        boxes = np.sort(corners, axis=1).reshape(-1, 4)
        return replace(self, image=image, objects=Objects(self.objects, boxes=boxes, **others))

    def resize(self, height: int, width: int, antialias: bool = False) -> "Sample":
        """Resize bilinearly. Without antialiasing, that is how the model resizes at inference."""
        image = functional.resize(self.image, [height, width], antialias=antialias)
        return self.moved(image, (width / self.size[1], 0, 0), (0, height / self.size[0], 0))

    def flip(self, vertically: bool = False) -> "Sample":
        """Mirror left and right, or top and bottom."""
        if vertically:
            return self.moved(self.image.flip(1), (1, 0, 0), (0, -1, self.size[0]))
        return self.moved(self.image.flip(2), (-1, 0, self.size[1]), (0, 1, 0))

    def transpose(self) -> "Sample":
        """Swap x and y."""
        return self.moved(self.image.transpose(1, 2), (0, 1, 0), (1, 0, 0))

    def crop(self, x1: int, y1: int, x2: int, y2: int) -> "Sample":
        """Cut out a window. Every object stays, clipped to it, so one that lies outside has an empty box."""
        shifted = self.moved(self.image[:, y1:y2, x1:x2], (1, 0, -x1), (0, 1, -y1))
        boxes = shifted.boxes.clip(0, np.array([x2 - x1, y2 - y1] * 2, self.boxes.dtype))
        cut, others = (boxes != shifted.boxes).any(1), shifted.geometries()
        for name, column in others.items():
            others[name], boxes = column.cropped(shifted.size, boxes, cut)
        return replace(shifted, objects=Objects(shifted.objects, boxes=boxes, **others))

    def crop_visible(self, window: Window, least_share: float) -> "Sample":
        """Cut out a window, with the objects of whose box it shows at least that share."""
        clipped = Sample(self.image, Objects(boxes=self.boxes)).crop(*window)  # by the box alone
        cropped = self.select(clipped.box_sizes.prod(1) >= least_share * self.box_sizes.prod(1)).crop(*window)
        return cropped.select(cropped.box_sizes.min(1) > 0)

    def geometries(self) -> dict[str, Geometry]:
        return {name: column for name, column in self.objects.items() if not isinstance(column, np.ndarray)}


def collate(samples: Sequence[Sample], padded_size: Size | None = None) -> Batch:
    """Pad the samples into a batch of that height and width, or else of the smallest that the model takes."""
    height, width = padded_size or map(round_up, largest_size(samples))
    boxes, labels = zip(*(sample.as_target().values() for sample in samples))
    batch = pad_batch([sample.image for sample in samples], boxes, labels, height, width)
    return completed(batch, samples)


def completed(batch: Batch, samples: Sequence[Sample]) -> Batch:
    """Add to a batch what its samples have besides pixels, boxes and labels."""
    if unlabelled := [torch.from_numpy(one.unlabelled) for one in samples if one.unlabelled is not None]:
        batch = batch._replace(unlabelled=torch.stack(unlabelled), seams=torch.tensor([one.seams for one in samples]))
    return batch.with_columns([sample.batch_columns() for sample in samples])


def largest_size(samples: Sequence[Sample]) -> Size:
    return max(sample.size[0] for sample in samples), max(sample.size[1] for sample in samples)
