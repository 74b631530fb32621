"""The keypoints of a COCO file. Each category has its own list of points, and a set has those of all, by name."""

import json
import re
from typing import Any

import msgspec
import numpy as np

from detector.datasets.annotations import clean_name
from detector.datasets.parsing import id_key, to_number
from detector.datasets.readers.coco_records import Records, plain_numbers
from detector.datasets.readers.entries import record_errors
from detector.datasets.readers.source import Reading
from detector.datasets.skeletons import Skeleton, box_around_keypoints, joined_skeletons, reordered, tidied

_has_number = re.compile(rb"[1-9]").search


def read_keypoints(categories: Records, rows: Records, reading: Reading) -> tuple[np.ndarray | None, Skeleton]:
    """Return the column and its skeleton, if they are wanted. An annotation with nothing but points gets their box."""
    written = rows.column("keypoints")
    marked = [index for index, points in enumerate(written) if points and _has_number(msgspec.json.encode(points))]
    if marked:
        reading.note_keypoints(rows.describe(marked[0]), len(marked))
    by_category: dict[object, dict[int, np.ndarray]] = {}
    for index in marked:
        row = rows.rows[index]
        has_box = row.get("bbox") and not (reading.keypoints and row["bbox"] == [0, 0, 0, 0])
        if reading.keypoints or not has_box:
            with record_errors(f"{rows.path}: the keypoints of {rows.describe(index)}"):
                points = by_category.setdefault(id_key(row["category_id"]), {})[index] = _points(written[index])
            has_outline = _has_number(msgspec.json.encode(row.get("segmentation")))
            if not has_box and not has_outline and (box := box_around_keypoints(points)):
                row.update(bbox=box, area=row.get("area") or None)
                reading.problems.add("annotations with only keypoints, given the box around them", rows.describe(index))
    if not reading.keypoints:
        return None, Skeleton()

    skeletons = {}
    for index, (key, category) in enumerate(zip(categories.ids(), categories.rows)):
        counts = {len(points): row for row, points in by_category.get(key, {}).items()}
        if counts or category.get("keypoints"):
            with record_errors(f"{rows.path}: {categories.describe(index)}"):
                skeletons[key] = _skeleton(category, max(counts, default=0))
            if wrong := counts.keys() - {count := len(skeletons[key].names)}:
                raise rows.error(counts[min(wrong)], f"has {min(wrong)} keypoints, but its category has {count}.")
    skeleton = joined_skeletons([*skeletons.values()])
    keypoints = np.zeros((len(written), len(skeleton.names), 3))
    for key, own in skeletons.items():
        if found := by_category.get(key):
            keypoints[[*found]] = reordered(np.stack([*found.values()]), own, skeleton.names)
    return keypoints, skeleton


def _points(written: Any) -> np.ndarray:
    """Read x, y and visibility [K, 3], written flat or as triples."""
    values = np.array(json.loads(bytes(written)) if isinstance(written, msgspec.Raw) else written, object)
    if values.size % 3 or values.shape[1:] not in ((), (3,)):
        raise ValueError(f"each point needs x, y and a visibility, but there are {values.size} numbers")
    if (numbers := plain_numbers(flat := values.ravel().tolist())) is None:
        numbers = np.array([np.nan if value is None else to_number(value) for value in flat])
    return tidied(numbers.reshape(-1, 3))


def _skeleton(category: dict[str, Any], count: int) -> Skeleton:
    names = category.get("keypoints")
    skeleton = Skeleton.of([clean_name(str(name)) for name in names] if names and isinstance(names, list) else count)
    return skeleton.described(category.get("flip_idx"), category.get("sigmas"))
