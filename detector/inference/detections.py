"""A split's detections: from the model or from a COCO results file, and back into one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from detector.data.annotations import Annotations
from detector.data.formats.coco import Records
from detector.data.formats.parsing import naming_unreadable_paths, read_json
from detector.data.problems import Problems
from detector.inference.result_ids import LEFT_OUT, categories_of, images_of
from detector.runtime.log import log


@dataclass(frozen=True)
class Detections:
    """In flat arrays, as `Annotations` holds the truth. D counts the detections of all images."""

    images: np.ndarray  # [D] index into the split
    categories: np.ndarray  # [D] index into its categories
    boxes: np.ndarray  # [D, 4] float64 x, y, width, height
    scores: np.ndarray  # [D]

    @staticmethod
    def of(found: Sequence[Mapping[str, Any]], annotations: Annotations) -> "Detections":
        """From the model's result for each image. Classes that the split lacks and NaNs are left out."""
        boxes, scores, labels = (np.concatenate([one[key] for one in found]) for key in ("boxes", "scores", "labels"))
        images = np.repeat(np.arange(len(found)), [len(one["labels"]) for one in found])
        positions = {category.id: index for index, category in enumerate(annotations.categories)}
        categories = np.array([-1 if id is None else positions[id] for id in annotations.category_ids])[labels - 1]
        keep = np.isfinite(boxes).all(1) & np.isfinite(scores) & (categories >= 0)
        return Detections(images[keep], categories[keep], coco_boxes(boxes[keep]), scores[keep].astype(np.float64))

    def select(self, rows: np.ndarray) -> "Detections":
        return Detections(self.images[rows], self.categories[rows], self.boxes[rows], self.scores[rows])

    def rows(self, annotations: Annotations) -> list[dict[str, Any]]:
        """As a COCO results file holds them, with the split's own ids."""
        columns = (column.tolist() for column in (self.images, self.categories, self.boxes, self.scores))
        return [
            {"image_id": annotations.image_id(image), "category_id": annotations.categories[category].id}
            | {"bbox": box, "score": score}
            for image, category, box, score in zip(*columns)
        ]


def coco_boxes(corners: np.ndarray | Tensor) -> np.ndarray:
    """x, y, width and height, rounded as they are written, so that a file scores what the model did."""
    boxes = np.asarray(corners).astype(np.float64)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1).round(3)


def read_results(path: Path, annotations: Annotations, numbering: str = "auto") -> Detections:
    """A user's results file, checked against the annotations."""
    with naming_unreadable_paths():
        content = read_json(path.expanduser(), encoding=None)
    if isinstance(content, dict):  # some tools write their detections as an annotation file
        content = content.get("annotations", content)
    results = Records(path, "results", content, Problems())
    scores = results.numbers("score")
    if np.isnan(scores).any():
        raise results.error(int(np.isnan(scores).argmax()), "needs a score that is a number.")
    boxes = results.boxes()
    if (backwards := boxes[:, 2:].min(1) < 0).any():  # pycocotools would not count these as false
        raise results.error(int(backwards.argmax()), "has a negative size. A bbox is [x, y, width, height].")
    images = images_of(results, annotations)
    categories = categories_of(results, annotations, images, boxes, numbering)
    for line in results.problems.lines("detections"):
        log.info(line)
    keep = (images != LEFT_OUT) & (categories != LEFT_OUT)
    return Detections(images, categories, boxes, scores).select(keep)
