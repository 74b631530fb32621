"""COCO's metrics. The evaluator is handed ids of our own, so that a file's ids cannot change its score."""

import io
from collections import Counter
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detector.datasets.annotations import Annotations, clean_name, corners
from detector.datasets.parsing import paused_collector
from detector.errors import UserError
from detector.portable.masks import polygons_to_rle
from detector.scoring.matching import HIT, Matches, image_ranks, match, split_by, threshold_table
from detector.scoring.results import Results
from detector.scoring.scores import ClassScores, Scores

COCO_MAX_DETECTIONS = 100


def score(annotations: Annotations, detections: Results, max_detections: int = COCO_MAX_DETECTIONS) -> Scores:
    return score_and_match(annotations, detections, max_detections)[0]


def score_and_match(annotations: Annotations, detections: Results, max_detections: int) -> tuple[Scores, Matches]:
    """Score against the boxes as the file gives them, unclipped. The cap never falls below COCO's 100."""
    if not annotations.labelled:
        raise UserError(f"data.val: {annotations.source} has no boxes to score against.\nName a labelled split.")
    cap = max(max_detections, COCO_MAX_DETECTIONS)
    precision, recall = _evaluate(annotations, detections, cap)  # [IoU, recall, class, size], [IoU, class, size, cap]
    matches = match(annotations, detections, cap)
    names = [category.name for category in annotations.categories]
    counts = np.bincount(annotations.box_categories[~annotations.crowds], minlength=len(names)).tolist()
    scores, hits = matches.found.scores, matches.kinds == HIT
    thresholds = threshold_table(scores, hits, sum(counts))
    common, *_, best_f1 = _best_f1_row(thresholds)
    per_class = {name: None for name, count in Counter(map(clean_name, annotations.classes)).items() if count == 1}
    metrics: dict[str, Any] = {
        **_summary(precision, recall),
        "best_f1": best_f1,
        "best_f1_threshold": common,
        "per_class": per_class | _class_aps(precision, names),
    }
    if detections.masks is not None and annotations.segmentations and annotations.segmentations.present.any():
        mask_precision, mask_recall = _evaluate(annotations, detections, cap, "segm")
        metrics |= {f"mask_{name}": value for name, value in _summary(mask_precision, mask_recall).items()}
        metrics["mask_per_class"] = per_class | _class_aps(mask_precision, names)
    curves, classes = {}, {}
    for index, rows in enumerate(split_by(matches.found.categories, len(names))):
        if precision[0, 0, index, 0] > -1:
            curves[names[index]] = own = precision[:, :, index, 0]
            kept = hits[rows][scores[rows] >= (common or 0)]
            at_common = float(kept.mean()) if len(kept) else None, int(kept.sum()) / counts[index]
            at_own_best = _best_f1_row(threshold_table(scores[rows], hits[rows], counts[index]))
            classes[names[index]] = ClassScores(
                counts[index], float(own.mean()), float(own[0].mean()), *at_common, *at_own_best
            )
    return Scores(metrics, cap, classes, curves, thresholds), matches


def _summary(precision: np.ndarray, recall: np.ndarray) -> dict[str, float | None]:
    """Return COCO's twelve figures."""
    return {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
        **{f"AP{size}": _mean(precision[..., index]) for index, size in enumerate("sml", 1)},
        **{f"AR{count}": _mean(recall[..., 0, index]) for index, count in enumerate((1, 10, 100))},
        **{f"AR{size}": _mean(recall[..., index, -1]) for index, size in enumerate("sml", 1)},
    }


def _class_aps(precision: np.ndarray, names: list[str]) -> dict[str, float | None]:
    return {name: _mean(precision[:, :, index, 0]) for index, name in enumerate(names)}


@paused_collector()
def _evaluate(
    annotations: Annotations, detections: Results, cap: int, kind: str = "bbox"
) -> tuple[np.ndarray, np.ndarray]:
    """Return pycocotools' precision at the cap, and its recall. hotcoco, if installed, gives the same faster."""
    ranks = image_ranks(annotations)

    def dataset(**columns: np.ndarray) -> dict[str, Any]:
        rows = enumerate(zip(*(column.tolist() for column in columns.values())), 1)
        return {
            "images": [{"id": rank, "width": 1, "height": 1} for rank in range(len(annotations))],
            "categories": [{"id": position, "name": str(position)} for position in range(len(annotations.categories))],
            "annotations": [dict(zip(columns, row), id=number) for number, row in rows],
        }

    truth = dataset(
        image_id=ranks[annotations.box_images()],
        category_id=annotations.box_categories,
        bbox=annotations.boxes,
        area=annotations.areas,
        iscrowd=annotations.crowds,
    )
    found = dataset(
        image_id=ranks[detections.images],
        category_id=detections.categories,
        bbox=detections.boxes,
        area=detections.boxes[:, 2:].prod(1),
        score=detections.scores,
    )
    if kind == "segm":
        _add_masks(truth, found, annotations, detections)
    with redirect_stdout(io.StringIO()):
        evaluation = _evaluator(truth, found, kind)
        evaluation.params.maxDets = [1, 10, cap]
        evaluation.evaluate()
        evaluation.accumulate()
    results = evaluation.eval
    return results["precision"][..., -1], results["recall"]


def _add_masks(truth: dict[str, Any], found: dict[str, Any], annotations: Annotations, detections: Results) -> None:
    """Give the two data sets their masks. An object with only a box is a crowd that fills it, so it does not count."""
    assert detections.masks is not None
    sizes = annotations.sizes.tolist()
    for rank, (height, width) in zip(image_ranks(annotations).tolist(), sizes):
        for dataset in (truth, found):
            dataset["images"][rank] |= {"height": height, "width": width}
    for box, (row, image) in enumerate(zip(truth["annotations"], annotations.box_images().tolist())):
        row["segmentation"] = annotations.rle(box)
        if row["segmentation"] is None:
            x1, y1, x2, y2 = corners(annotations.boxes[[box]])[0].clip(0, sizes[image][::-1] * 2).tolist()
            row |= {"segmentation": polygons_to_rle([[x1, y1, x2, y1, x2, y2, x1, y2]], sizes[image]), "iscrowd": True}
    for row, mask in zip(found["annotations"], detections.masks):
        row |= mask if detections.sized_by_masks else {"segmentation": mask["segmentation"]}


def _evaluator(truth: dict[str, Any], found: dict[str, Any], kind: str) -> Any:
    if find_spec("hotcoco"):
        import hotcoco

        return hotcoco.COCOeval(hotcoco.COCO(truth), hotcoco.COCO(found), kind)
    indexes = [COCO(), COCO()]
    for index, dataset in zip(indexes, (truth, found)):
        index.dataset = dataset
        index.createIndex()
    return COCOeval(*indexes, kind)


def _best_f1_row(table: np.ndarray) -> list[Any]:
    """Return the row of a threshold table with the best F1."""
    return table[table[:, 3].argmax()].tolist() if table[:, 3].any() else [None, None, 0.0, 0.0]


def _mean(values: np.ndarray) -> float | None:
    """Average without the -1 by which pycocotools marks what has no boxes."""
    return float(values[values > -1].mean()) if (values > -1).any() else None
