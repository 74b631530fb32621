"""The outlines of a whole split's objects, each as the JSON of a COCO `segmentation`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

Segmentation = list[list[float]] | dict[str, Any]  # polygons, or RLE


@dataclass(frozen=True, eq=False)
class Segmentations:
    """One text holds them all, which forked workers share. An outline is filled only when it is used."""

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

    @property
    def present(self) -> np.ndarray:
        """Which objects have an outline [B]."""
        return self.spans[:, 1] > self.spans[:, 0]

    def get(self, index: int) -> Segmentation | None:
        begin, end = self.spans[index].tolist()
        return msgspec.json.decode(self.text[begin:end]) if end > begin else None

    def select(self, rows: np.ndarray) -> "Segmentations":
        return replace(self, spans=self.spans[rows])
