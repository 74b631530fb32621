"""From the shapes that people draw in a labelling tool to objects: holes, groups of pieces, and their points."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.datasets.annotations import clean_name
from detector.datasets.classes import is_background
from detector.datasets.objects import corners
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    Point,
    box_around,
    from_entries,
    holders_of,
    ignored_as_crowds,
    of_subset,
    record_errors,
)
from detector.datasets.readers.rectangles import UNKNOWN, Box, rectangle, tightest, turned
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import Segmentation, filled_together, patch, polygon
from detector.datasets.skeletons import NO_POINTS, Skeleton, box_around_keypoints

HOLE_NOTE = "shapes called background, cut out of the outlines beneath them (data.classes can keep them as a class)"
_NO_BOX = "points and lines, which have no box"
_LONE_POINTS = "keypoints of no object with a box (model.keypoints=true takes a skeleton or a group for one)"
_IGNORED = ("ignore", "ignored", "dontcare")


def line_shape(name: str, points: Sequence[Sequence[object]]) -> Instance:
    """Return a line, which is an outline if it ends where it began, give or take a click."""
    [flat], box = polygon(points), box_around(points)
    path = list(zip(flat[::2], flat[1::2]))
    gap, length = math.dist(path[0], path[-1]), sum(map(math.dist, path, path[1:]))
    is_closed = len(path) > 3 and min(box[2:]) > 0 and gap <= min(length / 10, max(min(box[2:]) / 2, 5))
    return Instance(name, box, outline=[flat]) if is_closed else Instance(name, box, unread=_NO_BOX)


def points_shape(name: str, places: Sequence[Sequence[object]], visibility: int = 2) -> Instance:
    """Return one point of that name, or several that make up an object of that class."""
    [flat] = polygon(places)
    names = map(str, range(1, len(places) + 1)) if len(places) > 1 else [name]
    points = [Point(own, x, y, visibility) for own, x, y in zip(names, flat[::2], flat[1::2])]
    return Instance(name, box_around(places), keypoints=points, unread=_NO_BOX)


def skeleton_shape(name: str, points: Sequence[Point]) -> Instance:
    box = box_around_keypoints(np.array([point[1:] for point in points]).reshape(-1, 3))
    return Instance(name, box or (), keypoints=points, unread=_LONE_POINTS)


def from_drawings(
    source: Source, entries: list[Entry], reading: Reading, classes: Sequence[str] = (), points: Sequence[str] = ()
) -> Parsed:
    """Pack entries whose objects are as yet single shapes, from the lowest to the topmost.

    `classes` and `points` are the names that the file declares.
    """
    entries = [replace(entry) for entry in of_subset(entries, source.subset, reading)]
    for entry in entries:
        with record_errors(f"{source.path}: {entry.image}"):
            cut_holes(entry, reading)
            _join_groups(entry, reading)
            _attach_points(entry, reading)
    # A group of points alone has no class. It is that of the objects that have points, if they agree.
    posed = {one.name for entry in entries for one in entry.objects if one.keypoints and not one.unread} or {"object"}
    name = posed.pop() if len(posed) == 1 else ""
    for entry in entries:
        entry.objects = [_as_object(one, name, entry.image, reading) for one in entry.objects]

    names = {clean_name(one.name) for entry in entries for one in entry.objects if not one.unread} | {*classes}
    ignored = {name for name in names if name.strip("_").lower() in _IGNORED and not reading.is_named(name)}
    names = {name for name in names - ignored if name and not is_hole(name, reading)}
    ignored_as_crowds(entries, ignored, sorted(names), source.path, reading)
    skeleton = _skeleton(entries, points) if reading.keypoints else NO_POINTS
    return from_entries(source, entries, reading, sorted(names), skeleton)


def is_hole(name: str, reading: Reading) -> bool:
    return is_background(name) and not reading.is_named(name)


def cut_holes(entry: Entry, reading: Reading) -> None:
    """Take the shapes that are called background out of the outlines beneath them, as the tools' own exports do."""
    shapes = list(entry.objects)
    holes = {row: one for row, one in enumerate(shapes) if is_hole(one.name, reading) and not one.unread}
    if not holes:
        return
    reading.problems.add(HOLE_NOTE, entry.image, len(holes))
    rows, bounds = np.array([*holes]), _bounds([*holes.values()])
    are_unused = np.ones(len(rows), bool)
    for row, one in enumerate(shapes):
        if one.outline and row not in holes:
            [own] = _bounds([one])
            cuts = (rows > row) & (bounds[:, :2] < own[2:]).all(1) & (bounds[:, 2:] > own[:2]).all(1)
            # One that was drawn first, on nothing, is meant for the outline that is then drawn around it.
            cuts |= are_unused & (bounds[:, :2] > own[:2]).all(1) & (bounds[:, 2:] < own[2:]).all(1)
            are_unused &= ~cuts
            shapes[row] = _without(one, [_outline(holes[other]) for other in rows[cuts]]) if cuts.any() else one
    entry.objects = [one for row, one in enumerate(shapes) if row not in holes]


def _without(one: Instance, holes: Sequence[Segmentation]) -> Instance:
    masks = filled_together([_outline(one), *holes])
    (left, top, right, bottom), whole = next(masks.bitmaps())
    covered, area, rest = masks[1:].crop(left, top, right, bottom), whole.sum(), whole.copy()
    for (x1, y1, x2, y2), hole in covered.bitmaps():
        if whole[y1:y2, x1:x2][hole].sum() < area:  # a background that hides all of it was meant to lie beneath
            rest[y1:y2, x1:x2][hole] = False
    if rest.sum() in (0, area):
        return one
    outline, columns, rows = patch(rest, left, top), np.flatnonzero(rest.any(0)), np.flatnonzero(rest.any(1))
    size = columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0]
    if size == whole.shape[::-1]:
        return one._replace(outline=outline)
    return one._replace(outline=outline, box=(left + columns[0], top + rows[0], *size), rotated=UNKNOWN)


