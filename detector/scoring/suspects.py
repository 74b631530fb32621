"""Labels that are likely wrong, judged by the detections. `python -m benchmarks.label_errors` measures the ranking."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hotcoco.primitives import bbox_iou

from detector.datasets.annotations import Annotations
from detector.datasets.objects import box_areas
from detector.scoring.matching import (
    BACKGROUND,
    HIT,
    MATCH_IOU,
    POOR_BOX,
    WRONG_CLASS,
    Matches,
    overlaps,
    ranks_in_group,
)
from detector.scoring.results import Results

_LEAST_SUSPICION = 0.5
_LABELS_PER_SUSPECT, _FEWEST_PLACES, _MOST_PLACES = 10, 50, 1000  # how long the list may be
_GOOD_IOU = 0.75  # a hit below it casts doubt on its label's place
_CLEAR_TRACE = 0.08  # of a detection on a label: the label lies on something
_OTHER_CLASS_TRACE = 0.25  # what a trace counts for if its class is not the label's
_REPEAT = 0.95  # a model that errs in an image does so several times, and whoever opens it sees the rest


class Suspect(NamedTuple):
    kind: str  # wrong class, missing, shifted, or spurious: a label on nothing
    suspicion: float  # from 0 to 1
    image: int
    row: int | None  # the detection, of `Matches.found`
    box: int | None  # the label


def find_suspects(val: Annotations, matches: Matches, threshold: float) -> list[Suspect]:
    """Return the likeliest first, and one for an object. No detection under the threshold speaks against a label."""
    found, kinds, truths, ious = matches.found, matches.kinds, matches.truths, matches.ious
    hits, confident = kinds == HIT, found.scores >= threshold
    scores = found.scores.clip(min=0) / found.scores.max(initial=1)  # some files give per cent
    if not (hits & confident).any():  # such a model is no witness
        return []
    support = np.zeros(len(val.boxes) + 1)  # the score of each label's hit; the last stands for no label
    support[truths[hits]] = scores[hits]
    lead = (1 - support[truths] / scores.clip(min=1e-9)).clip(min=0)  # over the hit on the same label
    nearest, traces = _nearest_and_traces(val, replace(found, scores=scores))

    # A poor box beside a label that has a hit of its own is rather another object.
    unlabelled = (kinds == BACKGROUND) | ((kinds == POOR_BOX) & (lead < 0.5))
    misplaced = np.where(hits, (_GOOD_IOU - ious) / (_GOOD_IOU - MATCH_IOU), lead * (kinds == POOR_BOX) * ~unlabelled)
    # A model is believed on a label's class or place as far as it gets such labels right, and fully from half of them.
    by_class = _share_found(val, support, val.box_categories)
    knows_class, knows_places = (2 * by_class).clip(max=1), min(1, 2 * (ious[hits & confident] >= _GOOD_IOU).mean())
    by_detection = {
        "wrong class": (kinds == WRONG_CLASS) * np.sqrt(lead) * (1 + scores) / 2 * knows_class[truths],
        "missing": unlabelled * scores * (1 - nearest),
        "shifted": misplaced * scores * knows_places,
    }
    # A label without a trace is suspect as far as those of its class and of its size are found.
    by_size = _share_found(val, support, np.log2(box_areas(val.boxes).clip(1, 2**40)).astype(int) // 2)
    unseen = ~val.crowds * np.sqrt(by_class * by_size) * (1 - traces / _CLEAR_TRACE)

    suspects = [Suspect("spurious", value, image, None, box) for box, image, value in _rank(unseen, val.box_images())]
    for kind, values in by_detection.items():
        for row, image, value in _rank(values * confident, found.images):
            suspects.append(Suspect(kind, value, image, row, None if kind == "missing" else int(truths[row])))
    places = np.clip((~val.crowds).sum() // _LABELS_PER_SUSPECT, _FEWEST_PLACES, _MOST_PLACES)
    return _one_for_each_object(sorted(suspects, key=lambda one: -one.suspicion), found.boxes)[:places]


def _nearest_and_traces(val: Annotations, found: Results) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's highest IoU with a label, and the strongest trace of any detection on each label."""
    nearest, traces = np.zeros(len(found.scores)), np.zeros(len(val.boxes))
    for rows, boxes, ious in overlaps(val, found):
        same_class = found.categories[rows, None] == val.box_categories[boxes]
        strengths = ious**2 * found.scores[rows, None] * np.where(same_class, 1, _OTHER_CLASS_TRACE)
        nearest[rows], traces[boxes] = ious.max(1), np.maximum(traces[boxes], strengths.max(0))
    return nearest, traces


def _share_found(val: Annotations, support: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each label the share of its group's others that have a hit. A small group leans on all labels."""
    counted, has_hit = ~val.crowds, support[:-1] > 0
    others, others_found = (np.bincount(groups, flags)[groups] - flags for flags in (counted, has_hit))
    return (others_found + has_hit.sum() / counted.sum()) / (others + 1)


def _rank(suspicion: np.ndarray, images: np.ndarray) -> list[tuple[int, int, float]]:
    """Return the index, image and suspicion of those worth listing. Each counts for less than its image's last."""
    order = np.argsort(-suspicion, kind="stable")
    values = suspicion[order] * _REPEAT ** ranks_in_group(images[order])
    worth = values >= _LEAST_SUSPICION
    return list(zip(order[worth].tolist(), images[order[worth]].tolist(), values[worth].tolist()))


def _one_for_each_object(suspects: list[Suspect], boxes: np.ndarray) -> list[Suspect]:
    kept, labels, rows_of = [], set(), dict[int, list[int]]()
    for one in suspects:
        rows = rows_of.setdefault(one.image, [])
        if one.box is not None:
            if one.box not in labels:
                labels.add(one.box)
                kept.append(one)
        elif one.row is not None and not (bbox_iou(boxes[rows], boxes[[one.row]], [False]) >= MATCH_IOU).any():
            rows.append(one.row)
            kept.append(one)
    return kept
