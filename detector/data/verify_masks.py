"""Bringing the objects' outlines into one form."""

from dataclasses import replace

import numpy as np

from detector.data.annotations import Annotations
from detector.data.rle import encode_counts
from detector.data.segmentations import Segmentation, Segmentations


def verify_masks(annotations: Annotations) -> Annotations:
    """Leave each object polygons, compressed RLE or nothing."""
    written = annotations.segmentations
    outlines = (written and _compressed(written.get(box)) for box in range(len(annotations.boxes)))
    return replace(annotations, segmentations=Segmentations.pack(outlines))


def _compressed(outline: Segmentation | None) -> Segmentation | None:
    if isinstance(outline, dict) and isinstance(outline["counts"], list):
        return {"size": outline["size"], "counts": encode_counts(np.array(outline["counts"]))}
    return outline or None
