"""An image's detections, from the model to the scores and the writers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from .masks import Size, Window
from .rotated import mapped_boxes, rotated_iou


class Geometry(Protocol):
    """A column whose values lie in the image's pixels, as `Masks` do, and so have to move with the boxes."""

    @property
    def size(self) -> Size:
        """The image's height and width."""

    def __getitem__(self, rows: Any) -> "Geometry": ...

    @staticmethod
    def concatenate(parts: Sequence[Any]) -> "Geometry": ...

    def placed_in(self, window: Window, size: Size) -> "Geometry":
        """Return it for an image of `size`, of which its own shows the `window`, perhaps resized."""

    def json_fields(self) -> list[dict[str, Any]]:
        """Return for each object what it adds to a row of a COCO results file."""


class Coordinates(NamedTuple):
    """What the same takes for a column that is a plain array."""

    moved: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # by factors on x and y, and then a shift
    json_fields: Callable[[np.ndarray], list[dict[str, Any]]]


def _moved_keypoints(keypoints: np.ndarray, factors: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return (keypoints * np.append(factors, 1) + np.append(shift, 0)).astype(keypoints.dtype)


def _keypoint_fields(keypoints: np.ndarray) -> list[dict[str, Any]]:
    return [{"keypoints": points.ravel().tolist()} for points in np.nan_to_num(keypoints.astype(float)).round(3)]


def _moved_rotated_boxes(boxes: np.ndarray, factors: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return mapped_boxes(boxes.astype(float), (factors[0], 0, shift[0]), (0, factors[1], shift[1])).astype(boxes.dtype)


def _rotated_fields(boxes: np.ndarray) -> list[dict[str, Any]]:
    return [{"rotated_box": box} for box in np.nan_to_num(boxes.astype(float)).round(3).tolist()]


COORDINATES = {  # by the column's name
    "keypoints": Coordinates(_moved_keypoints, _keypoint_fields),
    "rotated_boxes": Coordinates(_moved_rotated_boxes, _rotated_fields),
}


def placed_column(name: str, column: Any, window: Any, resized: Size, size: Size) -> Any:
    """Map a column to the whole image of `size` from its `window`, which was `resized`."""
    if not isinstance(column, np.ndarray):
        return column.placed_in(window, size)
    corner, end = np.reshape(window, (2, 2))
    return COORDINATES[name].moved(column, (end - corner) / resized[::-1], corner) if name in COORDINATES else column


@dataclass(frozen=True, init=False)
class Detections:
    boxes: np.ndarray  # [N, 4] x1, y1, x2, y2
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N] from 1
    extra: Mapping[str, Any]  # any further columns: each an array [N, ...] or a `Geometry`
    caps: frozenset[str]  # the `model.*` caps that may have cut off detections which count
    of_image: Mapping[str, Any]  # what a user's own model returned for the image as a whole

    def __init__(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        extra: Mapping[str, Any] | None = None,
        caps: frozenset[str] = frozenset(),
        of_image: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> None:
        """Further columns may also be keywords. One that is None is left out."""
        extra = {name: column for name, column in {**(extra or {}), **more}.items() if column is not None}
        vars(self).update(boxes=boxes, scores=scores, labels=labels, extra=extra, caps=caps, of_image=of_image or {})

    @staticmethod
    def of(columns: Mapping[str, Any]) -> "Detections":
        extra = dict(columns)
        return Detections(extra.pop("boxes"), extra.pop("scores"), extra.pop("labels"), extra)

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        """Join detections, with the columns that all of them have. Geometries must be of one image."""
        tables, joined = [part.columns() for part in parts], {}
        for name, first in tables[0].items():
            if all(name in table for table in tables):
                join = np.concatenate if isinstance(first, np.ndarray) else first.concatenate
                joined[name] = join([table[name] for table in tables])
        return replace(Detections.of(joined), caps=frozenset().union(*(part.caps for part in parts)))

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def masks(self) -> Any:
        return self.extra.get("masks")

    def columns(self) -> dict[str, Any]:
        """Return all columns by name."""
        return {"boxes": self.boxes, "scores": self.scores, "labels": self.labels, **self.extra}

    def with_columns(self, **columns: Any) -> "Detections":
        """Add or replace columns. One that is given as None goes."""
        return replace(Detections.of(self.columns() | columns), caps=self.caps, of_image=self.of_image)

    def select(self, rows: np.ndarray | slice) -> "Detections":
        return self.with_columns(**{name: column[rows] for name, column in self.columns().items()})

    def at_least(self, score: float) -> "Detections":
        return self.select(self.scores >= score)

    def without_duplicates(self, iou: float, across_classes: bool) -> "Detections":
        """Return those that NMS keeps, by falling score. It goes by their rotated boxes if they have any."""
        by_left = self.boxes[:, 0].argsort()
        (x1, y1, x2, y2), labels = self.boxes[by_left].T, self.labels[by_left] * (not across_classes)
        areas, rotated = (x2 - x1) * (y2 - y1), self.extra.get("rotated_boxes")
        # Only the boxes from `first` to `end` in that order reach a box's columns of pixels.
        first: Any = np.maximum.accumulate(x2).searchsorted(x1)
        end: Any = x1.searchsorted(x2)
        dropped, kept = np.zeros(len(self), bool), []
        for best in by_left.argsort()[(-self.scores).argsort(kind="stable")].tolist():
            if not dropped[best]:
                kept.append(best)
                near = slice(first[best], end[best])
                widths = np.minimum(x2[near], x2[best]) - np.maximum(x1[near], x1[best])
                heights = np.minimum(y2[near], y2[best]) - np.maximum(y1[near], y1[best])
                shared = widths.clip(min=0) * heights.clip(min=0)
                is_alike = labels[near] == labels[best]
                if rotated is None:
                    dropped[near] |= (shared > iou * (areas[near] + areas[best] - shared)) & is_alike
                elif len(rows := near.start + np.flatnonzero((shared > 0) & is_alike & ~dropped[near])) > 1:
                    dropped[rows] = rotated_iou(rotated[by_left[best]], rotated[by_left[rows]]) > iou
        return self.select(by_left[kept])

    def scaled(self, factor: float) -> "Detections":
        """Return them for the image enlarged by `factor`."""

        def enlarge(name: str, column: Any) -> Any:
            if isinstance(column, np.ndarray):
                return placed_column(name, column, (0, 0, factor, factor), (1, 1), (1, 1))
            height, width = (round(side * factor) for side in column.size)
            return column.placed_in((0, 0, width, height), (height, width))

        return self if factor == 1 else self._moved(self.boxes * factor, enlarge)

    def placed_in(self, window: Window, resized: Size, size: Size) -> "Detections":
        """Map them to the whole image of `size` from its `window`, which was `resized` for the model."""
        x1, y1, x2, y2 = window
        corner, extent, seen = np.array([(x1, y1) * 2, (x2 - x1, y2 - y1) * 2, resized[::-1] * 2], self.boxes.dtype)
        boxes = np.minimum(self.boxes * (extent / seen), extent) + corner
        return self._moved(boxes, lambda name, column: placed_column(name, column, window, resized, size))

    def coco_boxes(self) -> np.ndarray:
        """Return x, y, width and height, rounded as they are written, so that a file scores what the model did."""
        boxes = self.boxes.astype(np.float64)
        return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1).round(3)

    def json_fields(self) -> list[dict[str, Any]]:
        """Return for each object what its further columns add to a row of a COCO results file."""
        rows: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name, column in self.extra.items():
            if name in COORDINATES:
                fields = COORDINATES[name].json_fields(column)
            elif isinstance(column, np.ndarray):  # JSON has no NaN
                fields = [
                    {name: value}
                    for value in np.where(np.isfinite(column), column.astype(object), np.array(None)).tolist()
                ]
            else:
                fields = column.json_fields()
            for row, more in zip(rows, fields):
                row.update(more)
        return rows

    def _moved(self, boxes: np.ndarray, move: Callable[[str, Any], Any]) -> "Detections":
        return self.with_columns(boxes=boxes, **{name: move(name, column) for name, column in self.extra.items()})
