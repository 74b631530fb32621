"""An image's detections, from the model to the scores and the writers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .masks import Masks, Size
from .pasting import paste_masks

PER_OBJECT_FIELDS = ("boxes", "scores", "labels")  # named as in the model's result


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray  # [N, 4] x1, y1, x2, y2
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N] from 1
    extra: Mapping[str, Any] = field(default_factory=dict)  # whatever else a user's own model returned, untouched
    masks: Masks | None = None  # from a model with masks

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        """Join detections. If they have masks, they must be of one image."""
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in PER_OBJECT_FIELDS}
        masks = [part.masks for part in parts if part.masks is not None]
        return Detections(**joined, extra={}, masks=Masks.concatenate(masks) if masks else None)

    def __len__(self) -> int:
        return len(self.scores)

    def columns(self) -> dict[str, Any]:
        """Return the fields that hold one entry for each object, by name."""
        columns = {name: getattr(self, name) for name in PER_OBJECT_FIELDS}
        return columns if self.masks is None else columns | {"masks": self.masks}

    def with_masks(self, grids: np.ndarray, size: Size, aligned: bool) -> "Detections":
        """Paste the mask head's grids onto the boxes. That is sharpest once these are in the image's own pixels."""
        return replace(self, masks=paste_masks(grids, self.boxes, size, aligned))

    def mask_fields(self) -> list[dict[str, Any]]:
        """Return for each the `segmentation` and the `area` in pixels of a COCO results file, if there are masks."""
        if self.masks is None:
            return [{}] * len(self)
        return [{"segmentation": rle, "area": area} for rle, area in zip(self.masks.rle(), self.masks.areas().tolist())]

    def select(self, rows: np.ndarray | slice) -> "Detections":
        return Detections(**{name: column[rows] for name, column in self.columns().items()})

    def at_least(self, score: float) -> "Detections":
        return self.select(self.scores >= score)

    def without_duplicates(self, iou: float, across_classes: bool, limit: int) -> "Detections":
        """Return the best `limit` that NMS keeps, by falling score."""
        rows = (-self.scores).argsort(kind="stable")
        kept: list[int] = []
        x1, y1, x2, y2 = self.boxes.T
        areas = (x2 - x1) * (y2 - y1)
        while len(rows) and len(kept) < limit:
            best, rows = rows[0], rows[1:]
            kept.append(best)
            widths = np.minimum(x2[rows], x2[best]) - np.maximum(x1[rows], x1[best])
            heights = np.minimum(y2[rows], y2[best]) - np.maximum(y1[rows], y1[best])
            shared = widths.clip(min=0) * heights.clip(min=0)
            overlaps = shared > iou * (areas[rows] + areas[best] - shared)
            rows = rows[~(overlaps & (across_classes | (self.labels[rows] == self.labels[best])))]
        return self.select(np.array(kept, np.int64))

    def scaled(self, factor: float) -> "Detections":
        """Return them for the image enlarged by `factor`."""
        masks = None if self.masks is None else self.masks.resize(*(round(side * factor) for side in self.masks.size))
        return replace(self, boxes=self.boxes * factor, masks=masks)

    def placed_in(self, window: tuple[int, int, int, int], size: tuple[int, int]) -> "Detections":
        """Map the boxes to the whole image from its `window`, x1, y1, x2, y2, which was resized to `size`."""
        x1, y1, x2, y2 = window
        corner, extent, resized = np.array([(x1, y1) * 2, (x2 - x1, y2 - y1) * 2, size[::-1] * 2], self.boxes.dtype)
        return replace(self, boxes=np.minimum(self.boxes * (extent / resized), extent) + corner)

    def coco_boxes(self) -> np.ndarray:
        """Return x, y, width and height, rounded as they are written, so that a file scores what the model did."""
        boxes = self.boxes.astype(np.float64)
        return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1).round(3)
