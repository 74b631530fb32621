"""Reading an image file whose pixel values say which object each pixel belongs to."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from detector.datasets.readers.source import Reading
from detector.errors import UserError
from detector.portable.images import opened_image
from detector.portable.masks import Masks
from detector.portable.pixels import exif_orientation, turned_upright

_VOC_VOID_INDEX, _VOC_VOID_COLOUR = 255, 0xE0E0C0  # VOC's band of unlabelled pixels around each object
_WHITES = (255, 65535, 0xFFFFFF)


class MaskFile(NamedTuple):
    masks: Masks  # one for each value but the background's
    is_white: bool  # there is only one such value, and it is the brightest possible


def read_mask_file(path: Path, reading: Reading) -> MaskFile:
    """Read a label image of any depth, palette or colours. The background is 0, black or transparent."""
    with opened_image(path) as image:
        if (pages := getattr(image, "n_frames", 1)) > 1:
            raise UserError(f"{path} is a stack of {pages} images. Save each plane's mask as a file of its own.")
        is_jpeg, has_palette = image.format == "JPEG", image.mode == "P"
        orientation = 1 if reading.config.exif == "ignore" else exif_orientation(image)
        labels = _values(turned_upright(image.convert("L") if is_jpeg else image, orientation))
    if is_jpeg:
        if np.mean((labels > 48) & (labels < 208)) > 0.05:
            raise UserError(f"{path} is a JPEG that is not black and white, so its labels are lost. Save masks as PNG.")
        return _thresholded(labels, path, reading)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise UserError(f"{path} holds fractions, where a mask has 0 for the background and whole numbers for objects.")

    masks, values = Masks.from_label_image(labels)
    if _has_soft_edges(masks, values):
        return _thresholded(labels, path, reading)
    is_void = values == _VOC_VOID_COLOUR
    if has_palette and 1 < len(values) < _VOC_VOID_INDEX:
        is_void |= values == _VOC_VOID_INDEX
    masks, values = masks[~is_void], values[~is_void]
    return MaskFile(masks, len(values) == 1 and (labels.dtype == bool or values[0] in _WHITES))


def _values(image: Image.Image) -> np.ndarray:
    """Return one number for each pixel [H, W]."""
    if len(image.getbands()) == 1:
        return np.asarray(image)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    is_grey = np.array_equal(red, green) and np.array_equal(red, blue)
    values = red if is_grey else red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    if alpha.all():
        return values
    return values * (alpha > 0) if values[alpha > 0].any() else alpha  # black paint on a transparent layer


def _has_soft_edges(masks: Masks, values: np.ndarray) -> bool:
    """Tell a smoothed binary mask from a label image: beside white, its values are specks of a pixel or two."""
    if len(values) < 3 or values[-1] != 255:
        return False
    greys = masks[:-1]
    return bool(greys.areas().sum() < 4 * len(greys.parts()[0]))


def _thresholded(grey: np.ndarray, path: Path, reading: Reading) -> MaskFile:
    reading.problems.add("masks that are JPEGs or have soft edges, cut at half brightness", path)
    return MaskFile(Masks.from_label_image(grey >= 128)[0], True)
