"""COCO's metrics through pycocotools, which is handed ids of our own so that a file's ids cannot change its score."""

import io
from collections import Counter
from contextlib import redirect_stdout

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detector.data.annotations import Annotations, clean_name
from detector.data.formats.parsing import id_order, paused_collector
from detector.errors import UserError
from detector.inference.detections import Detections
from detector.reports.scores import Scores

COCO_MAX_DETECTIONS = 100


def score(annotations: Annotations, detections: Detections, max_detections: int = COCO_MAX_DETECTIONS) -> Scores:
    """Score against the boxes as the file gives them, unclipped. The cap never falls below COCO's 100."""
    if not annotations.labelled:
        raise UserError(f"data.val: {annotations.source} has no boxes to score against.\nName a labelled split.")
    cap = max(max_detections, COCO_MAX_DETECTIONS)
    evaluation = _evaluate(annotations, detections, cap)
    precision = evaluation.eval["precision"][..., -1]  # [IoU, recall, class, size]
    recall = evaluation.eval["recall"]  # [IoU, class, size, cap]
    names = [category.name for category in annotations.categories]
    counts = np.bincount(annotations.box_categories[~annotations.crowds], minlength=len(names))
    thresholds = _threshold_table(evaluation)
    best = thresholds[thresholds[:, 3].argmax()].tolist() if thresholds[:, 3].any() else [None, None, None, 0.0]
    per_class = {name: None for name, count in Counter(map(clean_name, annotations.classes)).items() if count == 1}
    metrics = {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
        **{f"AP{size}": _mean(precision[..., index]) for index, size in enumerate("sml", 1)},
        **{f"AR{count}": _mean(recall[..., 0, index]) for index, count in enumerate((1, 10, 100))},
        **{f"AR{size}": _mean(recall[..., index, -1]) for index, size in enumerate("sml", 1)},
        "best_f1": best[3],
        "best_f1_threshold": best[0],
        "per_class": per_class | {name: _mean(precision[:, :, index, 0]) for index, name in enumerate(names)},
    }
    curves = {name: precision[:, :, index, 0] for index, name in enumerate(names) if precision[0, 0, index, 0] > -1}
    return Scores(metrics, cap, dict(zip(names, counts.tolist())), curves, thresholds)


@paused_collector()
def _evaluate(annotations: Annotations, detections: Detections, cap: int) -> COCOeval:
    # pycocotools breaks ties between scores by image id, so our ids keep the order of the file's.
    ranks = np.argsort(sorted(range(len(annotations)), key=lambda index: id_order(annotations.image_id(index))))

    def index(**columns: np.ndarray) -> COCO:
        rows = enumerate(zip(*(column.tolist() for column in columns.values())), 1)
        coco = COCO()
        coco.dataset = {
            "images": [{"id": rank} for rank in range(len(annotations))],
            "categories": [{"id": position} for position in range(len(annotations.categories))],
            "annotations": [dict(zip(columns, row), id=number) for number, row in rows],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        truth = index(
            image_id=ranks[annotations.box_images()],
            category_id=annotations.box_categories,
            bbox=annotations.boxes,
            area=annotations.areas,
            iscrowd=annotations.crowds,
        )
        found = index(
            image_id=ranks[detections.images],
            category_id=detections.categories,
            bbox=detections.boxes,
            area=detections.boxes[:, 2:].prod(1),
            score=detections.scores,
        )
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.params.maxDets = [1, 10, cap]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _threshold_table(evaluation: COCOeval) -> np.ndarray:
    """What keeping the detections at or above each distinct score gives, from pycocotools' own matches."""
    cells = [cell for cell in evaluation.evalImgs if cell and cell["aRng"] == evaluation.params.areaRng[0]]
    objects = sum(int((cell["gtIgnore"] == 0).sum()) for cell in cells)
    counted = ~np.concatenate([cell["dtIgnore"][0] for cell in cells]).astype(bool)
    scores = np.concatenate([cell["dtScores"] for cell in cells])[counted]
    hits = np.concatenate([cell["dtMatches"][0] > 0 for cell in cells])[counted]
    levels, level_of, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    correct, kept = np.bincount(level_of, hits, len(levels)).cumsum(), sizes.cumsum()
    return np.stack([-levels, correct / kept, correct / max(objects, 1), 2 * correct / (kept + objects)], axis=1)


def _mean(values: np.ndarray) -> float | None:
    """pycocotools marks what has no boxes with -1."""
    return float(values[values > -1].mean()) if (values > -1).any() else None
