"""How rotated boxes move and are batched."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detector.portable.masks import Size
from detector.portable.rotated import RADIANS, mapped_boxes, rotated_corners


@dataclass(frozen=True)
class SampleRotatedBoxes:
    """A `Geometry` of a sample."""

    boxes: np.ndarray  # [N, 5]

    @staticmethod
    def concatenate(parts: Sequence["SampleRotatedBoxes"]) -> "SampleRotatedBoxes":
        return SampleRotatedBoxes(np.concatenate([part.boxes for part in parts]))

    def __getitem__(self, rows: np.ndarray) -> "SampleRotatedBoxes":
        return SampleRotatedBoxes(self.boxes[rows])

    def moved(self, matrix: np.ndarray) -> "SampleRotatedBoxes":
        return SampleRotatedBoxes(mapped_boxes(self.boxes, matrix[0], matrix[1]))

    def cropped(self, size: Size, boxes: np.ndarray, cut: np.ndarray) -> tuple["SampleRotatedBoxes", np.ndarray]:
        """Shrink each that was cut to what shows of it, at its own angle, and its upright box to that too."""
        rows = np.flatnonzero(cut & (boxes[:, 2:] > boxes[:, :2]).all(1))
        if not len(rows):
            return self, boxes
        rotated, boxes, chosen = self.boxes.copy(), boxes.copy(), self.boxes[rows]
        # As complex numbers. A box's own frame has its centre at 0 and its width along x.
        centres, to_own = chosen[:, :1] + 1j * chosen[:, 1:2], np.exp(1j * RADIANS * chosen[:, 4:])
        image_half, halves = complex(*size[::-1]) / 2, (chosen[:, 2:3] + 1j * chosen[:, 3:4]) / 2
        corners = rotated_corners(chosen) @ np.array([1, 1j])
        image_corners = np.array([0, size[1], 2 * image_half, 1j * size[0]])
        # What they share has its corners where the edges of each end within the other.
        own_edges = _edges_within(corners - image_half, np.array(image_half)) + image_half
        image_edges = _edges_within((image_corners - centres) * to_own, halves) / to_own + centres
        points = np.concatenate([own_edges, image_edges], 1)
        shows = np.isfinite(points).any(1)

        first, last = (np.nan_to_num(bound) for bound in _bounds(points))
        limits = np.tile(boxes[rows, :2], 2), np.tile(boxes[rows, 2:], 2)
        boxes[rows] = np.column_stack([first.real, first.imag, last.real, last.imag]).clip(*limits)
        first, last = _bounds((points - centres) * to_own)
        middle, sides = (first + last) / 2 / to_own[:, 0] + centres[:, 0], last - first
        rotated[rows[shows], :4] = np.column_stack([middle.real, middle.imag, sides.real, sides.imag])[shows]
        return SampleRotatedBoxes(rotated), boxes

    def batched(self, boxes: np.ndarray) -> dict[str, np.ndarray]:
        return {"rotated_boxes": self.boxes.astype(boxes.dtype)}


def _edges_within(corners: np.ndarray, half: np.ndarray) -> np.ndarray:
    """Clip the edges between corners [N, 4] to a box from -`half` to `half`. Return their ends [N, 8], or NaN."""
    steps, enters, leaves = np.roll(corners, -1, 1) - corners, 0.0, 1.0
    for part in (np.real, np.imag):
        step = np.where(part(steps) == 0, 1e-30, part(steps))
        low, high = (-part(half) - part(corners)) / step, (part(half) - part(corners)) / step
        enters, leaves = np.maximum(enters, np.minimum(low, high)), np.minimum(leaves, np.maximum(low, high))
    ends = [np.where(enters <= leaves, corners + share * steps, complex(np.nan, np.nan)) for share in (enters, leaves)]
    return np.concatenate(ends, 1)


def _bounds(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the top left and the bottom right [N] of points [N, P], but for those that are NaN."""
    first, last = (bound.reduce(points.real, 1) + 1j * bound.reduce(points.imag, 1) for bound in (np.fmin, np.fmax))
    return first, last
