"""What the numbers of YOLO's rows are: a box, a polygon or a box with keypoints, and perhaps a score and a track."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detector.datasets.parsing import to_number
from detector.datasets.readers.entries import Entry, Instance, polygon_object, record_errors
from detector.datasets.readers.source import Reading
from detector.datasets.skeletons import Skeleton, tidied
from detector.errors import UserError


class Row(NamedTuple):
    entry: Entry
    where: str
    label: float
    values: list[float]


def row_objects(rows: Sequence[Row], names: Sequence[str], has_keypoints: bool, reading: Reading) -> list[Instance]:
    if has_keypoints:
        kept = [row.values[:4] for row in rows]
        if posed := [row for row in rows if len(row.values) > 5]:
            reading.note_keypoints(posed[0].where, len(posed))
    else:
        kept = [row.values[: len(row.values) - extra] for row, extra in zip(rows, _extras(rows))]
    outlines = [values for values in kept if len(values) > 4]
    # Four corners each, and not all of upright boxes.
    is_rotated = {*map(len, outlines)} == {8} and any(len({*values}) > 4 for values in outlines) and not reading.masks
    objects = []
    for row, name, values in zip(rows, names, kept):
        if len(values) < 4:
            fault = f"a row is 'class cx cy w h' or a class and a polygon, but this has {len(values) + 1} numbers"
            raise UserError(f"{row.where}: {fault}.")
        if len(values) < len(row.values) and not has_keypoints:
            reading.problems.add("rows that end in a score or a track id, read without them", row.where)
        if len(values) == 4:
            x, y, width, height = values
            objects.append(Instance(name, (x - width / 2, y - height / 2, width, height)))
            continue
        if is_rotated:
            reading.note_rotated(row.where)
        else:
            reading.note_outline(
                row.where, "polygons, given the box around them (kpt_shape in data.yaml marks keypoints)"
            )
        objects.append(polygon_object(name, [values]))
    return objects


def _extras(rows: Sequence[Row]) -> list[int]:
    """Count the numbers after each row's shape. Two of them, a score and a track id, look like one more point.

    An id over 1, or of -1, is no coordinate. One of 0 or 1 may be the image's edge, so the other rows decide.
    """
    even = [row for row in rows if len(row.values) >= 6 and len(row.values) % 2 == 0]
    tracks = {id(row): _track(row.values) for row in even}
    has_ids = bool({*tracks.values()} - {None, 0, 1})
    # One object through a clip. An outline that the edge cuts would have other points on it.
    is_one_track = len(even) > 2 and all(row.values[-1] == 1 and tracks[id(row)] is not None for row in even)
    has_ids |= is_one_track and not all(1 in row.values[1:-2:2] for row in even)
    untracked = {id(row.entry) for row in even if tracks[id(row)] is None}
    tracked = {id(row) for row in even if tracks[id(row)] not in (None, 0, 1) or id(row.entry) not in untracked}
    return [2 if has_ids and id(row) in tracked else len(row.values) % 2 * (len(row.values) > 4) for row in rows]


def _track(values: Sequence[float]) -> float | None:
    """Return the id, if the last two numbers may be a score and an id, in either order."""
    *shape, first, second = values
    for score, track in (first, second), (second, first):
        if track >= -1 and track.is_integer() and 0 <= score <= 1 and max(shape) < 2:
            return track
    return None


def keypoint_shape(rows: Sequence[Row], path: Path, settings: dict[str, Any], reading: Reading) -> Sequence[int]:
    """Return how many keypoints a row has and how many numbers each, or nothing if the rows have none."""
    if settings.get("kpt_shape", "unknown") is None:
        return ()
    if "kpt_shape" in settings:
        with record_errors(f"{path}: kpt_shape"):
            shape = [int(to_number(number)) for number in settings["kpt_shape"]] if reading.keypoints else (1, 3)
            if len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3):
                raise ValueError("it must be like [17, 3] for x, y and a visibility, or [17, 2] for x and y")
        return shape
    tails = [row.values[4:] for row in rows if len(row.values) > 6]
    if len({*map(len, tails)}) == 1:
        count, extra = divmod(len(tails[0]), 3)
        numbers = np.array(tails)[:, : 3 * count]
        is_labelled = np.isin(numbers[:, 2::3], (0, 1, 2)).all() and (not extra or count > 2)
        # A model's points have scores. Then every third number is alike, where in a polygon every second is.
        steps = [np.abs(numbers[:, step:] - numbers[:, :-step]).mean() for step in (2, 3) if count > 2]
        if is_labelled or (steps and steps[0] > 2 * steps[1]):
            return count, 3
    if tails and reading.keypoints:
        reading.problems.add("sets without kpt_shape in their data.yaml, whose long rows are taken for polygons", path)
    return ()


def row_keypoints(rows: Sequence[Row], count: int, depth: int) -> np.ndarray:
    """Return the points [B, K, 3], in fractions of the image."""
    points = np.zeros((len(rows), count, 3))
    for own, row in zip(points, rows):
        if len(row.values) - 4 - count * depth in (0, 1, 2):
            own[:, :depth] = np.reshape(row.values[4 : 4 + count * depth], (count, depth))
        elif len(row.values) != 4:
            fault = f"kpt_shape [{count}, {depth}] needs {5 + count * depth} numbers"
            raise UserError(f"{row.where}: {fault}, but this has {len(row.values) + 1}.")
    if depth == 2:  # a missing point is written as negative, or as 0 0
        points[..., 2] = 2 * ((points[..., :2] >= 0).all(-1) & points.any(-1))
    return tidied(points)


def read_skeleton(count: int, path: Path, settings: dict[str, Any]) -> Skeleton:
    """Read what a data.yaml says of the points. It names them for each class, which counts if all agree."""
    with record_errors(path):
        names = settings.get("kpt_names") or []
        lists = {tuple(own) for own in names.values()} if isinstance(names, dict) else {tuple(names)}
        names = lists.pop() if len(lists) == 1 else ()
        skeleton = Skeleton.of(names if len(names) == count else count)
        return skeleton.described(settings.get("flip_idx"), settings.get("kpt_oks_sigmas"))
