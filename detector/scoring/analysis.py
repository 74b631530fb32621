"""Where a model is wrong, as errors.json holds it. docs/evaluation.md explains each part."""

from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.scoring.matching import (
    BACKGROUND,
    DUPLICATE,
    HIT,
    POOR_BOX,
    WRONG_CLASS,
    Matches,
    match_greedily,
    split_by,
)
from detector.scoring.scores import Scores

_KINDS = {
    HIT: "hit",
    WRONG_CLASS: "wrong class",
    POOR_BOX: "poor box",
    DUPLICATE: "duplicate",
    BACKGROUND: "background",
}
_WORST_IMAGES, _MAX_SUSPECTS, _MIN_SUSPICION = 8, 1000, 0.3
_GOOD_IOU = 0.75  # a hit below it casts doubt on its label's place


def analyse(val: Annotations, matches: Matches, scores: Scores) -> dict[str, Any]:
    threshold = scores.metrics["best_f1_threshold"] or float(matches.found.scores.min(initial=1))
    kept = np.flatnonzero(matches.found.scores >= threshold)
    return {
        "classes": [category.name for category in val.categories],
        "threshold": threshold,
        "confusion": _confusion(val, matches, kept).tolist(),
        "per_class": {name: vars(one) for name, one in scores.classes.items()},
        "lost_classes": scores.lost_classes,
        "costs": _costs(val, matches),
        "worst_images": _worst_images(val, matches, kept),
        "label_errors": _label_errors(val, matches),
    }


def _confusion(val: Annotations, matches: Matches, kept: np.ndarray) -> np.ndarray:
    """Build the confusion matrix. Each true box and kept detection counts once; hits pair before wrong classes."""
    background = len(val.categories)
    candidates = np.concatenate([kept[matches.kinds[kept] == kind] for kind in (HIT, WRONG_CLASS)])
    paired = match_greedily(np.arange(len(matches.kinds)), matches.truths, candidates)
    true_classes, unpaired = np.full(len(matches.kinds), background), ~val.crowds
    true_classes[paired], unpaired[matches.truths[paired]] = val.box_categories[matches.truths[paired]], False
    counts = np.zeros((background + 1, background + 1), int)
    np.add.at(counts, (true_classes[kept], matches.found.categories[kept]), 1)
    np.add.at(counts, (val.box_categories[unpaired], background), 1)
    return counts


def _costs(val: Annotations, matches: Matches) -> dict[str, dict[str, Any]]:
    """Return for each kind of error its count, and the AP50 that would be gained without it."""
    kinds, truths, hits = matches.kinds, matches.truths, matches.kinds == HIT
    categories, objects = matches.found.categories, ~val.crowds
    scored = np.bincount(val.box_categories[objects], minlength=len(val.categories)) > 0

    def mean_ap(categories: np.ndarray, hits: np.ndarray, objects: np.ndarray) -> float:
        counts = np.bincount(val.box_categories[objects], minlength=len(scored))
        by_class = zip(split_by(categories, len(scored)), counts, scored)
        return float(np.mean([_average_precision(hits[rows], count) for rows, count, used in by_class if used] or [0]))

    baseline, costs = mean_ap(categories, hits, objects), {}
    for kind in (WRONG_CLASS, POOR_BOX, DUPLICATE, BACKGROUND):
        # The best such error on a box that has no hit becomes one. The others go.
        fixable = np.flatnonzero((kinds == kind) & (truths >= 0) & ~np.isin(truths, truths[hits]))
        fixed = fixable[np.unique(truths[fixable], return_index=True)[1]]
        new_categories, new_hits, stay = categories.copy(), hits.copy(), kinds != kind
        new_categories[fixed], new_hits[fixed], stay[fixed] = val.box_categories[truths[fixed]], True, True
        gain = mean_ap(new_categories[stay], new_hits[stay], objects) - baseline
        costs[_KINDS[kind]] = {"count": int((kinds == kind).sum()), "AP50": gain}
    missed = objects & ~np.isin(np.arange(len(objects)), truths)
    costs["missed"] = {"count": int(missed.sum()), "AP50": mean_ap(categories, hits, objects & ~missed) - baseline}
    return dict(sorted(costs.items(), key=lambda item: -item[1]["AP50"]))