def _join_groups(entry: Entry, reading: Reading) -> None:
    """Make one object of the shapes of one class and group."""
    pieces = defaultdict(list)
    for row, one in enumerate(entry.objects):
        pieces[row if one.group is None or one.unread else (one.name, one.group)].append(one)
    if joined := sum(len(group) > 1 for group in pieces.values()):
        reading.problems.add("groups of shapes of one class, each joined as one object", entry.image, joined)
        entry.objects = [_joined(group) if len(group) > 1 else group[0] for group in pieces.values()]


def _joined(pieces: Sequence[Instance]) -> Instance:
    """Join the pieces. A rectangle that was drawn around an outline is its box, and any other is a piece."""
    box = box_around(_bounds(pieces).reshape(-1, 2).tolist())
    drawn, rectangles = [one for one in pieces if one.outline], [one for one in pieces if not one.outline]
    frames = {row for rows in holders_of(drawn, rectangles) for row in rows}
    outlines = [_outline(one) for one in [*drawn, *(one for row, one in enumerate(rectangles) if row not in frames)]]
    outline: Segmentation = [part for one in outlines if isinstance(one, list) for part in one]
    if not all(isinstance(one, list) for one in outlines):
        outline = {**filled_together(outlines).merge(np.zeros(len(outlines)), 1).rle()[0], "corner": [0, 0]}
    turned_frames = [one for one in rectangles if one.rotated is not UNKNOWN and (frames or not drawn)]
    rotated = tightest(np.reshape([*map(_outline, rectangles)], (-1, 2))) if turned_frames else UNKNOWN
    return pieces[0]._replace(box=box, outline=outline if drawn else None, rotated=rotated)


def _attach_points(entry: Entry, reading: Reading) -> None:
    """Give points to the object of their group, or else to the only one whose box holds them."""
    marks = [one for one in entry.objects if one.keypoints]
    if not marks:
        return
    objects = [one for one in entry.objects if not one.unread]
    # Of a group's several classes, such as a person and a helmet, the largest has the points.
    leaders = {one.group: row for row, one in sorted(enumerate(objects), key=lambda item: math.prod(item[1].box[2:]))}
    namesakes = {(one.name, one.group): row for row, one in enumerate(objects)}
    owned, loose = defaultdict(list), defaultdict(list)
    for number, (mark, holders) in enumerate(zip(marks, holders_of(marks, objects))):
        holders = [row for row in holders if _is_single(mark) or objects[row].name == mark.name]
        if mark.group is not None and mark.group in leaders:
            owned[namesakes.get((mark.name, mark.group), leaders[mark.group])].append(mark)
        elif len(holders) == 1 and (mark.group is None or objects[holders[0]].group is None):
            owned[holders[0]].append(mark)
        else:
            loose[mark.group if _is_single(mark) and mark.group is not None else number].append(mark)
    for row, own in owned.items():
        objects[row] = objects[row]._replace(keypoints=_points_of(own, entry.image, reading))
        reading.note_keypoints(entry.image)
    alone = [
        skeleton_shape("", _points_of(own, entry.image, reading)) if len(own) > 1 else own[0] for own in loose.values()
    ]
    entry.objects = [*objects, *alone, *(one for one in entry.objects if one.unread and not one.keypoints)]


def _is_single(mark: Instance) -> bool:
    return [point.name for point in mark.keypoints] == [mark.name]


def _points_of(marks: Sequence[Instance], image: str, reading: Reading) -> list[Point]:
    points = [point for mark in marks for point in mark.keypoints]
    if not reading.keypoints:
        return points
    if len({point.name for point in points}) < len(points):
        reading.problems.add("objects with several keypoints of one name, which are numbered in order", image)
    return [
        point._replace(name=name)
        for point, name in zip(points, Skeleton.of([clean_name(p.name) for p in points]).names)
    ]


def _as_object(one: Instance, default_name: str, image: str, reading: Reading) -> Instance:
    """Make an object of several points that belong together, if keypoints are wanted."""
    if not (one.unread and one.keypoints and one.box) or _is_single(one):
        return one
    one = skeleton_shape(one.name or default_name, _points_of([one], image, reading))
    if not reading.keypoints:
        return one
    reading.problems.add("objects with only keypoints, given the box around them", image)
    return one._replace(unread="")


def _skeleton(entries: Sequence[Entry], declared: Sequence[str]) -> Skeleton:
    objects = (one for entry in entries for one in entry.objects if not one.unread)
    names = [*dict.fromkeys([*declared, *(point.name for one in objects for point in one.keypoints)])]
    return Skeleton.of(sorted(names, key=int) if all(map(str.isdecimal, names)) else names)


def _outline(one: Instance) -> Segmentation:
    return one.outline or rectangle(turned(one.box, 0) if one.rotated is UNKNOWN else one.rotated)


def _bounds(shapes: Sequence[Instance]) -> np.ndarray:
    """Return x1, y1, x2, y2 [N, 4], in order even if a box was drawn backwards."""
    boxes: list[Box] = [one.box for one in shapes]
    return np.sort(corners(np.array(boxes, float)).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
