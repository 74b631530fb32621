"""A whole split's detections as a table: from the model or from a COCO results file, and back into one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.parsing import naming_unreadable_paths, read_json
from detector.datasets.problems import Problems
from detector.datasets.readers.coco_records import Records
from detector.portable.detections import Detections
from detector.runtime.log import log
from detector.scoring.geometries import GEOMETRIES, Fields
from detector.scoring.result_ids import LEFT_OUT, categories_of, images_of


@dataclass(frozen=True)
class Results:
    """Flat arrays, as `Annotations` holds the truth. D counts the detections of all images."""

    images: np.ndarray  # [D] index into the split
    categories: np.ndarray  # [D] index into its categories
    boxes: np.ndarray  # [D, 4] float64 x, y, width, height
    scores: np.ndarray  # [D]
    fields: np.ndarray | None = None  # [D] a dict of each one's further columns, as a results file holds them
    areas: np.ndarray | None = None  # [D] what makes each small, medium or large, if that is not its box

    @staticmethod
    def of(per_image: Sequence[Detections], annotations: Annotations) -> "Results":
        """Join the detections of all the split's images. Classes that the split lacks and NaNs are left out."""
        found = Detections.concatenate([Detections(one.boxes, one.scores, one.labels) for one in per_image])
        images = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
        positions = {category.id: index for index, category in enumerate(annotations.categories)}
        category_of_class = np.array([-1 if id is None else positions[id] for id in annotations.category_ids])
        categories = category_of_class[found.labels - 1]
        keep = np.isfinite(found.boxes).all(1) & np.isfinite(found.scores) & (categories >= 0)
        fields = np.array([row for one in per_image for row in one.json_fields()], object)[keep]
        found = found.select(keep)
        return Results(images[keep], categories[keep], found.coco_boxes(), found.scores.astype(np.float64), fields)

    def select(self, rows: np.ndarray) -> "Results":
        return Results(**{name: column[rows] for name, column in vars(self).items() if column is not None})

    def fields_of(self, row: int) -> Fields:
        return {} if self.fields is None else self.fields[row]

    def all_have(self, key: str) -> bool:
        return all(key in self.fields_of(row) for row in range(len(self.scores)))

    def rows(self, annotations: Annotations) -> list[dict[str, Any]]:
        """Return the rows of a COCO results file, with the split's own ids."""
        columns = (column.tolist() for column in (self.images, self.categories, self.boxes, self.scores))
        return [
            self.fields_of(row)
            | {"image_id": annotations.image_id(image), "category_id": annotations.categories[category].id}
            | {"bbox": box, "score": score}
            for row, (image, category, box, score) in enumerate(zip(*columns))
        ]


def open_results(path: Path) -> Records:
    with naming_unreadable_paths():
        content = read_json(path.expanduser(), encoding=None)
    if isinstance(content, dict):  # some tools write their detections as an annotation file
        content = content.get("annotations", content)
    return Records(path, "results", content, Problems())


def read_results(results: Records, annotations: Annotations, numbering: str = "auto") -> Results:
    """Check a user's results file against the annotations."""
    scores = results.numbers("score")
    if np.isnan(scores).any():
        raise results.error(int(np.isnan(scores).argmax()), "needs a score that is a number.")
    _add_missing_boxes(results)
    boxes = results.boxes()
    if (backwards := boxes[:, 2:].min(1) < 0).any():  # pycocotools would not count these as false
        raise results.error(int(backwards.argmax()), "has a negative size. A bbox is [x, y, width, height].")
    images = images_of(results, annotations)
    categories = categories_of(results, annotations, images, boxes, numbering)
    kept = np.flatnonzero((images != LEFT_OUT) & (categories != LEFT_OUT))
    fields, areas = _read_geometries(results, annotations, images, kept), None
    if results.rows and not results.rows[0].get("bbox"):  # only then does pycocotools go by the outlines
        areas = np.array([own.get("area", area) for own, area in zip(fields, boxes[:, 2:].prod(1))])
    for line in results.problems.lines("detections"):
        log.info(line)
    return Results(images, categories, boxes, scores, fields, areas).select(kept)


def _add_missing_boxes(results: Records) -> None:
    """COCO's results for keypoints have none. A row with a segmentation gets the box around that instead."""
    for row in results.rows:
        if not row.get("bbox") and "segmentation" not in row:
            for geometry in GEOMETRIES:
                with suppress(ValueError, TypeError, KeyError, OverflowError):  # the row is then named as lacking a box
                    row.update({"bbox": geometry.box_around(row[geometry.key])} if geometry.box_around else {})


def _read_geometries(results: Records, split: Annotations, images: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return each row's fields. A kind of geometry that is unusable in a kept row is left out of all, with a note."""
    fields = np.full(len(images), {}, object)
    for geometry in GEOMETRIES:
        values, extended = results.column(geometry.key), fields.copy()
        if not any(values) or not geometry.is_labelled(split):
            continue
        try:
            for row in kept.tolist():
                height, width = split.sizes[images[row]].tolist()
                extended[row] = fields[row] | geometry.read(values[row], split, (height, width))
            fields = extended
        except (ValueError, TypeError, KeyError, OverflowError):
            fault = f"{results.describe(row)} has no usable {geometry.key} for an image of {width}x{height}"
            results.problems.add(f"{geometry.name}s that cannot be read, so only the boxes are scored", fault)
    return fields
