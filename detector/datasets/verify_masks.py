"""Checking the objects' outlines before any work, and bringing them into the two forms that pycocotools takes."""

from contextlib import suppress
from operator import mul
from typing import Any, NamedTuple

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from detector.datasets.annotations import Annotations
from detector.datasets.objects import corners
from detector.datasets.parsing import to_number
from detector.datasets.problems import Problems
from detector.datasets.segmentations import BROKEN_NOTE, Segmentation, Segmentations
from detector.portable.masks import Masks, Size, polygons_to_rle
from detector.portable.rle import decode_counts, encode_counts

_SIZE_NOTE = "masks of the wrong size, whose objects keep only their box"
_MAX_OVERSHOOT = 10  # image sides by which a polygon may pass the edge. Filling takes memory for its whole length
_BOX_TOLERANCE = 0.25  # of a box's side, and 2 pixels more, by which the mask's own box may differ


class _Checked(NamedTuple):
    segmentation: Segmentation
    box: list[float] | None  # x1, y1, x2, y2 around it, if it covers any pixel
    dropped_parts: int = 0


def verify_masks(annotations: Annotations, problems: Problems, normalised: bool) -> Annotations:
    """Leave each object polygons in pixels, compressed RLE of its image's size, or nothing. Count what is amiss."""
    count, images, sizes = len(annotations.boxes), annotations.box_images(), annotations.sizes.tolist()
    written = annotations.segmentations or Segmentations.pack([None] * count)
    boxes = corners(annotations.boxes)
    mask_boxes, broken = boxes.copy(), np.zeros(count, bool)

    def name(box: int) -> str:
        return f"{annotations.path(images[box]).name}, object {box - annotations.starts[images[box]] + 1}"

    def verified(box: int) -> Segmentation | None:
        try:
            outline, size = written.get(box), tuple(sizes[images[box]])
            if not outline or outline == [[]]:
                return None
            checked = _rle(outline, size) if isinstance(outline, dict) else _polygons(outline, size, normalised)
        except (ValueError, TypeError, OverflowError) as error:
            broken[box] = True
            problems.add(_SIZE_NOTE if isinstance(error, _WrongSizeError) else BROKEN_NOTE, f"{name(box)}: {error}")
            return None
        if checked.dropped_parts:
            problems.add("parts of outlines with under three points, left out", name(box), checked.dropped_parts)
        if checked.box:
            mask_boxes[box] = checked.box
        else:  # it stays, since pycocotools scores such an object as missed
            problems.add("polygons and masks that cover no pixel, not trained on", name(box))
        return checked.segmentation

    segmentations = Segmentations.pack(map(verified, range(count)))
    usable = annotations.all_targets()[2]
    box_only = usable & ~segmentations.present & ~broken
    problems.add_where("objects with only a box, which train and score no mask", box_only, name)
    limits = np.tile(annotations.sizes[images, ::-1], 2)
    distances = np.abs(mask_boxes.clip(0, limits) - boxes.clip(0, limits))
    apart = (distances > np.tile(annotations.boxes[:, 2:], 2) * _BOX_TOLERANCE + 2).any(1)
    problems.add_where("masks that do not fit their box, trained on only inside it", apart & usable, name)
    return annotations.with_columns(segmentations=segmentations)


class _WrongSizeError(ValueError):
    """The mask is for an image of another size."""


def _polygons(outline: Any, size: Size, normalised: bool) -> _Checked:
    (height, width), written = size, _parts(outline)
    if any(len(part) % 2 for part in written):
        raise ValueError("a polygon has an odd count of numbers")
    parts = [part for part in written if len(part) >= 6]
    if not parts:
        raise ValueError("the polygon has under three points")
    if normalised:
        parts = [(np.reshape(part, (-1, 2)) * (width, height)).round(3).ravel().tolist() for part in parts]
    xs, ys = [part[::2] for part in parts], [part[1::2] for part in parts]
    x1, y1, x2, y2 = min(map(min, xs)), min(map(min, ys)), max(map(max, xs)), max(map(max, ys))
    if max(-x1, -y1, x2 - width, y2 - height) > _MAX_OVERSHOOT * max(size):
        raise ValueError("the polygon reaches far outside the image")
    # Filling them all would take most of the loading time, and only a thin one can miss every pixel.
    is_thin = max(map(_area, xs, ys)) <= max(x2 - x1, y2 - y1)
    is_empty = is_thin and not coco_mask.area(polygons_to_rle(parts, size))
    return _Checked(parts, None if is_empty else [x1, y1, x2, y2], len(written) - len(parts))


def _parts(outline: Any) -> list[list[float]]:
    """Return the polygons as flat lists. Some files leave out the outer list, or pair x with y."""
    if not isinstance(outline, list):
        raise TypeError("it is neither polygons nor RLE")
    is_one_polygon = all(not isinstance(item, list) or (len(item) == 2 and not _is_nested(item)) for item in outline)
    parts = [outline] if is_one_polygon else outline
    with suppress(msgspec.ValidationError):
        return msgspec.convert(parts, list[list[float]])
    flat = ([value for point in part for value in point] if _is_nested(part) else part for part in parts)
    return [list(map(to_number, part)) for part in flat]


def _is_nested(values: list[Any]) -> bool:
    return all(isinstance(value, list) for value in values)


def _area(xs: list[float], ys: list[float]) -> float:
    return abs(sum(map(mul, xs, ys[1:] + ys[:1])) - sum(map(mul, ys, xs[1:] + xs[:1]))) / 2


def _rle(outline: dict[str, Any], size: Size) -> _Checked:
    if not {"size", "counts"} <= outline.keys():
        raise ValueError("RLE needs a size and counts")
    height, width = (int(to_number(side)) for side in outline["size"])
    text = outline["counts"]
    counts = decode_counts([text])[0] if isinstance(text, str) else np.array(text, np.int64).ravel()
    if "corner" not in outline and (height, width) != size:
        raise _WrongSizeError(f"it is {width}x{height}, and the image {size[1]}x{size[0]}")
    if counts.sum() != height * width or counts.min() < 0:
        raise ValueError(f"the RLE's counts do not add up to {width}x{height} pixels")
    rle = {"size": [height, width], "counts": text if isinstance(text, str) else encode_counts(counts)}
    if "corner" in outline:
        left, top = outline["corner"]
        [rle] = Masks.from_rle([rle], (height, width)).placed_in((left, top, left + width, top + height), size).rle()
    x, y, box_width, box_height = coco_mask.toBbox(rle).tolist()
    return _Checked(rle, [x, y, x + box_width, y + box_height] if box_width else None)
