"""The one form that every data set is read into. N counts images and B boxes."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from detector.datasets.segmentations import Segmentations
from detector.errors import UserError
from detector.portable.images import decode_array
from detector.portable.masks import Masks, polygons_to_rle
from detector.portable.pixels import ReadOptions

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_IN_FULL = ReadOptions()

Id = int | str


class Category(NamedTuple):
    id: Id
    name: str
    merged_ids: tuple[Id, ...] = ()  # further ids that the file gives to the same name


@dataclass(frozen=True, eq=False)
class Annotations:
    """A split in flat arrays, which forked workers share. They would copy Python objects, page by page."""

    source: Path
    categories: tuple[Category, ...]  # the file's own, in the order of their ids
    classes: tuple[str, ...]  # the model's: label k is classes[k - 1]

    image_ids: np.ndarray  # [N] int64, or each id's JSON as bytes
    paths: np.ndarray  # [N] UTF-8
    sizes: np.ndarray  # [N, 2] height and width; 0 until known
    upright: np.ndarray  # [N] whether the EXIF rotation is applied
    starts: np.ndarray  # [N + 1] image i owns the boxes starts[i]:starts[i + 1]

    boxes: np.ndarray  # [B, 4] float64 x, y, width, height, as written: scoring needs them unclipped
    box_categories: np.ndarray  # [B] index into categories
    areas: np.ndarray  # [B]
    crowds: np.ndarray  # [B]
    segmentations: Segmentations | None = None  # [B], if masks were asked for

    left_out: tuple[Category, ...] = ()  # by data.classes

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def labelled(self) -> bool:
        """False for a bare list of images."""
        return len(self.boxes) > 0

    @cached_property
    def category_ids(self) -> tuple[Id | None, ...]:
        """The file's id for each class, or None where the file lacks the class."""
        ids = {category.name: category.id for category in self.categories}
        return tuple(ids.get(clean_name(name)) for name in self.classes)

    @cached_property
    def category_labels(self) -> np.ndarray:
        """The label of each category, or 0 where it is not a class."""
        labels = {clean_name(name): label for label, name in reversed(list(enumerate(self.classes, 1)))}
        return np.array([labels.get(category.name, 0) for category in self.categories], np.int64)

    def image_id(self, index: int) -> Id:
        value = self.image_ids[index].item()
        return json.loads(value) if isinstance(value, bytes) else value

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))

    def decode(self, index: int, options: ReadOptions = _IN_FULL) -> tuple[np.ndarray, int]:
        """Read an image as `decode_array` does, turned as its boxes need. Raises if it no longer has their size."""
        options = replace(options, exif="apply" if self.upright[index] else "ignore")
        pixels, reduction = decode_array(self.path(index), options)
        height, width = (side * reduction for side in pixels.shape[:2])
        if self.sizes[index].all() and [height, width] != self.sizes[index].tolist():
            before = "{1}x{0}".format(*self.sizes[index])
            raise UserError(f"{self.path(index)} is now {width}x{height}, but its boxes are for {before}.")
        return pixels, reduction

    def target_masks(self, index: int) -> Masks:
        """The masks of one image's `targets`. That of an object with only a box is empty."""
        usable = self._clip(slice(self.starts[index], self.starts[index + 1]), self.sizes[index])[2]
        rles = [self.rle(box) for box in self.starts[index] + np.flatnonzero(usable)]
        masks = Masks.from_rle([rle for rle in rles if rle], tuple(self.sizes[index].tolist()))
        return masks.merge(np.flatnonzero([rle is not None for rle in rles]), len(rles))

    def rle(self, box: int) -> dict[str, Any] | None:
        """One object's mask as the compressed RLE that pycocotools makes of it, or None if it has only a box."""
        segmentation = self.segmentations.get(box) if self.segmentations else None
        if not isinstance(segmentation, list):
            return segmentation
        height, width = self.sizes[self.starts.searchsorted(box, "right") - 1].tolist()
        return polygons_to_rle(segmentation, (height, width))

    def targets(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return an image's xyxy boxes and labels for training: clipped, without crowds or empty boxes."""
        boxes, labels, usable = self._clip(slice(self.starts[index], self.starts[index + 1]), self.sizes[index])
        return torch.from_numpy(boxes[usable]), torch.from_numpy(labels[usable])

    def all_targets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return every box clipped [B, 4], its label [B], and whether `targets` keeps it [B]."""
        return self._clip(slice(None), self.sizes[self.box_images()])

    def target_has_mask(self) -> np.ndarray:
        """Whether each object that `targets` keeps has a mask."""
        usable = self.all_targets()[2]
        return self.segmentations.present[usable] if self.segmentations else np.zeros(usable.sum(), bool)

    def box_images(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def select(self, keep: np.ndarray) -> "Annotations":
        """Keep the images where the mask `keep` is true."""
        chosen = self.select_boxes(keep[self.box_images()])
        per_image = {name: getattr(self, name)[keep] for name in ("image_ids", "paths", "sizes", "upright")}
        return replace(chosen, starts=np.append(0, chosen.starts[1:][keep]), **per_image)

    def select_boxes(self, keep: np.ndarray) -> "Annotations":
        """Keep all images, and the boxes where the mask `keep` is true."""
        per_box = {name: getattr(self, name)[keep] for name in ("boxes", "box_categories", "areas", "crowds")}
        segmentations = self.segmentations and self.segmentations.select(keep)
        return replace(self, starts=np.append(0, keep.cumsum())[self.starts], segmentations=segmentations, **per_box)

    def _clip(self, rows: slice, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        boxes = corners(self.boxes[rows]).clip(0, np.tile(sizes[..., ::-1], 2)).astype(np.float32)
        labels = self.category_labels[self.box_categories[rows]]
        return boxes, labels, (boxes[:, 2:] > boxes[:, :2]).all(1) & ~self.crowds[rows] & (labels > 0)


def collect(
    source: Path,
    categories: Sequence[Category],
    *,
    image_ids: Sequence[Id],
    paths: Sequence[str],
    sizes: ArrayLike,
    box_images: ArrayLike,
    boxes: ArrayLike,
    box_categories: ArrayLike,
    areas: np.ndarray | None = None,
    crowds: np.ndarray | None = None,
    segmentations: Segmentations | None = None,
) -> Annotations:
    """Pack a reader's columns, whose boxes may come in any order of images."""
    if not paths:
        raise UserError(f"{source} lists no images.")
    box_images = np.asarray(box_images, np.int64)
    counts = np.bincount(box_images, minlength=len(paths))
    if all(type(value) is int and abs(value) < 2**63 for value in image_ids):
        ids = np.array(image_ids, np.int64)
    else:
        ids = pack_names([json.dumps(value) for value in image_ids], source)
    order = np.argsort(box_images, kind="stable")
    boxes = np.asarray(boxes, np.float64).reshape(-1, 4)[order]
    return Annotations(
        source=source,
        categories=tuple(categories),
        classes=tuple(category.name for category in categories),
        image_ids=ids,
        paths=pack_names(paths, source),
        sizes=np.asarray(sizes, np.float64).clip(0, 2**31).round().astype(np.int64),
        upright=np.ones(len(paths), bool),
        starts=np.append(0, counts.cumsum()),
        boxes=boxes,
        box_categories=np.asarray(box_categories, np.int64)[order],
        areas=box_areas(boxes) if areas is None else areas[order],
        crowds=np.zeros(len(boxes), bool) if crowds is None else crowds[order],
        segmentations=segmentations and segmentations.select(order),
    )


def pack_names(names: Sequence[str], source: Path) -> np.ndarray:
    try:
        return np.array([name.encode(errors="surrogateescape") for name in names], np.bytes_)
    except UnicodeEncodeError as error:
        raise UserError(f"{source}: {error.object!a} cannot be a file name.") from error


def clean_name(name: str) -> str:
    """Give names that look the same one printable spelling. macOS, for one, stores accents apart from letters."""
    return unicodedata.normalize("NFC", _UNPRINTABLE.sub("\ufffd", " ".join(name.replace("\ufeff", "").split())))


def corners(xywh: np.ndarray) -> np.ndarray:
    return np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1)


def box_areas(xywh: np.ndarray) -> np.ndarray:
    return xywh[:, 2:].clip(min=0).prod(1)
