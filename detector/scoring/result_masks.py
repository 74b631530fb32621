"""The masks of a results file."""

from pathlib import Path
from typing import Any

import numpy as np

from detector.datasets.annotations import Annotations
from detector.datasets.parsing import naming_unreadable_paths
from detector.datasets.readers.coco import Records
from detector.portable.masks import Masks


def mentions_masks(path: Path) -> bool:
    """Return whether a results file may hold masks, without parsing it. The truth's masks are read only then."""
    with naming_unreadable_paths():
        return b'"segmentation"' in path.expanduser().read_bytes().replace(b"\0", b"")  # UTF-16 too


def masks_of(results: Records, split: Annotations, images: np.ndarray, keep: np.ndarray) -> np.ndarray | None:
    """Return the `segmentation`, as compressed RLE, and the `area` of each row that is kept.

    If a row has no usable mask, the file's boxes are still scored. That returns None, and adds a note.
    """
    segmentations = results.column("segmentation")
    if split.segmentations is None or not any(segmentations):
        return None
    fields = np.empty(len(segmentations), object)
    for row in np.flatnonzero(keep).tolist():
        height, width = split.sizes[images[row]].tolist()
        try:
            mask = _mask(segmentations[row], height, width)
        except (ValueError, TypeError, KeyError, OverflowError):
            fault = f"{results.describe(row)} has no polygons or RLE of an image of {width}x{height}"
            results.problems.add("masks that cannot be read, so only the boxes are scored", fault)
            return None
        fields[row] = {"segmentation": mask.rle()[0], "area": int(mask.areas()[0])}
    return fields


def _mask(segmentation: Any, height: int, width: int) -> Masks:
    if isinstance(segmentation, dict):
        return Masks.from_rle([segmentation], (height, width))
    polygons = [np.array(part, np.float64).reshape(-1, 2) for part in segmentation]
    # pycocotools takes time and memory for every pixel of an outline, even outside the image.
    if not all((np.abs(polygon) <= 10 * max(height, width)).all() for polygon in polygons):
        raise ValueError("a point is not finite, or far outside the image")
    return Masks.from_polygons([[polygon.ravel().tolist() for polygon in polygons]], (height, width))
