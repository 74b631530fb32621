"""Boxes or other shapes, and their names, drawn on an image."""

import colorsys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.ft2font import FT2Font
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from detector.loading.decoding import to_picture
from detector.portable.detections import Detections
from detector.reports.shape_pictures import as_array, draw_shapes, name_anchors

_SMALL_BOX = 3  # in heights of the text: no name may cover a box with a shorter side
_FORBIDDEN = 2  # the cost of covering a small box's pixel; another name's pixel costs 1
_MAX_HIDDEN = 0.15  # of a name, by better ones


def draw_detections(image: torch.Tensor | Image.Image, found: Detections, classes: Sequence[str]) -> Image.Image:
    """Draw the boxes, and those further columns that have a shape."""
    return draw_boxes(image, found.boxes, found.labels, classes, found.scores, found.extra)


def draw_boxes(
    image: torch.Tensor | Image.Image,
    boxes: ArrayLike | torch.Tensor,
    labels: ArrayLike | torch.Tensor,
    classes: Sequence[str],
    scores: ArrayLike | torch.Tensor | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Image.Image:
    """Draw xyxy boxes, with labels from 1, on an RGB picture itself or on a copy of a uint8 [3, H, W] tensor.

    Of the further `columns`, those that have a shape are drawn too, and a track has its id and its own colour.
    Lines and text grow with the image.
    """
    picture = image if isinstance(image, Image.Image) else to_picture(image)
    draw = ImageDraw.Draw(picture)
    scale = (picture.width * picture.height) ** 0.5
    line, largest_font = max(1, round(scale / 240)), font(max(9, round(5 + scale / 70)))
    corners = as_array(boxes).reshape(-1, 4).clip(0, [picture.width - 1, picture.height - 1] * 2)
    numbers = as_array(labels).astype(int).tolist()
    track_ids = (columns or {}).get("track_ids")
    ids = [-1] * len(numbers) if track_ids is None else as_array(track_ids).astype(int).tolist()
    colours = [class_colour(label if id < 0 else id) for label, id in zip(numbers, ids)]
    confidences = None if scores is None else as_array(scores)
    order = range(len(corners)) if confidences is None else np.argsort(confidences, kind="stable")  # the best on top
    drawable = [index for index in order if (corners[index, 2:] >= corners[index, :2]).all()]
    outlined = draw_shapes(picture, columns or {}, drawable, [colours[index] for index in drawable], line)
    for index in (index for index in drawable if index not in outlined):
        draw.rectangle(corners[index].tolist(), outline=colours[index], width=line)
    small = (corners[:, 2:] - corners[:, :2]).min(1) < _SMALL_BOX * largest_font.size
    anchors = np.where(small[:, None], corners, name_anchors(columns or {}, corners))
    cost, tags = np.zeros((picture.height, picture.width), np.uint8), []
    for left, top, right, bottom in corners[drawable][small[drawable]].astype(int).tolist():
        cost[top : bottom + 1, left : right + 1] = _FORBIDDEN
    for index in reversed(drawable):  # the best chooses its place first
        label = numbers[index]
        text = printable(classes[label - 1], label) if 1 <= label <= len(classes) else str(label)
        text = text if ids[index] < 0 else f"#{ids[index]} {text}"
        text += "" if confidences is None else f" {confidences[index]:.2f}"
        tag_font = font(min(largest_font.size, max(11, round((corners[index, 2:] - corners[index, :2]).max() / 3))))
        size = round(tag_font.getlength(text)) + 2 * line, round(tag_font.size * 1.2)
        if place := _place_tag(anchors[index], *size, cost):
            tags.append((place, text, colours[index], tag_font))
    for (left, top, right, bottom), text, colour, tag_font in reversed(tags):  # last, so that no outline crosses a name
        draw.rectangle((left, top, right - 1, bottom - 1), fill=colour)
        draw.text((left + line, (top + bottom) // 2), text, fill="black", font=tag_font, anchor="lm")
    return picture


def class_colour(label: int) -> tuple[int, ...]:
    """Return a colour that is light enough for black text. Hues lie a golden angle apart, so neighbours differ."""
    rgb = colorsys.hsv_to_rgb((label * 0.381966) % 1, (0.6, 0.9, 0.75)[label % 3], 1)
    darkness = 1 - colorsys.rgb_to_yiq(*rgb)[0]
    return tuple(round(255 * (1 - (1 - channel) * min(1, 0.38 / darkness))) for channel in rgb)


def printable(name: str, label: int) -> str:
    """Shorten a name to one line that the font can draw. The label's number stands in for letters that it lacks."""
    name = " ".join(name.split())
    kept = "".join(letter for letter in name[:40] if ord(letter) in _font_characters())
    return kept + "…" * (len(name) > 40) if kept == name[:40] else f"{kept.strip()} #{label}".strip()


@lru_cache(maxsize=64)
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_font_file(), size)


def _place_tag(box: np.ndarray, width: int, height: int, cost: np.ndarray) -> tuple[int, int, int, int] | None:
    """Place a name beside or in its box, over no small object and few other names, and mark that place in `cost`."""
    left, top, right, bottom = box.astype(int).tolist()
    candidates = [(x, y) for x in (left, right + 1 - width) for y in (top - height, bottom + 1)]
    candidates += [(left, top), (right + 1, top), (left - width, top)]
    places = [(max(0, min(x, cost.shape[1] - width)), max(0, min(y, cost.shape[0] - height))) for x, y in candidates]
    covered = {(x, y): cost[y : y + height, x : x + width] for x, y in places}
    if not (allowed := [place for place in covered if covered[place].max() < _FORBIDDEN]):
        return None
    x, y = min(allowed, key=lambda place: covered[place].sum())
    if covered[x, y].mean() > _MAX_HIDDEN:
        return None
    covered[x, y][:] = 1
    return x, y, x + width, y + height


@lru_cache(maxsize=1)
def _font_characters() -> frozenset[int]:
    return frozenset(FT2Font(_font_file()).get_charmap())


def _font_file() -> str:
    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
