"""How masks, keypoints and rotated boxes are written as labels, in the forms that labelling tools open."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from detector.config.model import ModelConfig
from detector.portable.contours import joined
from detector.portable.masks import Masks, Size
from detector.portable.rotated import rotated_corners
from detector.reports.shape_pictures import SURE_POINT

Fields = dict[str, Any]


class Written(NamedTuple):
    """The functions take a column, its boxes [N, 4] as x, y, width and height, and the image's size."""

    coco: Callable[[Any, np.ndarray, Size], list[Fields]]  # what each annotation gains
    yolo: Callable[[Any, np.ndarray, Size], list[np.ndarray]]  # each row's numbers after the class
    voc: Callable[[Any], list[Fields]] | None = None  # the elements that each <object> gains


def yolo_boxes(boxes: np.ndarray, size: Size) -> np.ndarray:
    return np.concatenate([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]], 1) / np.tile(size[::-1], 2)


def _coco_masks(masks: Masks, boxes: np.ndarray, size: Size) -> list[Fields]:
    """Write polygons, since COCO keeps RLE for crowds. An empty mask leaves the box and its area."""
    return [
        {"segmentation": [part.ravel().tolist() for part in parts]} | ({"area": area} if area else {})
        for parts, area in zip(masks.polygons(), masks.areas().tolist())
    ]


def _yolo_masks(masks: Masks, boxes: np.ndarray, size: Size) -> list[np.ndarray]:
    """Write an empty mask as its box's corners, since a file must not mix boxes with polygons."""
    corners = boxes[:, None, :2] + boxes[:, None, 2:] * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    return [((joined(parts) if parts else box) / size[::-1]).ravel() for parts, box in zip(masks.polygons(), corners)]


def _marked(keypoints: np.ndarray, size: Size) -> np.ndarray:
    """Put visible (2) or unlabelled (0) in place of the scores. An unsure point keeps its place, to be corrected."""
    places = np.nan_to_num(keypoints[..., :2].astype(float)).clip(0, size[::-1]).round(3)
    return np.concatenate([places, 2 * (keypoints[..., 2:] >= SURE_POINT)], -1)


def _coco_keypoints(keypoints: np.ndarray, boxes: np.ndarray, size: Size) -> list[Fields]:
    return [
        {
            "keypoints": [number for x, y, mark in points for number in (x, y, int(mark))],
            "num_keypoints": sum(mark > 0 for _, _, mark in points),
        }
        for points in _marked(keypoints, size).tolist()
    ]


def _yolo_keypoints(keypoints: np.ndarray, boxes: np.ndarray, size: Size) -> list[np.ndarray]:
    fractions = _marked(keypoints, size) / (*size[::-1], 1)
    return [np.append(box, points) for box, points in zip(yolo_boxes(boxes, size), fractions)]


def _coco_rotated(rotated: np.ndarray, boxes: np.ndarray, size: Size) -> list[Fields]:
    rotated = rotated.astype(float)
    return [
        {"segmentation": [corners.ravel().tolist()], "area": round(width * height, 3)}
        for corners, (width, height) in zip(rotated_corners(rotated).round(3), rotated[:, 2:4].tolist())
    ]


def _yolo_rotated(rotated: np.ndarray, boxes: np.ndarray, size: Size) -> list[np.ndarray]:
    """Corners past the image's edge stay there, since clipping them would leave no rectangle."""
    return [corners.ravel() for corners in rotated_corners(rotated.astype(float)) / size[::-1]]


def _voc_rotated(rotated: np.ndarray) -> list[Fields]:
    """Write roLabelImg's elements. Its angle is clockwise, from 0 to pi."""
    return [
        {"type": "robndbox", "robndbox": {"cx": x, "cy": y, "w": w, "h": h, "angle": math.radians(-degrees % 180)}}
        for x, y, w, h, degrees in rotated.astype(float).round(3).tolist()
    ]


# By the column's name. Where a format has room for only one, as YOLO's rows and COCO's segmentation do, the first wins.
WRITTEN = {
    "keypoints": Written(_coco_keypoints, _yolo_keypoints),
    "masks": Written(_coco_masks, _yolo_masks),
    "rotated_boxes": Written(_coco_rotated, _yolo_rotated, _voc_rotated),
}


def set_fields(format: str, columns: Mapping[str, Any], model: ModelConfig | None) -> Fields:
    """Return what the whole set says of its keypoints: in each COCO category, or in YOLO's index."""
    if "keypoints" not in columns or format == "voc":
        return {}
    count = columns["keypoints"].shape[1]
    names, flips, sigmas = [str(number + 1) for number in range(count)], list[int](), list[float]()
    if model and model.keypoints:
        names, flips, sigmas = list(model.point_names), list(model.keypoint_flips), list(model.keypoint_sigmas)
    if format == "coco":
        fields = {"keypoints": names, "flip_idx": flips, "sigmas": sigmas}
    else:
        fields = {"kpt_shape": [count, 3], "kpt_names": names, "flip_idx": flips, "kpt_oks_sigmas": sigmas}
    return {key: value for key, value in fields.items() if value} | ({"skeleton": []} if format == "coco" else {})
