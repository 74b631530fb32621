"""The one form that every data set is read into. N counts images and B boxes."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from detector.config.model import ModelConfig
from detector.datasets.objects import SAME_OBJECT_IOU, Objects, best_overlaps, box_areas, corners
from detector.datasets.parsing import Id
from detector.datasets.segmentations import Segmentations
from detector.datasets.skeletons import NO_POINTS, Skeleton, reordered
from detector.errors import UserError
from detector.portable.images import decode_array
from detector.portable.masks import Masks, Size
from detector.portable.pixels import ReadOptions

MAX_CLASSES = 10_000  # LVIS has 1,203. A box head for this many has 50 million weights

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_IN_FULL = ReadOptions()
_PER_IMAGE = ("image_ids", "paths", "sizes", "upright", "image_gaps")
_SCORING_COLUMNS = ("boxes", "categories", "areas", "crowds")


class Category(NamedTuple):
    id: Id
    name: str
    merged_ids: tuple[Id, ...] = ()  # further ids that the file gives to the same name


class Wanted(NamedTuple):
    """What is read of the objects besides their boxes."""

    masks: bool = False
    keypoints: bool = False
    rotated: bool = False

    @staticmethod
    def by(*models: ModelConfig) -> "Wanted":
        return Wanted(*(any(getattr(model, key) for model in models) for key in Wanted._fields))


ONLY_BOXES = Wanted()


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
    image_gaps: np.ndarray  # [N] indices into `gaps`
    starts: np.ndarray  # [N + 1] image i owns the boxes starts[i]:starts[i + 1]

    objects: Objects  # [B] the columns that the properties below name, and any others

    left_out: tuple[Category, ...] = ()  # by data.classes
    gaps: tuple[frozenset[str], ...] = (frozenset(),)  # each the classes that are unlabelled in some images
    skeleton: Skeleton = NO_POINTS  # what the keypoints are

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def boxes(self) -> np.ndarray:
        """[B, 4] float64 x, y, width, height, as written: scoring needs them unclipped."""
        return self.objects["boxes"]

    @property
    def box_categories(self) -> np.ndarray:
        """[B] indices into `categories`."""
        return self.objects["categories"]

    @property
    def areas(self) -> np.ndarray:
        return self.objects["areas"]

    @property
    def crowds(self) -> np.ndarray:
        return self.objects["crowds"]

    @property
    def segmentations(self) -> Segmentations | None:
        """The outlines, if they were asked for."""
        return self.objects.get("segmentations")

    @property
    def keypoints(self) -> np.ndarray | None:
        """[B, K, 3] float64 x, y and COCO's visibility, if they were asked for. An unlabelled point is all 0."""
        return self.objects.get("keypoints")

    @property
    def rotated_boxes(self) -> np.ndarray | None:
        """[B, 5] float64 as torchvision's CXCYWHR, unclipped, if they were asked for."""
        return self.objects.get("rotated_boxes")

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

    def unlabelled_in(self, index: int) -> np.ndarray:
        """Tell of each class whether the image may show objects of it that have no box."""
        gap = self.gaps[self.image_gaps[index]]
        return np.array([clean_name(name) in gap for name in self.classes])

    def are_scored(self, images: np.ndarray, categories: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Tell which detections count. One of a class that is unlabelled in its image counts neither way, as in LVIS.

        Where a merged class is labelled in part, those on its boxes count. `boxes` are x, y, width, height.
        """
        table = np.array([[category.name in gap for category in self.categories] for gap in self.gaps], bool)
        scored, owners = ~table[self.image_gaps[images], categories], self.box_images()
        in_gaps = np.flatnonzero(table[self.image_gaps[owners], self.box_categories])
        for image in np.unique(owners[in_gaps]):
            here, own = np.flatnonzero(images == image), in_gaps[owners[in_gaps] == image]
            for category in np.unique(self.box_categories[own]):
                rows, truths = here[categories[here] == category], own[self.box_categories[own] == category]
                scored[rows] = best_overlaps(boxes[rows], self.boxes[truths], SAME_OBJECT_IOU) >= 0
        return scored

    def image_id(self, index: int) -> Id:
        value = self.image_ids[index].item()
        return json.loads(value) if isinstance(value, bytes) else value

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))

    def size(self, index: int) -> Size:
        height, width = self.sizes[index].tolist()
        return height, width

    def decode(self, index: int, options: ReadOptions = _IN_FULL) -> tuple[np.ndarray, int]:
        """Read an image as `decode_array` does, turned as its boxes need. Raises if it no longer has their size."""
        options = replace(options, exif="apply" if self.upright[index] else "ignore")
        pixels, reduction = decode_array(self.path(index), options)
        height, width = (side * reduction for side in pixels.shape[:2])
        if self.sizes[index].all() and [height, width] != self.sizes[index].tolist():
            before = "{1}x{0}".format(*self.sizes[index])
            raise UserError(f"{self.path(index)} is now {width}x{height}, but its boxes are for {before}.")
        return pixels, reduction

    def target_objects(self, index: int) -> Objects:
        """Return an image's objects for training, without crowds or empty boxes.

        They have `boxes`, as clipped float32 xyxy, `labels`, and every column that is not for scoring alone.
        """
        rows = slice(self.starts[index], self.starts[index + 1])
        boxes, labels, usable = self._clip(rows, self.sizes[index])
        others = {name: column[rows] for name, column in self.objects.items() if name not in _SCORING_COLUMNS}
        return Objects(others, boxes=boxes, labels=labels).select(usable)

    def targets(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes and labels of `target_objects`."""
        objects = self.target_objects(index)
        return objects["boxes"], objects["labels"]

    def target_masks(self, index: int) -> Masks:
        return self.target_objects(index)["segmentations"].filled(self.size(index))

    def rle(self, box: int) -> dict[str, Any] | None:
        """One object's mask as compressed RLE, or None if it has only a box."""
        image = int(self.starts.searchsorted(box, "right")) - 1
        return self.segmentations.rle(box, self.size(image)) if self.segmentations else None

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
        per_image = {name: getattr(self, name)[keep] for name in _PER_IMAGE}
        return replace(chosen, starts=np.append(0, chosen.starts[1:][keep]), **per_image)

    def select_boxes(self, keep: np.ndarray) -> "Annotations":
        """Keep all images, and the boxes where the mask `keep` is true."""
        return replace(self, starts=np.append(0, keep.cumsum())[self.starts], objects=self.objects.select(keep))

    def with_unlabelled(self, names: Iterable[str]) -> "Annotations":
        """Make these classes unlabelled in every image."""
        more = frozenset(names)
        return replace(self, gaps=tuple(gap | more for gap in self.gaps))

    def with_gaps(self, gaps: Sequence[frozenset[str]]) -> "Annotations":
        """Say for each image which classes are unlabelled in it."""
        numbers = {gap: number for number, gap in enumerate(dict.fromkeys(gaps))}
        return replace(self, gaps=tuple(numbers), image_gaps=np.array([numbers[gap] for gap in gaps], np.int64))

    def with_columns(self, **columns: Any) -> "Annotations":
        """Add columns to the objects, or replace them."""
        return replace(self, objects=Objects(self.objects, **columns))

    def with_skeleton(self, skeleton: Skeleton) -> "Annotations":
        """Put the keypoints in this skeleton's order. Those that the set lacks are unlabelled."""
        own = self.objects.get("keypoints", np.zeros((len(self.boxes), 0, 3)))
        return replace(self.with_columns(keypoints=reordered(own, self.skeleton, skeleton.names)), skeleton=skeleton)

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
    skeleton: Skeleton = NO_POINTS,
    **columns: Any,
) -> Annotations:
    """Pack a reader's columns, whose boxes may come in any order of images. One that is None is left out."""
    if not paths:
        raise UserError(f"{source} lists no images.")
    check_class_count(len(categories), source)
    box_images = np.asarray(box_images, np.int64)
    counts = np.bincount(box_images, minlength=len(paths))
    if all(type(value) is int and abs(value) < 2**63 for value in image_ids):
        ids = np.array(image_ids, np.int64)
    else:
        ids = pack_names([json.dumps(value) for value in image_ids], source)
    boxes = np.asarray(boxes, np.float64).reshape(-1, 4)
    objects = Objects(boxes=boxes, categories=np.asarray(box_categories, np.int64))
    objects.update(areas=box_areas(boxes), crowds=np.zeros(len(boxes), bool))
    objects.update({name: column for name, column in columns.items() if column is not None})
    return Annotations(
        source=source,
        categories=tuple(categories),
        classes=tuple(category.name for category in categories),
        image_ids=ids,
        paths=pack_names(paths, source),
        sizes=np.asarray(sizes, np.float64).clip(0, 2**31).round().astype(np.int64),
        upright=np.ones(len(paths), bool),
        image_gaps=np.zeros(len(paths), np.int64),
        starts=np.append(0, counts.cumsum()),
        objects=objects.select(np.argsort(box_images, kind="stable")),
        skeleton=skeleton,
    )


def check_class_count(count: int, source: object) -> None:
    if count > MAX_CLASSES:
        raise UserError(f"{source} has {count:,} classes, and the limit is {MAX_CLASSES:,}.")


def pack_names(names: Sequence[str], source: Path) -> np.ndarray:
    try:
        return np.array([name.encode(errors="surrogateescape") for name in names], np.bytes_)
    except UnicodeEncodeError as error:
        raise UserError(f"{source}: {error.object!a} cannot be a file name.") from error


def clean_name(name: str) -> str:
    """Give names that look the same one printable spelling. macOS, for one, stores accents apart from letters."""
    return unicodedata.normalize("NFC", _UNPRINTABLE.sub("\ufffd", " ".join(name.replace("\ufeff", "").split())))
