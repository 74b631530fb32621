"""What each detection is at IoU 0.5: a hit, as COCO's protocol finds them, or one of four kinds of error."""

from dataclasses import dataclass

import numpy as np
from pycocotools import mask

from detector.datasets.annotations import Annotations
from detector.datasets.parsing import id_order
from detector.scoring.results import Results

HIT, DUPLICATE, WRONG_CLASS, POOR_BOX, BACKGROUND = range(5)
MATCH_IOU, _NEAR_IOU = 0.5, 0.1


@dataclass(frozen=True)
class Matches:
    """The detections that count, by falling score. Those on a crowd or beyond the cap do not."""

    found: Results
    kinds: np.ndarray  # [D]
    truths: np.ndarray  # [D] the true box that makes it that kind; -1 for BACKGROUND
    ious: np.ndarray  # [D] with that box


def image_ranks(annotations: Annotations) -> np.ndarray:
    """Return each image's place in the order of the ids, by which pycocotools breaks ties between scores."""
    return np.argsort(sorted(range(len(annotations)), key=lambda index: id_order(annotations.image_id(index))))


def match(annotations: Annotations, detections: Results, cap: int) -> Matches:
    found = detections.select(np.lexsort((image_ranks(annotations)[detections.images], -detections.scores)))
    found = found.select(_ranks_in_group(found.images * len(annotations.categories) + found.categories) < cap)
    rows, truths, ious = _overlaps(annotations, found)
    same_class, crowd = found.categories[rows] == annotations.box_categories[truths], annotations.crowds[truths]
    close = ious >= MATCH_IOU
    hits = np.zeros(len(rows), bool)
    hits[match_greedily(rows, truths, np.flatnonzero(same_class & close & ~crowd))] = True

    kinds, partners = np.full(len(found.scores), BACKGROUND), np.full(len(found.scores), len(rows))
    # Each rule goes over those before it.
    for kind, pairs in (
        (POOR_BOX, same_class & ~crowd),
        (WRONG_CLASS, ~same_class & close & ~crowd),
        (DUPLICATE, same_class & close & ~crowd),
        (-1, same_class & close & crowd),
        (HIT, hits),
    ):
        owners, best = np.unique(rows[pairs], return_index=True)
        kinds[owners], partners[owners] = kind, np.flatnonzero(pairs)[best]
    counted, partners = kinds >= 0, partners[kinds >= 0]
    return Matches(found.select(counted), kinds[counted], np.append(truths, -1)[partners], np.append(ious, 0)[partners])


def match_greedily(rows: np.ndarray, truths: np.ndarray, pairs: np.ndarray) -> list[int]:
    """Go through the pairs in order, and keep each whose detection and true box are both still unmatched."""
    taken_rows, taken_truths, chosen = set(), set(), []
    for pair, row, truth in zip(pairs.tolist(), rows[pairs].tolist(), truths[pairs].tolist()):
        if row not in taken_rows and truth not in taken_truths:
            taken_rows.add(row)
            taken_truths.add(truth)
            chosen.append(pair)
    return chosen


def threshold_table(scores: np.ndarray, hits: np.ndarray, objects: int) -> np.ndarray:
    """Tabulate each distinct score with the precision, recall and F1 of the detections at or above it, as [T, 4]."""
    levels, level_of, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    correct, kept = np.bincount(level_of, hits, len(levels)).cumsum(), sizes.cumsum()
    return np.stack([-levels, correct / kept, correct / max(objects, 1), 2 * correct / (kept + objects)], axis=1)


def split_by(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """Return for each key below `count` its indices in `keys`, in order."""
    return np.split(np.argsort(keys, kind="stable"), np.bincount(keys, minlength=count).cumsum()[:-1])


def _ranks_in_group(groups: np.ndarray) -> np.ndarray:
    """Return for each element how many of its group come before it."""
    order = np.argsort(groups, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places


def _overlaps(annotations: Annotations, found: Results) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the detection, true box and IoU of all near pairs: by detection, then in pycocotools' order of choice."""
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for image, rows in enumerate(split_by(found.images, len(annotations))):
        first, end = annotations.starts[image : image + 2]
        if len(rows) and end > first:
            ious = mask.iou(found.boxes[rows], annotations.boxes[first:end], annotations.crowds[first:end].tolist())
            row, column = np.nonzero(ious >= _NEAR_IOU)
            parts.append((rows[row], first + column, ious[row, column]))
    rows, truths, ious = map(np.concatenate, zip(*parts))
    order = np.lexsort((-truths, -ious, rows))
    return rows[order], truths[order], ious[order]
