"""COCO's metrics, by hotcoco. It is handed ids of our own, so that a file's ids cannot change its score."""

from collections import Counter, defaultdict
from operator import itemgetter
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from detector.datasets.annotations import Annotations, clean_name
from detector.errors import UserError
from detector.scoring.geometries import GEOMETRIES, ScoredGeometry
from detector.scoring.matching import HIT, Matches, image_ranks, match, split_by, threshold_table
from detector.scoring.results import Results
from detector.scoring.scores import ClassScores, Scores

COCO_MAX_DETECTIONS = 100
_CLASSES_AT_ONCE = 200  # hotcoco's tables take 0.4 MB a class, of which a twelfth is kept


class Ranking(NamedTuple):
    """A class's detections by falling score, as COCO's protocol judges them at each of its ten IoUs."""

    images: np.ndarray  # [D] index into the split
    hits: np.ndarray  # [10, D]
    ignored: np.ndarray  # [10, D] neither right nor wrong, as on a crowd
    object_images: np.ndarray  # the image of each object that counts


def score(annotations: Annotations, detections: Results, max_detections: int = COCO_MAX_DETECTIONS) -> Scores:
    return score_and_match(annotations, detections, max_detections)[0]


def score_and_match(annotations: Annotations, detections: Results, max_detections: int) -> tuple[Scores, Matches]:
    """Score against the boxes as the file gives them, unclipped. The cap never falls below COCO's 100."""
    if not annotations.labelled:
        raise UserError(f"data.val: {annotations.source} has no boxes to score against.\nName a labelled split.")
    cap = max(max_detections, COCO_MAX_DETECTIONS)
    detections = detections.select(annotations.are_scored(detections.images, detections.categories, detections.boxes))
    matches = match(annotations, detections, cap)
    scores, hits = matches.found.scores, matches.kinds == HIT
    counts = np.bincount(annotations.box_categories[~annotations.crowds], minlength=len(annotations.categories))
    thresholds = threshold_table(scores, hits, counts.sum())
    common, *_, best_f1 = _best_f1_row(thresholds)
    metrics, curves = _evaluate(annotations, detections, cap)
    metrics |= {"best_f1": best_f1, "best_f1_threshold": common}

    # Without any detection, a geometry that is labelled scores 0.
    geometries = [one for one in GEOMETRIES if one.is_labelled(annotations) and detections.all_have(one.key)]
    for geometry in geometries:
        own, _ = _evaluate(annotations, detections, cap, geometry)
        values = [matches.found.fields_of(row)[geometry.key] for row in np.flatnonzero(hits).tolist()]
        own |= geometry.figures(annotations, matches.truths[hits], values)
        metrics |= {f"{geometry.name}_{name}": value for name, value in own.items()}

    classes = {}
    for (_, name, _), count, rows in zip(
        annotations.categories, counts.tolist(), split_by(matches.found.categories, len(counts))
    ):
        if name in curves:
            kept = hits[rows][scores[rows] >= (common or 0)]
            at_common: Any = len(kept), float(kept.mean()) if len(kept) else None, int(kept.sum()) / count
            at_own_best = _best_f1_row(threshold_table(scores[rows], hits[rows], count))
            aps: Any = metrics["per_class"][name], float(curves[name][0].mean())
            classes[name] = ClassScores(count, *aps, *at_common, *at_own_best)
    caps = {one.name: one.cap(annotations, cap) for one in geometries}
    return Scores(metrics, cap, classes, curves, thresholds, caps), matches


def rankings(split: Annotations, detections: Results, cap: int, geometry: ScoredGeometry | None) -> dict[str, Ranking]:
    """Return the ranking of each class that has objects."""
    detections = detections.select(split.are_scored(detections.images, detections.categories, detections.boxes))
    evaluation = _evaluation(split, detections, np.unique(split.box_categories), cap, geometry, ranges=1)
    evaluation.evaluate()
    by_class, index_of_rank, ranked = defaultdict(list), image_ranks(split).argsort(), {}
    for cell in sorted(filter(None, evaluation.eval_imgs), key=itemgetter("category_id", "image_id")):
        by_class[cell["category_id"]].append(cell)
    for category, cells in by_class.items():
        images = index_of_rank[[cell["image_id"] for cell in cells]]
        objects = images.repeat([len(cell["gtIgnore"]) - sum(cell["gtIgnore"]) for cell in cells])
        order = np.argsort(-np.concatenate([cell["dtScores"] for cell in cells]), kind="stable")
        matched, ignored = (
            np.hstack([np.array(cell[key], bool).reshape(10, -1) for cell in cells])[:, order]
            for key in ("dtMatches", "dtIgnore")
        )
        if len(objects):
            found_in = images.repeat([len(cell["dtScores"]) for cell in cells])[order]
            ranked[split.categories[category].name] = Ranking(found_in, matched & ~ignored, ignored, objects)
    return ranked


