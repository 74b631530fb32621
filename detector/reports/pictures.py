"""Boxes and their names, drawn on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.ft2font import FT2Font
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont


def draw_boxes(
    image: torch.Tensor,
    boxes: ArrayLike | torch.Tensor,
    labels: ArrayLike | torch.Tensor,
    classes: Sequence[str],
    scores: ArrayLike | torch.Tensor | None = None,
) -> Image.Image:
    """Draw xyxy boxes, with labels from 1, on a copy of a uint8 [3, H, W] image. Lines and text grow with it."""
    picture = Image.fromarray(image.permute(1, 2, 0).contiguous().cpu().numpy())
    draw = ImageDraw.Draw(picture)
    scale = (picture.width * picture.height) ** 0.5
    line, typeface = max(1, round(scale / 240)), font(max(9, round(5 + scale / 70)))
    corners = _array(boxes).reshape(-1, 4).clip(0, [picture.width - 1, picture.height - 1] * 2)
    numbers = _array(labels).astype(int).tolist()
    confidences = None if scores is None else _array(scores)
    order = range(len(corners)) if confidences is None else np.argsort(confidences, kind="stable")  # the best on top
    drawable = [index for index in order if (corners[index, 2:] >= corners[index, :2]).all()]
    for index in drawable:
        draw.rectangle(corners[index].tolist(), outline=class_colour(numbers[index]), width=line)
    taken, tags = np.zeros((picture.height, picture.width), bool), []
    for index in reversed(drawable):  # the best chooses its place first
        label = numbers[index]
        text = printable(classes[label - 1], label) if 1 <= label <= len(classes) else str(label)
        text += "" if confidences is None else f" {confidences[index]:.2f}"
        size = round(typeface.getlength(text)) + 2 * line, round(typeface.size * 1.2)
        tags.append((_place_tag(corners[index], *size, taken), text, label))
    for (left, top, right, bottom), text, label in reversed(tags):  # after the outlines, so that none crosses a name
        draw.rectangle((left, top, right, bottom), fill=class_colour(label))
        draw.text((left + line, (top + bottom + 1) // 2), text, fill="black", font=typeface, anchor="lm")
    return picture


def class_colour(label: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that neighbours differ, and all light enough to carry black text."""
    rgb = colorsys.hsv_to_rgb((label * 0.381966) % 1, (0.6, 0.9, 0.75)[label % 3], 1)
    darkness = 1 - colorsys.rgb_to_yiq(*rgb)[0]
    return tuple(round(255 * (1 - (1 - channel) * min(1, 0.38 / darkness))) for channel in rgb)


def printable(name: str, label: int) -> str:
    """One short line. Letters that the font lacks would all look alike, so the label's number stands in for them."""
    name = " ".join(name.split())
    kept = "".join(letter for letter in name[:40] if ord(letter) in _letters())
    return kept + "…" * (len(name) > 40) if kept == name[:40] else f"{kept.strip()} #{label}".strip()


@lru_cache(maxsize=16)
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_font_file(), size)


def _place_tag(box: np.ndarray, width: int, height: int, taken: np.ndarray) -> tuple[int, int, int, int]:
    """Above, below or inside the box, wherever the least is `taken`; then marks that place."""
    left, top, _, bottom = box.astype(int).tolist()
    left = max(0, min(left, taken.shape[1] - width))
    # Inside comes last for a small box, where the name would hide the object.
    rows = (top - height, bottom, top) if bottom - top < 4 * height else (top - height, top, bottom)
    fitting = [row for row in rows if 0 <= row <= taken.shape[0] - height] or [0]
    top = min(fitting, key=lambda row: taken[row : row + height, left : left + width].sum())
    taken[top : top + height, left : left + width] = True
    return left, top, left + width, top + height


@lru_cache(maxsize=1)
def _letters() -> frozenset[int]:
    return frozenset(FT2Font(_font_file()).get_charmap())


def _font_file() -> str:
    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def _array(values: ArrayLike | torch.Tensor) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if isinstance(values, torch.Tensor) else values, np.float64)
