"""What keypoints need to be scored as COCO does, and their error in pixels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.cocoeval import Params

from detector.config.model import COCO_KEYPOINTS
from detector.datasets.annotations import Annotations

_COCO_CAP = 20  # detections in an image and class
_COCO_SIGMAS = dict(zip(COCO_KEYPOINTS, Params("keypoints").kpt_oks_sigmas.tolist()))
_OTHER_SIGMA = 0.05


def are_labelled(split: Annotations) -> bool:
    return split.keypoints is not None and bool(split.keypoints.any())


def label(split: Annotations, box: int) -> list[float] | None:
    return None if split.keypoints is None or not split.keypoints[box].any() else split.keypoints[box].ravel().tolist()


def unlabelled(split: Annotations, box: int) -> dict[str, Any]:
    return {"keypoints": [0.0] * (3 * len(split.skeleton.names)), "num_keypoints": 0}


def for_hotcoco(values: list[float]) -> dict[str, Any]:
    return {"keypoints": values, "num_keypoints": sum(mark > 0 for mark in values[2::3])}


def read(values: Any, split: Annotations, size: object) -> dict[str, Any]:
    points = _points(values)
    if len(points) != len(split.skeleton.names):
        raise ValueError("it has another number of points")
    return {"keypoints": points.ravel().tolist()}


def box_around(values: Any) -> list[float]:
    """Return the box that pycocotools gives a result without one."""
    points = _points(values)[:, :2]
    return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]


def settings(split: Annotations) -> dict[str, Any]:
    """The sigmas are those given, or else COCO's for its own 17 points and for 17 without names."""
    names = [re.sub(r"[^a-z]+", "_", name.lower()) for name in split.skeleton.names]
    if sorted(names) == sorted(COCO_KEYPOINTS):
        usual = [_COCO_SIGMAS[name] for name in names]
    elif len(names) == len(COCO_KEYPOINTS) and len(set(names)) == 1:  # they differ only by a number
        usual = list(_COCO_SIGMAS.values())
    else:
        usual = [_OTHER_SIGMA] * len(names)
    return {"kpt_oks_sigmas": list(split.skeleton.sigmas or usual)}


def cap(split: Annotations, cap_of_boxes: int) -> int:
    """COCO's own, unless an image has more objects of a class to find than that."""
    counted = split.objects["keypoints"].any((1, 2)) & ~split.crowds
    groups = (split.box_images() * len(split.categories) + split.box_categories)[counted]
    return _COCO_CAP if np.unique(groups, return_counts=True)[1].max(initial=0) <= _COCO_CAP else cap_of_boxes


def median_error(split: Annotations, boxes: np.ndarray, found: Sequence[list[float]]) -> dict[str, Any]:
    truth = split.objects["keypoints"][boxes]
    errors = np.linalg.norm((np.reshape(found, truth.shape) - truth)[..., :2], axis=2)[truth[..., 2] > 0]
    return {"median_error": float(np.median(errors)) if len(errors) else None}


def _points(values: Any) -> np.ndarray:
    points = np.array(values, np.float64).reshape(-1, 3)
    if not len(points) or not np.isfinite(points).all():
        raise ValueError("a point is not finite")
    return points
