"""The shapes of labelling tools as outlines. `verify_masks` checks these, once the images' sizes are known."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from detector.datasets.parsing import to_number
from detector.datasets.segmentations import Segmentation
from detector.portable.masks import Masks

BROKEN_NOTE = "broken polygons and masks, whose objects keep only their box"
_ELLIPSE_POINTS = 96


def polygon(points: Iterable[Sequence[object]]) -> list[list[float]]:
    """Return the outline through these pairs of x and y."""
    return [[to_number(value) for x, y in points for value in (x, y)]]


def ellipse(x: float, y: float, rx: float, ry: float, degrees: float = 0) -> list[list[float]]:
    """Return the outline of an ellipse around x and y, turned clockwise."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    points = (rx * np.cos(angles) + 1j * ry * np.sin(angles)) * np.exp(1j * math.radians(degrees))
    return [np.stack([x + points.real, y + points.imag], axis=1).round(3).ravel().tolist()]


def patch(bitmap: np.ndarray, left: float, top: float) -> Segmentation:
    """Return the outline of a bitmap [h, w] whose top left lies there: its own RLE, with that `corner`."""
    return {**Masks.from_dense(bitmap[None]).rle()[0], "corner": [round(left), round(top)]}
