"""Boxes that were labelled twice, found in a time that grows with their number and not with their pairs."""

import numpy as np
from hotcoco.primitives import bbox_iou

from detector.datasets.annotations import Annotations
from detector.datasets.objects import corners
from detector.datasets.problems import Problems

_DUPLICATE_IOU = 0.95
_REACH = 1 / _DUPLICATE_IOU - 1  # in sides of a box: how far from its edges those of a duplicate can lie
_BOXES_AT_ONCE = 64


def find_duplicates(split: Annotations) -> Problems:
    """Count the boxes that NMS would remove, by whether their class is among the boxes that they repeat."""
    problems, (clipped, labels, usable) = Problems(), split.all_targets()
    boxes = np.concatenate([clipped[:, :2], clipped[:, 2:] - clipped[:, :2]], 1, dtype=np.float64)
    for index in np.flatnonzero(np.diff(split.starts) > 1).tolist():
        rows = split.starts[index] + np.flatnonzero(usable[slice(*split.starts[index : index + 2])])
        originals: dict[int, int] = {}
        _keep_originals(boxes, rows, rows[:0], originals)
        objects = set(originals.values())
        classes = {(original, labels[row]) for row, original in originals.items()}
        for kind, count in (
            ("of the same class", len(rows) - len(classes)),
            ("with another class", len(classes) - len(objects)),
        ):
            if count:
                kind = f"duplicate boxes {kind} (IoU {_DUPLICATE_IOU} or more), kept"
                problems.add(kind, split.path(index).name, count)
    return problems


def _keep_originals(boxes: np.ndarray, rows: np.ndarray, kept: np.ndarray, originals: dict[int, int]) -> np.ndarray:
    """Return those of `rows` that repeat neither one of `kept` nor each other, and note each row's original.

    Many boxes are halved by their place, and each half meets only the kept boxes within its reach. Those are few
    however crowded the image is, since they all differ.
    """
    if not len(rows):
        return rows
    edges, sides = corners(boxes[rows]), np.tile(boxes[rows, 2:], 2)
    low, high, kept_edges = (edges - _REACH * sides).min(0), (edges + _REACH * sides).max(0), corners(boxes[kept])
    kept = kept[((low <= kept_edges) & (kept_edges <= high)).all(1)]
    if len(rows) > _BOXES_AT_ONCE:
        widest = (edges.std(0) / np.median(sides, 0)).argmax()
        first, second = np.array_split(rows[edges[:, widest].argsort(kind="stable")], 2)
        first = _keep_originals(boxes, first, kept, originals)
        return np.append(first, _keep_originals(boxes, second, np.append(kept, first), originals))
    pool = np.append(kept, rows)
    close = bbox_iou(boxes[rows], boxes[pool], np.zeros(len(pool), bool)) >= _DUPLICATE_IOU
    is_kept = np.ones(len(pool), bool)
    for place, (row, twins) in enumerate(zip(rows.tolist(), close), len(kept)):
        original = (twins & is_kept).argmax()  # at the latest, the box itself
        originals[row], is_kept[place] = pool[original], original == place
    return rows[is_kept[len(kept) :]]
