"""Finding the copies of an image by their content, and joining sets that may share images."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detector.datasets.annotations import Annotations, Category, collect
from detector.datasets.classes import positions_of
from detector.datasets.objects import SAME_OBJECT_IOU, Objects, best_overlaps
from detector.datasets.parsing import distinct_ids
from detector.datasets.problems import Problems
from detector.datasets.skeletons import joined_skeletons


def first_copies(*sets: Annotations) -> np.ndarray:
    """Return for each image, counted through all sets, the index of the first whose file has the same bytes.

    Of several sets, copies that lie within one alone are not looked for. A file is read only as far as another
    still equals it: by its size, then by a piece from its middle, then in full.
    """
    paths = [os.fsdecode(path) for part in sets for path in part.paths]
    owners = _owners(sets).tolist() if len(sets) > 1 else range(len(paths))
    stats = [(stat.st_size, stat.st_dev, stat.st_ino or path) for path, stat in zip(paths, map(os.stat, paths))]

    def middle(index: int) -> bytes:
        with Path(paths[index]).open("rb") as file:
            file.seek(stats[index][0] // 2)
            return hashlib.sha256(file.read(4096)).digest()

    def whole(index: int) -> bytes:
        return hashlib.sha256(Path(paths[index]).read_bytes()).digest()

    groups = [list(range(len(paths)))]
    for key in (lambda index: stats[index][0], middle, whole):
        alike = defaultdict(list)
        for group in groups:
            is_one_file = len({stats[index] for index in group}) == 1
            for index in group:
                alike[group[0], is_one_file or key(index)].append(index)
        groups = [group for group in alike.values() if len({owners[index] for index in group}) > 1]
    firsts = np.arange(len(paths))
    for group in groups:
        firsts[group] = group[0]
    return firsts


def have_copies_in(images: Annotations, others: Annotations) -> np.ndarray:
    """Tell which of the images are among the others too, under any name."""
    return first_copies(others, images)[len(others) :] < len(others)


def merge(sets: Sequence[Annotations], problems: Problems, by_content: bool) -> Annotations:
    """Join several sets. Classes and images keep their ids if the sets agree on them, or else count from 1.

    An image that several sets list is there once, with the boxes of all. With `by_content` that goes for its copies
    too, and an object that several sets have labelled is there once. A class is unlabelled in it if it is so in all.
    """
    if len(sets) == 1:
        return sets[0]
    skeleton = joined_skeletons([part.skeleton for part in sets])
    if sets[0].keypoints is not None:
        for part in sets:
            if 0 < len(part.skeleton.names) < len(skeleton.names):
                problems.add("sets that lack some of the others' keypoints, which are unlabelled there", part.source)
        sets = [part.with_skeleton(skeleton) for part in sets]
    names = list(dict.fromkeys(name for part in sets for name in part.classes))
    categories = sets[0].categories
    if any(part.categories != categories for part in sets):
        categories = tuple(Category(number, name) for number, name in enumerate(names, 1))
    objects = Objects.join(
        [Objects(part.objects, categories=positions_of(part.classes, names)[part.box_categories]) for part in sets]
    )
    box_images = np.repeat(np.arange(sum(map(len, sets))), np.concatenate([np.diff(part.starts) for part in sets]))
    paths = [os.path.normpath(os.fsdecode(path)) for part in sets for path in part.paths]
    sizes, upright = np.concatenate([part.sizes for part in sets]), np.concatenate([part.upright for part in sets])

    if by_content:
        firsts, owners = first_copies(*sets), _owners(sets)
        fit = (owners[firsts] != owners) & (sizes[firsts] == sizes).all(1)  # a set may label an image turned
        firsts = np.where(fit, firsts, np.arange(len(paths)))
        new = ~_repeated_objects(objects, box_images, firsts)
        objects, box_images = objects.select(new), box_images[new]
    else:
        seen: dict[str, int] = {}
        firsts = np.array([seen.setdefault(path, index) for index, path in enumerate(paths)])
    repeated = firsts != np.arange(len(paths))
    problems.add_where("images in several sets, given the boxes of all", repeated, paths.__getitem__)

    kept, places = np.unique(firsts, return_inverse=True)
    ids = [part.image_id(index) for part in sets for index in range(len(part))]
    merged = collect(
        Path(os.path.commonpath([part.source for part in sets])),
        categories,
        image_ids=distinct_ids([ids[index] for index in kept]),
        paths=[paths[index] for index in kept],
        sizes=sizes[kept],
        box_images=places[box_images],
        box_categories=objects.pop("categories"),
        skeleton=skeleton,
        **objects,
    )
    gaps: dict[int, frozenset[str]] = {}
    for place, gap in zip(places.tolist(), (part.gaps[number] for part in sets for number in part.image_gaps)):
        gaps[place] = gaps[place] & gap if place in gaps else gap
    return replace(merged, upright=upright[kept]).with_gaps([gaps[place] for place in range(len(kept))])


def extended(val: Annotations, images: Annotations) -> Annotations:
    """Add training images to a val split. The classes that only they bring are unlabelled in its own images."""
    joined = merge([val.with_unlabelled({*images.classes} - {*val.classes}), images], Problems(), by_content=True)
    return replace(joined, source=val.source, left_out=val.left_out)


def _owners(sets: Sequence[Annotations]) -> np.ndarray:
    return np.repeat(np.arange(len(sets)), list(map(len, sets)))


def _repeated_objects(objects: Objects, box_images: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Tell which objects another copy of their image has too. The first stays, or the first with more than a box."""
    boxes = objects["boxes"]
    detailed = objects["segmentations"].present if "segmentations" in objects else np.zeros(len(boxes), bool)
    if "keypoints" in objects:
        detailed |= objects["keypoints"].any((1, 2))
    if "rotated_boxes" in objects:
        detailed |= objects["rotated_boxes"][:, 4] != 0
    labellings = defaultdict(list)  # of one class in one picture
    rows = np.flatnonzero(np.bincount(firsts)[firsts[box_images]] > 1)
    rows = rows[np.argsort(~detailed[rows], kind="stable")]
    for row, *key in np.stack([rows, firsts[box_images[rows]], objects["categories"][rows]], 1).tolist():
        labellings[tuple(key)].append(row)
    repeated = np.zeros(len(boxes), bool)
    for labelled in map(np.array, labellings.values()):
        ranks = box_images[labelled] + len(firsts) * ~detailed[labelled]
        for rank in np.unique(ranks)[1:]:
            later = labelled[ranks == rank]
            earlier = labelled[(ranks < rank) & (box_images[labelled] != box_images[later[0]]) & ~repeated[labelled]]
            repeated[later] = best_overlaps(boxes[later], boxes[earlier], SAME_OBJECT_IOU) >= 0
    return repeated
