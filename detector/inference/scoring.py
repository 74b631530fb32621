"""COCO's metrics through pycocotools, which is handed ids of our own so that a file's ids cannot change its score."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detector.data.annotations import Annotations, Id, clean_name
from detector.data.formats.coco import Records
from detector.data.formats.parsing import id_key, id_order, naming_unreadable_paths, paused_collector, read_json
from detector.data.problems import Problems
from detector.errors import UserError

COCO_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]  # as metrics.json holds them
    max_detections: int  # per image and class; AR100 is the recall at this cap
    box_counts: dict[str, int]  # per class, without crowds
    curves: dict[str, np.ndarray]  # per class with boxes, the precision [10 IoU thresholds, 101 recalls]
    thresholds: np.ndarray  # [T, 4] score threshold, precision, recall and F1 over all classes, at IoU 0.5


def to_results(
    annotations: Annotations, index: int, boxes_xyxy: np.ndarray, scores: np.ndarray, labels: np.ndarray
) -> list[dict]:
    """One image's detections as COCO results. Classes that the file lacks and what is not finite are left out."""
    boxes = np.asarray(boxes_xyxy, np.float64).reshape(-1, 4)
    finite = np.isfinite(boxes).all(1) & np.isfinite(scores)
    xywh = np.concatenate([boxes[finite, :2], boxes[finite, 2:] - boxes[finite, :2]], axis=1).round(3)
    image_id, category_ids = annotations.image_id(index), (None, *annotations.category_ids)
    return [
        {"image_id": image_id, "category_id": category_ids[label], "bbox": box, "score": value}
        for box, value, label in zip(xywh.tolist(), scores[finite].tolist(), labels[finite].tolist())
        if category_ids[label] is not None
    ]


def read_results(path: str | Path, annotations: Annotations) -> list[dict]:
    """A user's results file, checked against the annotations and with their spelling of the ids."""
    with naming_unreadable_paths():
        content = read_json(Path(path).expanduser(), encoding=None)
    if isinstance(content, dict):  # some tools write their detections as an annotation file
        content = content.get("annotations", content)
    records = Records(Path(path), "results", content, Problems())
    images, categories, boxes, scores = _columns(records, annotations)
    if (backwards := boxes[:, 2:].min(1) < 0).any():  # pycocotools would not count these as false
        raise records.error(int(backwards.argmax()), "has a negative size. A bbox is [x, y, width, height].")
    return [
        {"image_id": annotations.image_id(image), "category_id": annotations.categories[category].id}
        | {"bbox": box, "score": value}
        for image, category, box, value in zip(images, categories, boxes.tolist(), scores.tolist())
    ]


def score(annotations: Annotations, results: list[dict], max_detections: int = COCO_MAX_DETECTIONS) -> Scores:
    """Score against the boxes as the file gives them, unclipped. The cap never falls below COCO's 100."""
    if not annotations.labelled:
        raise UserError(f"data.val: {annotations.source} has no boxes to score against.\nName a labelled split.")
    cap = max(max_detections, COCO_MAX_DETECTIONS)
    evaluation = _evaluate(annotations, results, cap)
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


def _columns(results: Records, annotations: Annotations) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each result's image index, category index, box and score."""
    images = _positions([[annotations.image_id(index)] for index in range(len(annotations))])
    categories = _positions([[category.id, *category.merged_ids] for category in annotations.categories])
    scores = results.numbers("score")
    if np.isnan(scores).any():
        raise results.error(int(np.isnan(scores).argmax()), "needs a score that is a number.")
    return (
        results.lookup("image_id", images, f"the images of {annotations.source}"),
        results.lookup("category_id", categories, f"the categories of {annotations.source}"),
        results.boxes(),
        scores,
    )


def _positions(spellings: Sequence[Sequence[Id]]) -> dict[Id, int]:
    return {key: index for index, ids in enumerate(spellings) for key in map(id_key, ids) if key is not None}


@paused_collector()
def _evaluate(annotations: Annotations, results: list[dict], cap: int) -> COCOeval:
    # pycocotools breaks ties between scores by image id, so our ids keep the order of the file's.
    ranks = np.argsort(sorted(range(len(annotations)), key=lambda index: id_order(annotations.image_id(index))))
    images, categories, boxes, scores = _columns(
        Records(Path("detections"), "results", results, Problems()), annotations
    )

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
            image_id=ranks[images], category_id=categories, bbox=boxes, area=boxes[:, 2:].prod(1), score=scores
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
