"""How each kind of geometry beside the box is drawn. An entry in DRAWN reaches every picture and the report."""

import colorsys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from detector.portable.detections import placed_column
from detector.portable.masks import Masks, Size
from detector.portable.rotated import rotated_corners

Colours = Sequence[tuple[int, ...]]

_TINT = 64  # the opacity inside a mask, of 255
SURE_POINT = 0.2  # a keypoint with a lower score is drawn hollow, and written as unlabelled


class Drawn(NamedTuple):
    key: str  # of a row in a results file
    of_rows: Callable[[Sequence[Any]], Any]  # makes the column from what rows have under `key`
    of_result: Callable[[Any, int, Size], Any]  # or from a Python result's, if that is for so many objects in the image
    draw: Callable[[Image.Image, Any, Colours, int], None]  # in place, where boxes have lines of that width
    outlines: Callable[[Any], np.ndarray] | None = None  # tells which objects it shows so well that they need no box


def draw_shapes(
    picture: Image.Image, columns: Mapping[str, Any], rows: list[int], colours: Colours, line: int
) -> set[int]:
    """Draw these rows of the columns that have a shape, in place. Return the rows that need no box."""
    outlined: set[int] = set()
    for name, kind in DRAWN.items():
        if columns.get(name) is not None:
            kind.draw(picture, shown := columns[name][rows], colours, line)
            outlined.update(np.array(rows)[kind.outlines(shown)].tolist() if kind.outlines else [])
    return outlined


def draw_rows(
    picture: Image.Image, rows: Sequence[Mapping[str, Any]], colours: Colours, size: Size, window: Sequence[int]
) -> None:
    """Draw the shapes in rows of a results file. The picture shows x, y, width and height of an image of `size`."""
    x, y, width, height = window
    edges = np.array([-x, -y, size[1] - x, size[0] - y]) * np.tile(np.divide(picture.size, (width, height)), 2)
    image_in_picture = tuple(edges.round().astype(int).tolist())
    for name, kind in DRAWN.items():
        if having := [index for index, row in enumerate(rows) if row.get(kind.key)]:
            column = kind.of_rows([rows[index][kind.key] for index in having])
            shown = placed_column(name, column, image_in_picture, size, (picture.height, picture.width))
            kind.draw(picture, shown, [colours[index] for index in having], 1)


def name_anchors(columns: Mapping[str, Any], boxes: np.ndarray) -> np.ndarray:
    """Return the boxes [N, 4] beside which names go. For a rotated box that is its top corner, as a point."""
    if columns.get("rotated_boxes") is None:
        return boxes
    corners = rotated_corners(np.nan_to_num(as_array(columns["rotated_boxes"])))
    tops = corners[np.arange(len(boxes)), (corners @ np.array([0.2, 1])).argmin(1)]  # of two, the left one
    return np.tile(tops.clip(boxes[:, :2], boxes[:, 2:]), 2)


def shapes_of(result: Mapping[str, Any], size: Size) -> dict[str, Any]:
    """Convert the columns of a result or a target that can be drawn on an image of that size."""
    return {name: kind.of_result(result.get(name), len(result["labels"]), size) for name, kind in DRAWN.items()}


def as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if isinstance(values, torch.Tensor) else values, np.float64)


def _draw_masks(picture: Image.Image, masks: Masks, colours: Colours, line: int) -> None:
    """Tint each mask and outline it. The outline tells objects of one class apart where they touch."""
    for (window, bitmap), colour in zip(masks.bitmaps(), colours):
        if bitmap.size:
            opacity = np.where(_eroded(bitmap, max(1, line // 2)), np.uint8(_TINT), bitmap * np.uint8(255))
            picture.paste(colour, window, Image.fromarray(opacity))


def _masks_of_result(masks: object, count: int, size: Size) -> Masks | None:
    if isinstance(masks, torch.Tensor | np.ndarray) and masks.shape in ((count, *size), (count, 1, *size)):
        return Masks.from_dense(masks.reshape(count, *size) > 0.5)
    return masks if isinstance(masks, Masks) and (len(masks), masks.size) == (count, size) else None


def _eroded(bitmap: np.ndarray, pixels: int) -> np.ndarray:
    """Return the bitmap without that many pixels along its edges."""
    for _ in range(pixels):
        padded = np.pad(bitmap, 1)
        bitmap = bitmap & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return bitmap


def _draw_keypoints(picture: Image.Image, keypoints: np.ndarray, colours: Colours, line: int) -> None:
    """Each of the K points has its own colour on every object, so that a swapped pair shows."""
    draw, radius = ImageDraw.Draw(picture), 2 + line
    for points in np.nan_to_num(keypoints).clip(-radius, max(picture.size) + radius).tolist():
        for number, (x, y, score) in enumerate(points):
            colour = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.85, 1))
            if score > 0:
                fill, outline = (colour, "black") if score >= SURE_POINT else (None, colour)
                draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill, outline)


def _keypoints_of_result(keypoints: Any, count: int, size: Size) -> np.ndarray | None:
    shape = getattr(keypoints, "shape", ())
    return as_array(keypoints) if tuple(shape[::2]) == (count, 3) and len(shape) == 3 else None


def _draw_rotated_boxes(picture: Image.Image, boxes: np.ndarray, colours: Colours, line: int) -> None:
    draw, far = ImageDraw.Draw(picture), 10 * max(picture.size)
    for corners, colour in zip(rotated_corners(np.nan_to_num(boxes).clip(-far, far)).tolist(), colours):
        draw.line([*map(tuple, corners + corners[:2])], colour, line, "curve")  # past the start, to join that corner


def _rotated_boxes_of_result(boxes: Any, count: int, size: Size) -> np.ndarray | None:
    return as_array(boxes) if tuple(getattr(boxes, "shape", ())) == (count, 5) else None


DRAWN = {  # by the column's name, from the bottom up
    "masks": Drawn(
        "segmentation",
        lambda rles: Masks.from_rle(rles, tuple(rles[0]["size"])),
        _masks_of_result,
        _draw_masks,
        lambda masks: masks.areas() > 0,
    ),
    "rotated_boxes": Drawn(
        "rotated_box", as_array, _rotated_boxes_of_result, _draw_rotated_boxes, lambda boxes: boxes[:, 2:4].min(1) > 0
    ),
    "keypoints": Drawn(
        "keypoints", lambda rows: as_array(rows).reshape(len(rows), -1, 3), _keypoints_of_result, _draw_keypoints
    ),
}
