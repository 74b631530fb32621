"""Where a model is wrong, as errors.json holds it. docs/evaluation.md explains each part."""

from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.scoring.geometries import labelled_fields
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
from detector.scoring.suspects import find_suspects

_KINDS = {
    HIT: "hit",
    WRONG_CLASS: "wrong class",
    POOR_BOX: "poor box",
    DUPLICATE: "duplicate",
    BACKGROUND: "background",
}
_WORST_IMAGES = 8
_MATRIX_CLASSES = 2000  # the matrix grows with their square


def analyse(val: Annotations, matches: Matches, scores: Scores) -> dict[str, Any]:
    threshold = scores.metrics["best_f1_threshold"] or float(matches.found.scores.min(initial=1))
    classes, counts = confusion(val, matches, threshold, _MATRIX_CLASSES)
    return {
        "classes": classes,
        "threshold": threshold,
        "confusion": counts.tolist(),
        "per_class": {name: vars(one) for name, one in scores.classes.items()},
        "lost_classes": scores.lost_classes,
        "costs": _costs(val, matches),
        "worst_images": _worst_images(val, matches, np.flatnonzero(matches.found.scores >= threshold)),
        "label_errors": [
            _image(val, one.image)
            | {"kind": one.kind, "suspicion": one.suspicion}
            | {"found": None if one.row is None else _found(val, matches, one.row)}
            | {"truth": None if one.box is None else _truth(val, one.box)}
            for one in find_suspects(val, matches, threshold)
        ],
    }


def confusion(val: Annotations, matches: Matches, threshold: float, most: int) -> tuple[list[str], np.ndarray]:
    """Return the confusion matrix and the names of its classes, after which it has the background.

    Each true box and kept detection counts once, and hits pair before wrong classes. Beyond the `most` classes with
    the most errors, the others share a row and a column.
    """
    background, kept = len(val.categories), np.flatnonzero(matches.found.scores >= threshold)
    candidates = np.concatenate([kept[matches.kinds[kept] == kind] for kind in (HIT, WRONG_CLASS)])
    paired = match_greedily(np.arange(len(matches.kinds)), matches.truths, candidates)
    true_classes, unpaired = np.full(len(matches.kinds), background), ~val.crowds
    true_classes[paired], unpaired[matches.truths[paired]] = val.box_categories[matches.truths[paired]], False
    rows = np.append(true_classes[kept], val.box_categories[unpaired])
    pairs = np.stack([rows, np.append(matches.found.categories[kept], np.full(unpaired.sum(), background))])

    errors = np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=background + 1)[:-1]
    unused = ~np.isin(np.arange(background), pairs)
    shown = np.sort(np.lexsort((unused, -errors))[:most])
    others = background - len(shown)
    names = [*(val.categories[index].name for index in shown), *[f"{others:,} others"] * bool(others)]
    places = np.full(background + 1, len(shown))
    places[shown], places[background] = np.arange(len(shown)), len(names)
    counts = np.zeros((len(names) + 1,) * 2, int)
    np.add.at(counts, tuple(places[pairs]), 1)
    return names, counts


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


def _image(val: Annotations, index: int) -> dict[str, Any]:
    return {"image": int(index), "image_id": val.image_id(index), "file_name": str(val.path(index))}


def _truth(val: Annotations, box: int) -> dict[str, Any]:
    fields = {"class": val.categories[val.box_categories[box]].name, "bbox": val.boxes[box].tolist()}
    return fields | labelled_fields(val, box)


def _found(val: Annotations, matches: Matches, row: int) -> dict[str, Any]:
    found = matches.found
    return found.fields_of(row) | {
        "class": val.categories[found.categories[row]].name,
        "bbox": found.boxes[row].tolist(),
        "score": float(found.scores[row]),
        "kind": _KINDS[matches.kinds[row]],
    }
