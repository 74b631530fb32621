"""How each kind of geometry beside the box is scored. One more entry in GEOMETRIES gets its metrics and its tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.objects import corners
from detector.portable.masks import Masks, Size, polygons_to_rle

Fields = dict[str, Any]  # of one object, named as in a COCO file


@dataclass(frozen=True)
class ScoredGeometry:
    name: str  # its metrics are NAME_AP and so on
    key: str  # of a row in a results file
    iou_type: str  # hotcoco's
    is_labelled: Callable[[Annotations], bool]  # whether any object of a split has one
    label: Callable[[Annotations, int], Any]  # what a COCO file has under `key` for the box of that index, or None
    fill: Callable[[list[float], Size], Any]  # the same for an object that has only this box, and so does not count
    read: Callable[[Any, Size], Fields]  # from what a user's row has under `key`. It raises if that is unusable

    def truth(self, split: Annotations, box: int, size: Size) -> Fields:
        if value := self.label(split, box):
            return {self.key: value}
        return {self.key: self.fill(split.boxes[box].tolist(), size), "iscrowd": True}


def _filled_box(box: list[float], size: Size) -> Fields:
    x1, y1, x2, y2 = corners(np.array([box]))[0].clip(0, size[::-1] * 2).tolist()
    return polygons_to_rle([[x1, y1, x2, y1, x2, y2, x1, y2]], size)


def _read_mask(segmentation: Any, size: Size) -> Fields:
    if isinstance(segmentation, dict):
        mask = Masks.from_rle([segmentation], size)
    else:
        polygons = [np.array(part, np.float64).reshape(-1, 2) for part in segmentation]
        # pycocotools takes time and memory for every pixel of an outline, even outside the image.
        if not all((np.abs(polygon) <= 10 * max(size)).all() for polygon in polygons):
            raise ValueError("a point is not finite, or far outside the image")
        mask = Masks.from_polygons([[polygon.ravel().tolist() for polygon in polygons]], size)
    return {"segmentation": mask.rle()[0], "area": int(mask.areas()[0])}


def _has_masks(split: Annotations) -> bool:
    return split.segmentations is not None and bool(split.segmentations.present.any())


GEOMETRIES = [ScoredGeometry("mask", "segmentation", "segm", _has_masks, Annotations.rle, _filled_box, _read_mask)]
