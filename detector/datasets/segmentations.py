"""Objects' outlines as a set stores them: each the JSON of a COCO `segmentation`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from detector.datasets.parsing import to_number
from detector.portable.images import MAX_PIXELS
from detector.portable.masks import Masks, Size, polygons_to_rle

Segmentation = list[list[float]] | dict[str, Any]  # polygons, or RLE

BROKEN_NOTE = "broken polygons and masks, whose objects keep only their box"
_ELLIPSE_POINTS = 96
_MAX_SIDE = 200_000  # filling a polygon takes memory for its whole length


@dataclass(frozen=True, eq=False)
class Segmentations:
    """A column of `Objects`. One text holds all, which forked workers share. An outline is filled when it is used."""

    text: bytes
    spans: np.ndarray  # [B, 2] where each object's JSON begins and ends; no length if it has only a box

    @staticmethod
    def pack(segmentations: Iterable[Segmentation | msgspec.Raw | None]) -> "Segmentations":
        text, ends = bytearray(), [0]
        for segmentation in segmentations:
            if segmentation is not None:
                text += msgspec.json.encode(segmentation)
            ends.append(len(text))
        return Segmentations(bytes(text), np.array([ends[:-1], ends[1:]], np.int64).T)

    @staticmethod
    def concatenate(parts: Sequence["Segmentations"]) -> "Segmentations":
        offsets = np.cumsum([0, *(len(part.text) for part in parts)])
        spans = np.concatenate([part.spans + offset for part, offset in zip(parts, offsets)])
        return Segmentations(b"".join(part.text for part in parts), spans)

    def __getitem__(self, rows: np.ndarray | slice) -> "Segmentations":
        return replace(self, spans=self.spans[rows])

    @property
    def present(self) -> np.ndarray:
        """Which objects have an outline [B]."""
        return self.spans[:, 1] > self.spans[:, 0]

    def get(self, index: int) -> Segmentation | None:
        begin, end = self.spans[index].tolist()
        return msgspec.json.decode(self.text[begin:end]) if end > begin else None

    def rle(self, index: int, size: Size) -> dict[str, Any] | None:
        """One object's mask in an image of that size, as the compressed RLE that pycocotools makes of it."""
        segmentation = self.get(index)
        return polygons_to_rle(segmentation, size) if isinstance(segmentation, list) else segmentation

    def filled(self, size: Size) -> Masks:
        """All masks in an image of that size. That of an object with only a box is empty."""
        rows = np.flatnonzero(self.present)
        return Masks.from_rle([rle for row in rows.tolist() if (rle := self.rle(row, size))], size).merge(
            rows, len(self.spans)
        )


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


def filled_together(outlines: Sequence[Segmentation]) -> Masks:
    """Fill a reader's polygons and patches, before their image's size is known, in an image that holds them all."""
    points = [
        np.concatenate(one) if isinstance(one, list) else [*one["corner"], *np.add(one["corner"], one["size"][::-1])]
        for one in outlines
    ]
    reach = np.concatenate(points).reshape(-1, 2)
    width, height = np.ceil(reach.max(0)).clip(min=1).tolist()
    if np.abs(reach).max() > _MAX_SIDE or width * height > 4 * MAX_PIXELS:
        raise ValueError("a shape reaches far outside the image")
    size, masks = (int(height), int(width)), []
    for one, window in zip(outlines, points):
        if isinstance(one, list):
            masks.append(Masks.from_polygons([one], size))
        else:
            masks.append(Masks.from_rle([one], one["size"]).placed_in(tuple(window), size))
    return Masks.concatenate(masks)
