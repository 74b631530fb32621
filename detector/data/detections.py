"""An image's detections, from the model to the scores and the writers. It needs no PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

PER_OBJECT_FIELDS = ("boxes", "scores", "labels")  # named as in the model's result


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray  # [N, 4] x1, y1, x2, y2
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N] from 1
    extra: Mapping[str, Any] = field(default_factory=dict)  # whatever else a user's own model returned, untouched

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        columns = [part.columns() for part in parts]
        joined: dict[str, Any] = {name: np.concatenate([one[name] for one in columns]) for name in columns[0]}
        return Detections(**joined)

    def __len__(self) -> int:
        return len(self.scores)

    def columns(self) -> dict[str, Any]:
        """Return the fields that hold one entry for each object, by name."""
        return {name: getattr(self, name) for name in PER_OBJECT_FIELDS}

    def select(self, rows: np.ndarray | slice) -> "Detections":
        return Detections(**{name: column[rows] for name, column in self.columns().items()})

    def at_least(self, score: float) -> "Detections":
        return self.select(self.scores >= score)

    def scaled(self, factor: float) -> "Detections":
        """Return them for the image enlarged by `factor`."""
        return replace(self, boxes=self.boxes * factor)

    def placed_in(self, window: tuple[int, int, int, int], size: tuple[int, int]) -> "Detections":
        """Map them to the whole image from its `window`, x1, y1, x2, y2, which was resized to that height and width."""
        x1, y1, x2, y2 = window
        corner, extent, resized = np.array([(x1, y1) * 2, (x2 - x1, y2 - y1) * 2, size[::-1] * 2], self.boxes.dtype)
        return replace(self, boxes=np.minimum(self.boxes * (extent / resized), extent) + corner)

    def coco_boxes(self) -> np.ndarray:
        """Return x, y, width and height, rounded as they are written, so that a file scores what the model did."""
        boxes = self.boxes.astype(np.float64)
        return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1).round(3)
