"""Rotated boxes for COCO's AP. A results file has them as the model gives them, and hotcoco in its own form."""

import math
from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.readers.rectangles import upright_box
from detector.portable.masks import Size


def are_labelled(split: Annotations) -> bool:
    return split.rotated_boxes is not None


def label(split: Annotations, box: int) -> list[float] | None:
    """If the split has rotated boxes, each of its objects has one."""
    return None if split.rotated_boxes is None else split.rotated_boxes[box].tolist()


def read(value: Any, split: Annotations, size: Size) -> dict[str, Any]:
    return {"rotated_box": _checked(value)}


def for_hotcoco(value: list[float]) -> dict[str, Any]:
    """Its angles are clockwise, in radians."""
    return {"obb": [*value[:4], -math.radians(value[4])]}


def box_around(value: Any) -> list[float]:
    return list(upright_box(_checked(value)))


def _checked(value: Any) -> Any:
    box = np.array(value, np.float64)
    if box.shape != (5,) or not np.isfinite(box).all() or (box[2:4] < 0).any():
        raise ValueError("a rotated box is five numbers: the centre, the width, the height and the degrees")
    return box.tolist()
