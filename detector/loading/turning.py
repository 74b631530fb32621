"""Turning a sample by any angle. An upright box alone cannot follow: it takes a rotated box or a mask to find anew."""

import math
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from detector.datasets.objects import Objects
from detector.loading.crops import GREY
from detector.loading.sample import Sample, Size
from detector.loading.sample_masks import SampleMasks
from detector.portable.masks import Masks


def can_turn(sample: Sample) -> bool:
    masks = sample.objects.get("segmentations")
    return "rotated_boxes" in sample.objects or (masks is not None and bool(masks.present.all()))


def turn(sample: Sample, degrees: float) -> Sample:
    """Turn counter-clockwise about the centre, within the same size. An object that leaves gets an empty box."""
    cos, sin, centre = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), np.divide(sample.size[::-1], 2)
    matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    matrix[:2, 2] = centre - matrix[:2, :2] @ centre
    image = torch.from_numpy(np.stack([_warped(band, matrix, sample.size, GREY) for band in sample.image.numpy()]))

    # The box around the turned box is too large, until the geometries shrink it as if it had been cut.
    boxes = _around(sample.boxes, matrix).clip(0, sample.size[::-1] * 2).astype(sample.boxes.dtype)
    objects, is_cut = Objects(sample.objects), np.ones(len(boxes), bool)
    for name, column in sample.geometries().items():
        is_mask = isinstance(column, SampleMasks)
        moved = _turned_masks(column, sample, matrix) if is_mask else column.moved(matrix)  # type: ignore[arg-type]
        objects[name], boxes = moved.cropped(sample.size, boxes, is_cut)
    return replace(sample, image=image, objects=Objects(objects, boxes=boxes))


def _turned_masks(column: SampleMasks, sample: Sample, matrix: np.ndarray) -> SampleMasks:
    """Resample what the sample shows of each mask, about as finely as its file has it."""
    if not len(column.masks):
        return column
    from_sample = np.linalg.inv(column.to_sample[0])  # a sample is turned before it joins a mosaic, so all share one
    zoom = max(1, math.sqrt(abs(np.linalg.det(from_sample))))
    enlarging = np.diag([zoom, zoom, 1])
    to_new = enlarging @ matrix @ column.to_sample[0]
    shown = _around(np.array([[0, 0, *sample.size[::-1]]]), from_sample).round().astype(np.int64)
    bitmaps, corners = [], []
    for box, bitmap in column.masks.clip(shown.repeat(len(column.masks), 0)).bitmaps():
        [(left, top, right, bottom)] = np.floor(_around(np.array([box]), to_new)).astype(int).tolist()
        own = _shift(-left, -top) @ to_new @ _shift(box[0] - 1, box[1] - 1)
        padded = np.pad(bitmap * np.uint8(255), 1)
        bitmaps.append(_warped(padded, own, (bottom - top + 1, right - left + 1), 0) > 127)
        corners.append((left, top))
    height, width = (round(zoom * side) for side in sample.size)
    masks = Masks.from_bitmaps(bitmaps, corners, (height, width))
    return SampleMasks(masks, np.tile(np.linalg.inv(enlarging), (len(masks), 1, 1)))


def _around(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the upright boxes [N, 4] around the mapped ones."""
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ matrix[:2, :2].T + matrix[:2, 2]
    return np.concatenate([corners.min(1), corners.max(1)], 1)


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _warped(plane: np.ndarray, matrix: np.ndarray, size: Size, fill: int) -> np.ndarray:
    """Map a uint8 plane into one of that size, bilinearly."""
    backwards = np.linalg.inv(matrix)[:2].ravel().tolist()
    picture = Image.fromarray(plane)
    return np.asarray(
        picture.transform(size[::-1], Image.Transform.AFFINE, backwards, Image.Resampling.BILINEAR, fillcolor=fill)
    )