def _average_precision(hits: np.ndarray, objects: int) -> float:
    """Compute COCO's AP of one class's detections, sorted by falling score. Without objects it is 1."""
    if objects == 0:
        return 1.0
    correct = hits.cumsum()
    best_from_here = np.maximum.accumulate((correct / np.arange(1, len(hits) + 1))[::-1])[::-1]
    return float(np.append(best_from_here, 0)[np.searchsorted(correct / objects, np.linspace(0, 1, 101))].mean())


def _worst_images(val: Annotations, matches: Matches, kept: np.ndarray) -> list[dict[str, Any]]:
    images, hits, missed = matches.found.images, matches.kinds[kept] == HIT, ~val.crowds
    missed[matches.truths[kept[hits]]] = False
    errors = np.bincount(np.concatenate([images[kept[~hits]], val.box_images()[missed]]), minlength=len(val))
    worst = []
    for image in np.argsort(-errors, kind="stable")[: min(_WORST_IMAGES, np.count_nonzero(errors))].tolist():
        boxes = [box for box in range(val.starts[image], val.starts[image + 1]) if not val.crowds[box]]
        truth = [_truth(val, box) | {"kind": "missed" if missed[box] else "hit"} for box in boxes]
        found = [_found(val, matches, row) for row in kept[images[kept] == image]]
        worst.append(_image(val, image) | {"errors": int(errors[image]), "truth": truth, "found": found})
    return worst


def _label_errors(val: Annotations, matches: Matches) -> list[dict[str, Any]]:
    """List the detections that disagree with the labels, most suspicious first, and at most one for each label."""
    kinds, truths, ious, scores = matches.kinds, matches.truths, matches.ious, matches.found.scores
    support = np.zeros(len(val.boxes) + 1)  # by true box; the last stands for none
    support[truths[kinds == HIT]] = scores[kinds == HIT]
    # A poor box beside a label that has a hit of its own is rather another object.
    unlabelled = (kinds == BACKGROUND) | ((kinds == POOR_BOX) & (support[truths] > 0.5 * scores))
    suspicion = scores * np.select(
        [unlabelled, kinds == HIT, kinds == DUPLICATE],
        [1 - ious, ((_GOOD_IOU - ious) / 0.2).clip(0, 1), 0],
        1 - support[truths] / scores.clip(min=1e-9),
    )
    # A model whose own boxes are loose is a poor witness to a label's place.
    tightness = (scores @ ((kinds == HIT) & (ious >= _GOOD_IOU))) / max(support.sum(), 1e-9)
    suspicion[~unlabelled & (kinds != WRONG_CLASS)] *= (1 + tightness) / 2
    rows = np.flatnonzero(suspicion >= _MIN_SUSPICION)
    rows = rows[np.argsort(-suspicion[rows], kind="stable")]
    subjects = np.where(unlabelled, len(val.boxes) + np.arange(len(kinds)), truths)
    return [
        _image(val, matches.found.images[row])
        | {"kind": "missing" if unlabelled[row] else "wrong class" if kinds[row] == WRONG_CLASS else "shifted"}
        | {"suspicion": float(suspicion[row]), "found": _found(val, matches, row)}
        | {"truth": None if unlabelled[row] else _truth(val, truths[row])}
        for row in match_greedily(np.arange(len(kinds)), subjects, rows)[:_MAX_SUSPECTS]
    ]


def _image(val: Annotations, index: int) -> dict[str, Any]:
    return {"image": int(index), "image_id": val.image_id(index), "file_name": str(val.path(index))}


def _truth(val: Annotations, box: int) -> dict[str, Any]:
    mask = {"segmentation": rle} if (rle := val.rle(box)) else {}
    return {"class": val.categories[val.box_categories[box]].name, "bbox": val.boxes[box].tolist(), **mask}


def _found(val: Annotations, matches: Matches, row: int) -> dict[str, Any]:
    found = matches.found
    return {
        "class": val.categories[found.categories[row]].name,
        "bbox": found.boxes[row].tolist(),
        "score": float(found.scores[row]),
        "kind": _KINDS[matches.kinds[row]],
        **({} if found.masks is None else found.masks[row]),
    }
