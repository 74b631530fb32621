"""A whole split's detections as a table: from the model or from a COCO results file, and back into one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.parsing import naming_unreadable_paths, read_json
from detector.datasets.problems import Problems
from detector.datasets.readers.coco import Records
from detector.portable.detections import Detections
from detector.runtime.log import log
from detector.scoring.result_ids import LEFT_OUT, categories_of, images_of
from detector.scoring.result_masks import masks_of


@dataclass(frozen=True)
class Results:
    """Flat arrays, as `Annotations` holds the truth. D counts the detections of all images."""

    images: np.ndarray  # [D] index into the split
    categories: np.ndarray  # [D] index into its categories
    boxes: np.ndarray  # [D, 4] float64 x, y, width, height
    scores: np.ndarray  # [D]
    masks: np.ndarray | None = None  # [D] dicts of a row's `segmentation`, as compressed RLE, and its `area`
    sized_by_masks: bool = False  # small, medium or large: pycocotools goes by the boxes, unless a file has none

    @staticmethod
    def of(per_image: Sequence[Detections], annotations: Annotations) -> "Results":
        """Join the detections of all the split's images. Classes that the split lacks and NaNs are left out."""
        found = Detections.concatenate([replace(one, masks=None) for one in per_image])
        images = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
        positions = {category.id: index for index, category in enumerate(annotations.categories)}
        category_of_class = np.array([-1 if id is None else positions[id] for id in annotations.category_ids])
        categories = category_of_class[found.labels - 1]
        keep = np.isfinite(found.boxes).all(1) & np.isfinite(found.scores) & (categories >= 0)
        found, masks = found.select(keep), None
        if per_image[0].masks is not None:
            masks = np.array([fields for one in per_image for fields in one.mask_fields()], object)[keep]
        return Results(images[keep], categories[keep], found.coco_boxes(), found.scores.astype(np.float64), masks)

    def select(self, rows: np.ndarray) -> "Results":
        columns = {name: column[rows] for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        return replace(self, **columns)

    def rows(self, annotations: Annotations) -> list[dict[str, Any]]:
        """Return the rows of a COCO results file, with the split's own ids."""
        columns = (column.tolist() for column in (self.images, self.categories, self.boxes, self.scores))
        masks: Any = [{}] * len(self.scores) if self.masks is None else self.masks
        return [
            {"image_id": annotations.image_id(image), "category_id": annotations.categories[category].id}
            | {"bbox": box, "score": score, **mask}
            for image, category, box, score, mask in zip(*columns, masks)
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
    keep = (images != LEFT_OUT) & (categories != LEFT_OUT)
    masks = masks_of(results, annotations, images, keep)
    for line in results.problems.lines("detections"):
        log.info(line)
    sized_by_masks = bool(results.rows) and not results.rows[0].get("bbox")
    return Results(images, categories, boxes, scores, masks, sized_by_masks).select(keep)
