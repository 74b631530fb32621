"""Turning an opened image of any mode or an array into a model's bands, by one rule for training and prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from .bands.raster import Raster, exif_orientation, model_bands, upright
from .user_error import UserError

BRIGHTEST_FLOAT = 4  # sharpening or standardising takes a float image somewhat past 1, and one in 0..255 goes far past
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
    channels: int | None = None  # as `model.channels`; None is RGB
    any_bands: bool = False  # for pictures: an image with other bands comes with those, instead of being refused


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


def to_array(image: Image.Image | Raster, options: ReadOptions, name: str = "The image") -> np.ndarray:
    """Return the upright pixels as uint8 [H, W, channels]."""
    turns = options.exif != "ignore"
    if isinstance(image, Image.Image):
        image = raster_of(turned_upright(image, exif_orientation(image) if turns else 1))
    pixels = model_bands(image, name, options.channels, options.contrast, options.any_bands)
    return np.require(upright(pixels, image.orientation if turns else 1), requirements=("C", "W"))


def raster_of(image: Image.Image) -> Raster:
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
        mode, bands = image.mode, 1
    elif image.has_transparency_data:
        mode, bands = ("LA", 2) if image.mode in ("LA", "La") else ("RGBA", 4)
    else:
        mode, bands = ("L", 1) if image.mode in ("1", "L") else ("RGB", 3)

    def read() -> np.ndarray:
        return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))

    return Raster(image.height, image.width, bands, read, bands > 2, "stated" if bands in (2, 4) else "no")


def from_array(array: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return an array [H, W] or [H, W, bands] as [H, W, channels]. It becomes uint8, but floats in 0..1 may stay."""
    values, wanted = np.atleast_3d(array), options.channels or 3
    name = f"An array {list(array.shape)}, read as [H, W, channels],"
    if array.ndim not in (2, 3):
        raise UserError(f"An array must be of shape [H, W, channels] or [H, W], not {list(array.shape)}.")
    if values.size == 0 or not (values.dtype.kind == "f" or (values.dtype.kind in "ui" and values.itemsize <= 4)):
        raise UserError(
            f"An image must hold uint8, up to 32-bit integers, or float in 0..1, not {array.dtype} {list(array.shape)}."
        )
    height, width, bands = values.shape
    if values.dtype.kind == "f":
        finite = values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)
        is_scaled = np.abs(finite).max() <= BRIGHTEST_FLOAT
        # Floats in other units are samples to a model of bands, and otherwise a mistake that the caller names.
        if is_scaled or not (options.channels or options.any_bands):
            if bands == wanted or (bands, wanted) == (1, 3):
                return finite if bands == wanted else finite.repeat(3, axis=2)
            values = as_uint8(finite)
    raster = Raster(height, width, bands, lambda: values, bands in (3, 4), "possible" if bands in (2, 4) else "no")
    return to_array(raster, options, name)


def as_uint8(pixels: np.ndarray) -> np.ndarray:
    """Return bytes as they are, and floats in 0..1 as bytes."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.max() > BRIGHTEST_FLOAT:
        raise UserError(f"The image is float and reaches {pixels.max():.0f}. Pass uint8, or divide it by 255.")
    return (pixels * 255).round().clip(0, 255).astype(np.uint8)


def as_picture(pixels: np.ndarray) -> Image.Image:
    """Show uint8 [H, W, channels] in RGB: one band as grey, two as green and magenta, and of more the first three."""
    bands = pixels.shape[2]
    return Image.fromarray(pixels[..., :3] if bands >= 3 else pixels[..., [bands - 1, 0, bands - 1]])


def per_band(values: Sequence[float], channels: int | None) -> list[float]:
    """Return `model.image_mean` or `.image_std` for each band. Where those are RGB's, other bands get their mean."""
    count, mean = channels or 3, sum(values) / len(values)
    return [*values, *[mean] * (count - len(values))] if count >= len(values) else [mean] * count


def resize_bilinear(pixels: np.ndarray, height: int, width: int, antialias: bool) -> np.ndarray:
    """Resize uint8 [H, W, C] as torchvision does in training: first the width, then the height, rounding after each."""
    if antialias:
        # Pillow would take a second or fourth band for alpha.
        parts = [pixels] if pixels.shape[2] == 3 else np.moveaxis(pixels, 2, 0)
        resized = (Image.fromarray(part).resize((width, height), Image.Resampling.BILINEAR) for part in parts)
        return np.dstack(list(map(np.asarray, resized)))
    return _resize_rows(_resize_rows(pixels.swapaxes(0, 1), width).swapaxes(0, 1), height)


def turned_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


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
