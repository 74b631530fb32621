"""Turning an opened image of any mode into RGB bytes, by one rule for training and prediction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from .user_error import UserError

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ReadOptions:
    """How pixels are read."""

    exif: str = "auto"  # as `data.exif`: the image is turned as a viewer shows it, unless this is "ignore"
    contrast: str | None = None  # as `model.contrast`, for images of more than 8 bits
    size_limits: tuple[float, float] | None = None  # on the short and the long side, if the image is resized next


def resized_size(
    height: int, width: int, min_size: float, max_size: float, smaller: Any = min, larger: Any = max
) -> tuple[int, int]:
    """Scale the short side to `min_size`, unless the long one would pass `max_size`. Rounds as torchvision does.

    A tracer passes its own `smaller` and `larger`, which leave the sizes open.
    """
    scale = smaller(min_size / smaller(height, width), max_size / larger(height, width))
    return larger(1, math.trunc(height * scale)), larger(1, math.trunc(width * scale))


def request_reduced_decoding(image: Image.Image, options: ReadOptions) -> int:
    """Have a JPEG decoded at 1/2, 1/4 or 1/8 of its size, if resizing would shrink it more. Return that divisor."""
    if options.size_limits is None or image.format not in ("JPEG", "MPO"):  # another's draft may be its thumbnail
        return 1
    (width, height), (short_side, long_side) = image.size, options.size_limits
    scale = min(short_side / min(width, height), long_side / max(width, height))
    for divisor in (8, 4, 2):
        # Only a divisor of both sides leaves the resized size and the boxes' places exactly as they were.
        if divisor * scale <= 1 and width % divisor == height % divisor == 0:
            image.draft(None, (width // divisor, height // divisor))
            break
    return width // image.width


def to_array(image: Image.Image, options: ReadOptions) -> np.ndarray:
    """Return the pixels as uint8 RGB [H, W, 3]."""
    return np.array(as_seen(image, options))


def as_seen(image: Image.Image, options: ReadOptions) -> Image.Image:
    """Return the image upright and in RGB, which may be the image itself."""
    orientation = 1 if options.exif == "ignore" else exif_orientation(image)
    return turned_upright(_to_rgb(image, options.contrast), orientation)


def array_to_rgb(array: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return an RGB, RGBA or grey array as RGB [H, W, 3]. Floats stay as they are, and the rest becomes uint8."""
    pixels = np.atleast_3d(array)
    if array.ndim not in (2, 3) or pixels.shape[2] not in (1, 3, 4):
        raise UserError(f"An array must be RGB, RGBA or grey of shape [H, W, channels], not {list(array.shape)}.")
    is_deep_grey = pixels.shape[2] == 1 and pixels.dtype == np.uint16
    if pixels.size == 0 or not (pixels.dtype == np.uint8 or pixels.dtype.kind == "f" or is_deep_grey):
        raise UserError(f"An image must hold uint8, or float in 0..1, not {array.dtype} {list(array.shape)}.")
    if is_deep_grey:
        return to_array(Image.fromarray(pixels[..., 0]), options)
    if pixels.shape[2] == 4 and pixels.dtype == np.uint8:
        return to_array(Image.fromarray(pixels), options)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


def resize_bilinear(pixels: np.ndarray, height: int, width: int, antialias: bool) -> np.ndarray:
    """Resize uint8 [H, W, 3] as torchvision does in training: first the width, then the height, rounding after each."""
    if antialias:
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
    return _resize_rows(_resize_rows(pixels.swapaxes(0, 1), width).swapaxes(0, 1), height)


def turned_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that has yet to be applied; 1 means none."""
    if image.format == "TIFF":  # Pillow turns these while it decodes them
        return 1
    try:
        # The base class reads the header alone; PNG's own method decodes the whole image first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (OSError, ValueError, SyntaxError):  # viewers show such a file as it is stored
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


def _resize_rows(pixels: np.ndarray, count: int) -> np.ndarray:
    """Interpolate `count` rows, each between its two nearest. Pillow cannot: it always antialiases."""
    last = len(pixels) - 1
    if count == len(pixels):
        return pixels
    places = ((np.arange(count) + 0.5) * (len(pixels) / count) - 0.5).clip(0, last)
    above = places.astype(int)
    weights = (places - above).astype(np.float32)[:, None, None]
    upper, lower = pixels[above].astype(np.float32), pixels[np.minimum(above + 1, last)]
    return (upper + (lower - upper) * weights + 0.5).astype(np.uint8)


def _to_rgb(image: Image.Image, contrast: str | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        if contrast == "stretch" and values.max() > values.min():
            black, white = _range_without_outliers(values)
        elif image.mode == "F":
            black, white = 0.0, 1.0 if values.max() <= 1 else 255.0
        else:
            black, white = 0.0, 65535.0
        image = Image.fromarray(((values - black) * (255 / (white - black))).clip(0, 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _range_without_outliers(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and highest value, except that a few dead or hot pixels far from the rest do not count."""
    low, high = np.quantile(values, [0.001, 0.999])
    margin = high - low or np.inf
    return max(values.min(), low - margin), min(values.max(), high + margin)
