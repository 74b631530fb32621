"""How each kind of geometry beside the box is scored. One more entry in GEOMETRIES gets its metrics and its tables.

The first of them that is scored chooses a run's best weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.objects import corners
from detector.portable.masks import Masks, Size, polygons_to_rle
from detector.scoring import keypoint_scores, rotated_scores

Fields = dict[str, Any]  # of one object, named as in a COCO file


@dataclass(frozen=True)
class ScoredGeometry:
    name: str  # its metrics are NAME_AP and so on
    model_key: str  # that asks for it
    key: str  # of a row in a results file
    iou_type: str  # hotcoco's
    is_labelled: Callable[[Annotations], bool]  # whether any object of a split has one
    label: Callable[[Annotations, int], Any]  # what a COCO file has under `key` for the box of that index, or None
    fill: Callable[[Annotations, int], Fields]  # for an object that has only a box: fields that keep it from counting
    read: Callable[[Any, Annotations, Size], Fields]  # from what a user's row has under `key`. Raises if it is unusable
    converted: Callable[[Any], Fields] | None = None  # hotcoco's fields for such a value, if they are not just `key`
    box_around: Callable[[Any], list[float]] | None = None  # for a user's row that has such a value and no box
    settings: Callable[[Annotations], Fields] = lambda split: {}  # further `Params` of hotcoco's
    cap: Callable[[Annotations, int], int] = lambda split, cap: cap  # of detections in an image and class
    # Metrics of its own, from the true boxes that were found and what their detections have under `key`.
    figures: Callable[[Annotations, np.ndarray, Sequence[Any]], Fields] = lambda split, boxes, values: {}

    def for_hotcoco(self, value: Any) -> Fields:
        return self.converted(value) if self.converted else {self.key: value}

    def truth(self, split: Annotations, box: int) -> Fields:
        value = self.label(split, box)
        return self.for_hotcoco(value) if value else self.fill(split, box)


def labelled_fields(split: Annotations, box: int) -> Fields:
    """Return an object's geometries as a results file would hold them."""
    return {one.key: value for one in GEOMETRIES if (value := one.label(split, box))}


def _filled_box(split: Annotations, box: int) -> Fields:
    size = split.size(int(split.starts.searchsorted(box, "right")) - 1)
    x1, y1, x2, y2 = corners(split.boxes[[box]])[0].clip(0, size[::-1] * 2).tolist()
    return {"segmentation": polygons_to_rle([[x1, y1, x2, y1, x2, y2, x1, y2]], size), "iscrowd": True}


def _read_mask(segmentation: Any, split: Annotations, size: Size) -> Fields:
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


GEOMETRIES = [
    ScoredGeometry(
        name="keypoint",
        model_key="keypoints",
        key="keypoints",
        iou_type="keypoints",
        is_labelled=keypoint_scores.are_labelled,
        label=keypoint_scores.label,
        fill=keypoint_scores.unlabelled,
        read=keypoint_scores.read,
        converted=keypoint_scores.for_hotcoco,
        box_around=keypoint_scores.box_around,
        settings=keypoint_scores.settings,
        cap=keypoint_scores.cap,
        figures=keypoint_scores.median_error,
    ),
    ScoredGeometry(
        name="rotated",
        model_key="rotated",
        key="rotated_box",
        iou_type="obb",
        is_labelled=rotated_scores.are_labelled,
        label=rotated_scores.label,
        fill=lambda split, box: {},  # no object lacks one
        read=rotated_scores.read,
        converted=rotated_scores.for_hotcoco,
        box_around=rotated_scores.box_around,
    ),
    ScoredGeometry("mask", "masks", "segmentation", "segm", _has_masks, Annotations.rle, _filled_box, _read_mask),
]
