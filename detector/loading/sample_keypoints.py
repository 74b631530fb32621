"""How keypoints move and are batched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.portable.masks import Size


@dataclass(frozen=True)
class SampleKeypoints:
    """A `Geometry` of a sample."""

    points: np.ndarray  # [N, K, 3] x, y, and 0 where the point is not labelled
    flips: tuple[int, ...] | None  # the point that each becomes in a mirror. If unknown, images are only turned

    @staticmethod
    def concatenate(parts: Sequence["SampleKeypoints"]) -> "SampleKeypoints":
        return replace(parts[0], points=np.concatenate([part.points for part in parts]))

    def __getitem__(self, rows: np.ndarray) -> "SampleKeypoints":
        return replace(self, points=self.points[rows])

    def moved(self, matrix: np.ndarray) -> "SampleKeypoints":
        """Follow any affine map. One that mirrors also swaps left and right."""
        is_mirror = np.linalg.det(matrix) < 0
        points = self.points[:, list(self.flips)] if is_mirror and self.flips else self.points.copy()
        points[..., :2] = points[..., :2] @ matrix[:2, :2].T + matrix[:2, 2]
        return replace(self, points=points)

    def cropped(self, size: Size, boxes: np.ndarray, cut: np.ndarray) -> tuple["SampleKeypoints", np.ndarray]:
        """A point that is cut off is no longer labelled."""
        is_inside = np.all((self.points[..., :2] >= 0) & (self.points[..., :2] <= size[::-1]), 2, keepdims=True)
        return replace(self, points=self.points * is_inside), boxes

    def batched(self, boxes: np.ndarray) -> dict[str, np.ndarray]:
        return {"keypoints": self.points.astype(boxes.dtype)}
