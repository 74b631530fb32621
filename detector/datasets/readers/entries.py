"""What the formats without ids have in common: a list of images, each with its named boxes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detector.datasets.annotations import Annotations, Category, check_class_count, clean_name, collect
from detector.datasets.locate import split_of, stem_of
from detector.datasets.parsing import distinct_ids, to_number
from detector.datasets.problems import Problems
from detector.datasets.readers.rectangles import UNKNOWN, Box, Rotated, turned, upright_box
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import Segmentation, Segmentations, ellipse
from detector.datasets.skeletons import NO_POINTS, Skeleton, tidied
from detector.errors import UserError

_MAX_CROWDS = 2_000_000  # KITTI itself makes 90,000
_GAP_NOTE = "images with such a shape, where what has no box is not taken for background of its class"


class Point(NamedTuple):
    name: str
    x: float
    y: float
    visibility: int = 2


class Instance(NamedTuple):
    """One labelled object."""

    name: str  # of its class, or empty if that was not filled in
    box: Box  # may be empty if it is unread
    crowd: bool = False
    outline: Segmentation | None = None
    rotated: Rotated = UNKNOWN
    keypoints: Sequence[Point] = ()
    group: str | None = None  # as the labelling tool has it
    unread: str = ""  # for a shape that gives no object, what such shapes are


@dataclass
class Entry:
    """One image with its objects."""

    image: str
    size: Sequence[float] = (0, 0)  # height and width, if the file gives them
    objects: list[Instance] = field(default_factory=list)
    other_name: str = ""  # tried if `image` leads nowhere
    subset: str = ""  # the split, in a file that holds several


def from_entries(
    source: Source, entries: list[Entry], reading: Reading, classes: Sequence[str] = (), skeleton: Skeleton = NO_POINTS
) -> Parsed:
    """Pack the entries of the source's split. Classes count from 1: first `classes`, then the others by name."""
    entries = of_subset(entries, source.subset, reading)
    names = sorted({clean_name(one.name) for entry in entries for one in entry.objects if not one.unread})
    if names == [""]:
        image = next(entry.image for entry in entries for one in entry.objects if not one.unread)
        raise UserError(f"{source.path}: an object of {image} has an empty name, so its class is unknown.")
    known = dict.fromkeys(filter(None, [*classes, *names]))
    every_class = frozenset(known)
    gaps = [_gap(entry, every_class, reading.problems) for entry in entries]
    entries = [
        replace(e, objects=[one for one in e.objects if clean_name(one.name) and not one.unread]) for e in entries
    ]

    categories = [Category(number, name) for number, name in enumerate(known, 1)]
    annotations = to_annotations(source.path, entries, categories, reading).with_gaps(gaps)
    if skeleton.names:
        objects, places = [one for entry in entries for one in entry.objects], dict(zip(skeleton.names, count()))
        keypoints = np.zeros((len(objects), len(places), 3))
        for row, one in enumerate(objects):
            for point in one.keypoints:
                keypoints[row, places[point.name]] = point[1:]
        annotations = replace(annotations.with_columns(keypoints=tidied(keypoints)), skeleton=skeleton)
    other_names = [entry.other_name for entry in entries]
    return Parsed(annotations, other_names if any(other_names) else ())


def _gap(entry: Entry, classes: frozenset[str], problems: Problems) -> frozenset[str]:
    """Count the shapes that give no object, and return the classes of which the image may so show unlabelled ones."""
    objects, unread = [one for one in entry.objects if not one.unread], [one for one in entry.objects if one.unread]
    gap: set[str] = set()
    for one, holders in zip(unread, holders_of(unread, objects)):
        problems.add(f"{one.unread}, left out", entry.image)
        if not any(objects[row].name == one.name for row in holders):  # or else it is a part of that object
            gap |= {clean_name(one.name)} if one.name or one.box else classes
    if gap & classes:
        problems.add(_GAP_NOTE, entry.image)
    for number, one in enumerate(entry.objects, 1):
        if not one.unread and not clean_name(one.name):
            kind = "objects without a class, left out; what has no box in their image is not taken for background"
            problems.add(kind, f"{entry.image}, object {number}")
            gap |= classes
    return frozenset(gap)


def holders_of(shapes: Sequence[Instance], objects: Sequence[Instance]) -> Iterator[list[int]]:
    """Yield for each shape the rows of the objects whose box holds its centre."""
    boxes = np.array([one.box for one in objects if shapes], float).reshape(-1, 4)
    centres, reach = boxes[:, :2] + boxes[:, 2:] / 2, np.abs(boxes[:, 2:]) / 2
    for one in shapes:
        centre = turned(one.box, 0)[:2] if one.box else np.nan
        yield np.flatnonzero((np.abs(centres - centre) <= reach).all(1)).tolist()


