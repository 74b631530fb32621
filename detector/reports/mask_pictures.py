"""Masks drawn on a picture."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from detector.portable.masks import Masks, Size

_TINT = 64  # the opacity inside a mask, of 255


def draw_masks(picture: Image.Image, masks: Masks, colours: Sequence[tuple[int, ...]], line: int = 1) -> None:
    """Tint each mask and outline it, in place. The outline tells objects of one class apart where they touch."""
    for (window, bitmap), colour in zip(masks.bitmaps(), colours):
        if bitmap.size:
            opacity = np.where(_eroded(bitmap, line), np.uint8(_TINT), bitmap * np.uint8(255))
            picture.paste(colour, window, Image.fromarray(opacity))


def masks_to_draw(masks: object, count: int, size: Size) -> Masks | None:
    """Convert a result's or a target's `masks`. Return None unless they are `count` masks of an image of that size."""
    if isinstance(masks, torch.Tensor | np.ndarray) and masks.shape in ((count, *size), (count, 1, *size)):
        return Masks.from_dense(masks.reshape(count, *size) > 0.5)
    return masks if isinstance(masks, Masks) and (len(masks), masks.size) == (count, size) else None


def _eroded(bitmap: np.ndarray, pixels: int) -> np.ndarray:
    """Return the bitmap without that many pixels along its edges."""
    for _ in range(pixels):
        padded = np.pad(bitmap, 1)
        bitmap = bitmap & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return bitmap
