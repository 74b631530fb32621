"""What each detection is at IoU 0.5: a hit, as COCO's protocol finds them, or one of four kinds of error."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from hotcoco.primitives import bbox_iou

from detector.datasets.annotations import Annotations
from detector.datasets.parsing import id_order
from detector.scoring.results import Results

HIT, DUPLICATE, WRONG_CLASS, POOR_BOX, BACKGROUND, _ON_CROWD = range(6)
MATCH_IOU, NEAR_IOU = 0.5, 0.1
_PAIRS_AT_ONCE = 2**18  # bounds the memory that a crowded image takes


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
    found = found.select(ranks_in_group(found.images * len(annotations.categories) + found.categories) < cap)
    count, free = len(found.scores), np.ones(len(annotations.boxes), bool)
    kinds, truths, ious = np.full(count, BACKGROUND), np.full(count, -1), np.zeros(count)
    for rows, boxes, table in overlaps(annotations, found):
        same_class, crowd = found.categories[rows, None] == annotations.box_categories[boxes], annotations.crowds[boxes]
        own = table * (same_class & ~crowd)
        # Each rule goes over those before it.
        for kind, candidates, least in (
            (POOR_BOX, own, NEAR_IOU),
            (WRONG_CLASS, table * (~same_class & ~crowd), MATCH_IOU),
            (DUPLICATE, own, MATCH_IOU),
            (_ON_CROWD, table * (same_class & crowd), MATCH_IOU),
        ):
            best = candidates.max(1)
            near = best >= least
            chosen = rows[near]
            kinds[chosen], truths[chosen], ious[chosen] = kind, boxes[candidates.argmax(1)[near]], best[near]
        for place in np.flatnonzero(own.max(1) >= MATCH_IOU).tolist():
            left = own[place] * free[boxes]
            if left[column := left.argmax()] >= MATCH_IOU:
                row = rows[place]
                kinds[row], truths[row], ious[row], free[boxes[column]] = HIT, boxes[column], left[column], False
    counted = kinds != _ON_CROWD
    return Matches(found.select(counted), kinds[counted], truths[counted], ious[counted])


def overlaps(annotations: Annotations, found: Results) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield some detections of an image in their order, its true boxes, and the IoUs [detections, boxes].

    The last box comes first, since of equal IoUs COCO's protocol takes the last.
    """
    for image, rows in enumerate(split_by(found.images, len(annotations))):
        boxes = np.arange(*annotations.starts[image : image + 2])[::-1]
        if len(boxes):
            step = max(1, _PAIRS_AT_ONCE // len(boxes))
            true_boxes, crowds = annotations.boxes[boxes], annotations.crowds[boxes]
            for start in range(0, len(rows), step):
                block = rows[start : start + step]
                yield block, boxes, bbox_iou(found.boxes[block], true_boxes, crowds)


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


def ranks_in_group(groups: np.ndarray) -> np.ndarray:
    """Return for each element how many of its group come before it."""
    order = np.argsort(groups, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places
