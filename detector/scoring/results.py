"""A whole split's detections as a table: from the model or from a COCO results file, and back into one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.annotations import Annotations
from detector.data.detections import Detections
from detector.data.formats.coco import Records
from detector.data.formats.parsing import naming_unreadable_paths, read_json
from detector.data.problems import Problems
from detector.runtime.log import log
from detector.scoring.result_ids import LEFT_OUT, categories_of, images_of


@dataclass(frozen=True)
class Results:
    """Flat arrays, as `Annotations` holds the truth. D counts the detections of all images."""

    images: np.ndarray  # [D] index into the split
    categories: np.ndarray  # [D] index into its categories
    boxes: np.ndarray  # [D, 4] float64 x, y, width, height
    scores: np.ndarray  # [D]

    @staticmethod
    def of(per_image: Sequence[Detections], annotations: Annotations) -> "Results":
        """Join the detections of all the split's images. Classes that the split lacks and NaNs are left out."""
        found = Detections.concatenate(per_image)
        images = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
        positions = {category.id: index for index, category in enumerate(annotations.categories)}
        category_of_class = np.array([-1 if id is None else positions[id] for id in annotations.category_ids])
        categories = category_of_class[found.labels - 1]
        keep = np.isfinite(found.boxes).all(1) & np.isfinite(found.scores) & (categories >= 0)
        found = found.select(keep)
        return Results(images[keep], categories[keep], found.coco_boxes(), found.scores.astype(np.float64))

    def select(self, rows: np.ndarray) -> "Results":
        return Results(self.images[rows], self.categories[rows], self.boxes[rows], self.scores[rows])

    def rows(self, annotations: Annotations) -> list[dict[str, Any]]:
        """Return the rows of a COCO results file, with the split's own ids."""
        columns = (column.tolist() for column in (self.images, self.categories, self.boxes, self.scores))
        return [
            {"image_id": annotations.image_id(image), "category_id": annotations.categories[category].id}
            | {"bbox": box, "score": score}
            for image, category, box, score in zip(*columns)
        ]


def read_results(path: Path, annotations: Annotations, numbering: str = "auto") -> Results:
    """Read a user's results file, and check it against the annotations."""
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
    return Results(images, categories, boxes, scores).select(keep)