def _evaluate(
    split: Annotations, detections: Results, cap: int, geometry: ScoredGeometry | None = None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return COCO's twelve figures with each class's AP, and the curves of the classes that have objects."""
    present = np.unique(split.box_categories)
    groups = np.split(present, range(_CLASSES_AT_ONCE, len(present), _CLASSES_AT_ONCE))
    precisions, recalls = zip(*(_accumulate(split, detections, group, cap, geometry) for group in groups))
    precision, recall = np.concatenate(precisions, 2), np.concatenate(recalls, 1)
    curves = {
        split.categories[category].name: precision[:, :, place, 0]
        for place, category in enumerate(present)
        if precision[0, 0, place, 0] > -1
    }
    names = [name for name, count in Counter(map(clean_name, split.classes)).items() if count == 1]
    names += [category.name for category in split.categories]
    metrics = {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
        **{f"AP{size}": _mean(precision[..., index]) for index, size in enumerate("sml", 1)},
        **{f"AR{count}": _mean(recall[..., 0, index]) for index, count in enumerate((1, 10, 100))},
        **{f"AR{size}": _mean(recall[..., index, -1]) for index, size in enumerate("sml", 1)},
        "per_class": dict.fromkeys(names) | {name: _mean(curve) for name, curve in curves.items()},
    }
    return metrics, curves


def _accumulate(
    split: Annotations, detections: Results, categories: np.ndarray, cap: int, geometry: ScoredGeometry | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return for these categories the precision [IoU, recall, class, size] and the recall [IoU, class, size, cap]."""
    evaluation = _evaluation(split, detections, categories, cap, geometry)
    evaluation.evaluate()
    evaluation.accumulate()
    tables: Any = evaluation.eval
    return tables["precision"][..., -1].copy(), tables["recall"]


def _evaluation(
    split: Annotations,
    detections: Results,
    categories: np.ndarray,
    cap: int,
    geometry: ScoredGeometry | None,
    ranges: int = 4,
) -> hotcoco.COCOeval:
    """Set up the matching of these categories, for the first `ranges` of COCO's sizes: all, small, medium, large."""
    ranks, sizes = image_ranks(split), split.sizes.tolist()
    boxes = np.flatnonzero(np.isin(split.box_categories, categories))
    images, found = split.box_images()[boxes], detections.select(np.isin(detections.categories, categories))
    truth = hotcoco.COCO.from_arrays(
        [{"id": rank, "height": height, "width": width} for rank, (height, width) in zip(ranks.tolist(), sizes)],
        [{"id": category, "name": str(category)} for category in categories.tolist()],
        ranks[images],
        split.box_categories[boxes],
        split.boxes[boxes],
        area=split.areas[boxes],
        iscrowd=split.crowds[boxes],
    )
    results = truth.load_res(np.column_stack([ranks[found.images], found.boxes, found.scores, found.categories]))
    if found.areas is not None:
        results.update_anns(ids=np.arange(len(found.areas)) + 1, area=found.areas)
    if geometry:  # both count their ids from 1
        true_fields = (geometry.truth(split, box) for box in boxes.tolist())
        truth.update_anns([fields | {"id": id} for id, fields in enumerate(true_fields, 1)])
        values = (found.fields_of(row)[geometry.key] for row in range(len(found.scores)))
        results.update_anns([geometry.for_hotcoco(value) | {"id": id} for id, value in enumerate(values, 1)])
    evaluation = hotcoco.COCOeval(truth, results, geometry.iou_type if geometry else "bbox")
    params, usual = evaluation.params, hotcoco.Params()  # keypoints would have other sizes
    params.max_dets, params.area_rng, params.area_rng_lbl = (
        [1, 10, geometry.cap(split, cap) if geometry else cap],
        usual.area_rng[:ranges],
        usual.area_rng_lbl[:ranges],
    )
    for name, value in geometry.settings(split).items() if geometry else ():
        setattr(params, name, value)
    return evaluation


def _best_f1_row(table: np.ndarray) -> list[Any]:
    """Return the row of a threshold table with the best F1."""
    return table[table[:, 3].argmax()].tolist() if table[:, 3].any() else [None, None, 0.0, 0.0]


def _mean(values: np.ndarray) -> float | None:
    """Average without the -1 that marks what has no boxes."""
    return float(values[values > -1].mean()) if (values > -1).any() else None
