"""Rotated boxes: centre x and y, width, height and degrees anticlockwise on the screen, as torchvision's CXCYWHR."""

import math
from collections.abc import Sequence

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.segmentations import Segmentation
from detector.portable.masks import Masks
from detector.portable.rotated import rotated_corners

Box = Sequence[float]  # x, y, width, height
Rotated = tuple[float, float, float, float, float]

UNKNOWN: Rotated = (math.nan,) * 5  # what a reader gives for an object that is not drawn as a rotated box


def turned(box: Box, clockwise: float) -> Rotated:
    """Turn a box about its centre by so many degrees, in the direction that all labelling tools count."""
    x, y, width, height = box
    return x + width / 2, y + height / 2, abs(width), abs(height), (90 - clockwise) % 180 - 90


def upright_box(rotated: Rotated, ellipse: bool = False) -> Box:
    """Return the box around a rotated box, or around the ellipse within it."""
    x, y, width, height, degrees = rotated
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    parts = (width * cos, height * sin), (width * sin, height * cos)
    width, height = (math.hypot(*pair) if ellipse else sum(pair) for pair in parts)
    return x - width / 2, y - height / 2, width, height


def rectangle(rotated: Rotated) -> list[list[float]]:
    """Return its outline."""
    return [rotated_corners(np.array(rotated, float)).ravel().tolist()]


def with_rotated_boxes(annotations: Annotations) -> Annotations:
    """Give each object that has no rotated box the tightest around its verified outline, or else its upright box."""
    boxes, outlines = annotations.boxes, annotations.segmentations
    given = annotations.objects.get("rotated_boxes", np.full((len(boxes), 5), np.nan))
    upright = np.concatenate([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:], np.zeros((len(boxes), 1))], 1)
    rotated = np.where(np.isnan(given), upright, given)
    for row in np.flatnonzero(np.isnan(given[:, 0]) & outlines.present).tolist() if outlines else ():
        if outlines and len(points := _outline_points(outlines.get(row) or [])):
            rotated[row] = tightest(points)
    return annotations.with_columns(rotated_boxes=rotated)


def tightest(points: np.ndarray) -> Rotated:
    """Return the rectangle of least area around the points [P, 2], turned by at most 45 degrees. Upright wins a tie."""
    hull = _convex_hull(points)
    edges = np.angle(np.roll(hull, -1) - hull) % math.tau
    order, quarter = edges.argsort(), math.pi / 2
    angles = np.append(0, (edges + quarter / 2) % quarter - quarter / 2)  # the best lies along an edge
    normals = angles[:, None] + quarter * np.arange(4)
    # The farthest corner in a direction is where the hull's edges begin to lead back.
    farthest = hull[order[edges[order].searchsorted((normals + quarter) % math.tau) % len(hull)]]
    right, down, left, up = (farthest * np.exp(-1j * normals)).real.T
    areas = (right + left) * (down + up)
    best = (areas <= areas.min() + 1e-6).argmax()
    centre = complex((right - left)[best], (down - up)[best]) / 2 * np.exp(1j * angles[best])
    return centre.real, centre.imag, (right + left)[best], (down + up)[best], 0 - math.degrees(angles[best])


def _outline_points(outline: Segmentation) -> np.ndarray:
    """Return the polygons' points, or the corners of a mask's runs of pixels [P, 2]."""
    if isinstance(outline, list):
        return np.concatenate(outline).reshape(-1, 2)
    runs = Masks.from_rle([outline], outline["size"]).runs
    ends = np.concatenate([runs[:, :2], runs[:, ::2]])
    return np.concatenate([ends, ends + np.array([1, 0])])


def _convex_hull(points: np.ndarray) -> np.ndarray:
    """Return the hull's corners as complex numbers, by Andrew's monotone chain."""
    ordered = np.unique(points[:, 0] + 1j * points[:, 1]).tolist()
    hull: list[complex] = []
    for side in (ordered, ordered[::-1]):
        chain: list[complex] = []
        for point in side:
            while len(chain) > 1 and ((chain[-1] - chain[-2]).conjugate() * (point - chain[-2])).imag <= 0:
                chain.pop()
            chain.append(point)
        hull += chain[:-1]
    return np.array(hull or ordered)