def ignored_as_crowds(
    entries: list[Entry], ignored: Collection[str], classes: Sequence[str], source: Path, reading: Reading
) -> None:
    """Replace each region of an `ignored` name by a crowd of every class, since no detection in it counts as false."""
    check_class_count(len(classes), source)
    regions = [[one for one in e.objects if clean_name(one.name) in ignored and not one.unread] for e in entries]
    what = " and ".join(sorted(ignored))
    if (crowds := len(classes) * sum(map(len, regions))) > _MAX_CROWDS:
        raise UserError(f"{source}: {what} regions times classes are {crowds:,}, and the limit is {_MAX_CROWDS:,}.")
    for entry, own in zip(entries, regions):
        if own:
            kind = f"{what} regions, taken as a crowd of every class, so neither trained on nor scored"
            reading.problems.add(kind, entry.image, len(own))
            entry.objects = [one for one in entry.objects if clean_name(one.name) not in ignored]
            entry.objects += [one._replace(name=name, crowd=True) for one in own for name in classes]


def to_annotations(
    path: Path, entries: Sequence[Entry], categories: Sequence[Category], reading: Reading
) -> Annotations:
    """Turn entries into the columns of `Annotations`."""
    positions = {category.name: index for index, category in enumerate(categories)}
    objects = [one for entry in entries for one in entry.objects]
    return collect(
        path,
        categories,
        image_ids=distinct_ids([stem_of(entry.image) for entry in entries]),
        paths=[entry.image for entry in entries],
        sizes=[entry.size for entry in entries],
        box_images=[index for index, entry in enumerate(entries) for _ in entry.objects],
        boxes=[one.box for one in objects],
        box_categories=[positions[clean_name(one.name)] for one in objects],
        crowds=np.array([one.crowd for one in objects], bool),
        segmentations=Segmentations.pack(one.outline for one in objects) if reading.keeps_outlines else None,
        rotated_boxes=np.array([one.rotated for one in objects], float).reshape(-1, 5) if reading.rotated else None,
    )


@contextmanager
def record_errors(where: object) -> Iterator[None]:
    """Report a missing or malformed field of a record as the user's error."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{where} has no {error}.") from error
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise UserError(f"{where} is malformed: {error}.") from error


def class_name(value: object) -> str:
    """Return a JSON value as a class's name, which is empty for null."""
    return "" if value is None else str(value)


def numbers_at(record: Mapping[str, Any], *keys: str) -> Sequence[float]:
    return [to_number(record[key]) for key in keys]


def box_around(points: Sequence[Sequence[object]]) -> Box:
    """Return the smallest box that holds the points."""
    xs, ys = zip(*([to_number(x), to_number(y)] for x, y in points))
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def polygon_object(name: str, parts: list[list[float]]) -> Instance:
    """Return the object of these polygons, [x1, y1, x2, y2, ...] each, with the box around them."""
    values = list(chain.from_iterable(parts))
    xs, ys = values[::2], values[1::2]
    return Instance(name, (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)), outline=parts)


def ellipse_object(name: str, x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Instance:
    """Return the object of an ellipse around x and y, turned clockwise."""
    rotated = turned((x - rx, y - ry, 2 * rx, 2 * ry), degrees)
    return Instance(name, upright_box(rotated, ellipse=True), outline=ellipse(x, y, rx, ry, degrees), rotated=rotated)


def box_object(name: str, box: Box, degrees: float, where: object, reading: Reading) -> Instance:
    """Return the object of a box that is turned clockwise about its centre."""
    if not degrees:
        return Instance(name, box)
    reading.note_rotated(where)
    return Instance(name, upright_box(turned(box, degrees)), rotated=turned(box, degrees))


def rotation_degrees(value: object, where: str, problems: Problems) -> float:
    """Read CVAT's attribute `rotation` as degrees. It may be absent, or a user's own attribute of that name."""
    try:
        return to_number(value or 0)
    except ValueError:
        problems.add("rotations that are no number, taken as 0", where)
        return 0


def of_subset(entries: list[Entry], split: str, reading: Reading) -> list[Entry]:
    """Pick one split's entries from a file that may hold several.

    Train is all that is neither val nor test. Test stands in for a missing val, and the whole file for either.
    """
    groups: dict[str | None, list[Entry]] = {"train": [], "val": [], "test": []}
    for entry in entries:
        groups.get(split_of(entry.subset), groups["train"]).append(entry)
    chosen = groups["train"] if split == "train" else groups["val"] or groups["test"]
    if split == "train" and chosen and groups["test"]:
        remedy = "exported alone, data.val= scores them" if groups["val"] else "data.val=THIS_FILE scores them"
        reading.problems.add(
            f"images of the test subset, left out ({remedy})", groups["test"][0].image, len(groups["test"])
        )
    return chosen or entries
