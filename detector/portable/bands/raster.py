"""An image's samples and what its file says of them, and which of its bands a model gets."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import ExifTags, Image

from ..user_error import UserError
from .contrast import to_bytes

# Whether the last band is transparency. Most programs mark any fourth band of a TIFF so, which makes it only possible.
Alpha = Literal["no", "possible", "stated", "premultiplied"]
UNNAMED_PAGES = "pages"

_OPAQUE = 0.97  # of white; editors leave an alpha of 250 where they mean 255
_MOST_TRANSLUCENT = {"possible": 0.1, "stated": 0.5, "premultiplied": 0.5}  # as a share of the pixels
_NOISE = 0.04  # of the range: what compression leaves in a blank region


@dataclass(frozen=True)
class Raster:
    """An opened image. Only `read` decodes it."""

    height: int
    width: int
    bands: int  # of all pages together, with alpha
    read: Callable[[], np.ndarray]  # [H, W, bands], in the file's own dtype
    is_colour: bool = False  # the first three bands are red, green and blue
    alpha: Alpha = "no"
    pages: int = 1
    stack: str = ""  # what the pages are, like "depths", unless the file calls them bands
    no_data: float | None = None
    orientation: int = 1  # EXIF's, which has yet to be applied
    is_whole: bool = False  # the file is known not to be cut off

    @property
    def is_ambiguous(self) -> bool:
        """Whether only `model.channels` can say that the pages are bands. Three unnamed ones are a colour picture."""
        return bool(self.stack) and (self.stack, self.bands) != (UNNAMED_PAGES, 3)

    def may_fit(self, channels: int | None) -> bool:
        """Tell from the header whether a model with this `model.channels` may take the image."""
        if channels is None and self.is_ambiguous:
            return False
        counts = {self.bands, self.bands - (self.alpha != "no")}
        return (channels or 3) in counts or ((channels or 3) in (1, 3) and not counts.isdisjoint((1, 3)))

    def misfit(self, name: str, channels: int | None) -> UserError:
        takes = f"takes {channels} (model.channels={channels})" if channels else "takes RGB or grey"
        if self.stack:
            cause = (
                "that may be bands, depths or times" if self.stack == UNNAMED_PAGES else f"that it calls {self.stack}"
            )
            count = self.pages if self.pages > 1 else self.bands
            return UserError(
                f"{name} is a stack of {count} pages {cause}, and the model {takes}. "
                f"If they are bands of {self.width}x{self.height} pixels, train with model.channels={self.bands}. "
                "Otherwise save each page as a file."
            )
        last = ", of which the last does not behave as transparency" * (self.alpha != "no" and self.may_fit(channels))
        return UserError(
            f"{name} has {self.bands} band{'s' * (self.bands > 1)}{last}, but the model {takes}. "
            f"Use a model that was trained with model.channels={self.bands}, or save the image with the model's bands."
        )


def model_bands(raster: Raster, name: str, channels: int | None, contrast: str | None, any_bands: bool) -> np.ndarray:
    """Return uint8 [H, W, channels], or raise if the image has other bands. With `any_bands`, return those then."""
    wanted = channels or 3
    if not (any_bands or raster.may_fit(channels)):
        raise raster.misfit(name, channels)
    values, opacity = raster.read(), None
    if raster.alpha != "no" and raster.bands != wanted:
        behaves = ends_in_transparency(values, raster.alpha)
        if raster.alpha != "possible" and not behaves and not any_bands:
            warnings.warn(
                "An image's last band is marked as transparency and is read so, but it looks like data. "
                f"If it is, train with model.channels={raster.bands}.",
                stacklevel=1,
            )
        if behaves or (raster.alpha != "possible" and not any_bands):
            values, opacity = values[..., :-1], _opacity(values[..., -1], raster.alpha)
    is_shown = None if opacity is None else opacity > 0
    pixels = to_bytes(values, contrast, raster.is_colour, raster.no_data, is_shown)
    if opacity is not None:
        pixels = _over_white(pixels, opacity, raster.alpha == "premultiplied")
    if (pixels.shape[2], wanted) == (1, 3):
        return pixels.repeat(3, axis=2)
    if (pixels.shape[2], wanted) == (3, 1) and (pixels == pixels[..., :1]).all():
        return pixels[..., :1]
    if pixels.shape[2] != wanted and not any_bands:
        raise raster.misfit(name, channels)
    return pixels


def ends_in_transparency(values: np.ndarray, alpha: Alpha) -> bool:
    """Tell whether the last band behaves as alpha does: it is constant, or opaque and clear with thin edges between."""
    band = values[..., -1]
    top = band.max()
    if top == band.min():
        return True
    if not (top >= _OPAQUE * 255 if band.dtype == np.uint8 else top in (1, 255, 65535)):
        return False
    clear = band == 0
    opaque_share, clear_share = (np.count_nonzero(where) / band.size for where in (band >= _OPAQUE * top, clear))
    if 1 - opaque_share - clear_share > _MOST_TRANSLUCENT[alpha]:
        return False
    if alpha != "possible":
        return True
    if not clear_share:
        return bool(opaque_share == 1)
    # A band of data may be black and white too, but then the other bands go on where it is black.
    others = np.nan_to_num(values[..., :-1])
    hidden = np.quantile(others[clear].astype(float), [0.001, 0.999], axis=0)
    is_blank = np.ptp(hidden, axis=0).max() <= _NOISE * (float(others.max()) - float(others.min()))
    return bool(is_blank or opaque_share > 0.5)


def _opacity(band: np.ndarray, alpha: Alpha) -> np.ndarray | None:
    """Return an alpha band as bytes [H, W], or None if it hides nothing."""
    top = band.max()
    white = 255 if band.dtype == np.uint8 else 1 if top <= 1 else 255 if top <= 255 else 65535
    if band.min() >= (top if alpha == "possible" else white):  # a constant one is mere padding
        return None
    return (
        band if band.dtype == np.uint8 else (np.nan_to_num(band) * (255 / white)).clip(0, 255).round().astype(np.uint8)
    )


def _over_white(pixels: np.ndarray, opacity: np.ndarray, is_premultiplied: bool) -> np.ndarray:
    weights = opacity[..., None].astype(np.uint16)
    painted = pixels if is_premultiplied else (pixels * weights + 127) // 255
    return (painted + (255 - weights)).clip(max=255).astype(np.uint8)


def exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that has yet to be applied; 1 means none."""
    if image.format == "TIFF":  # Pillow turns these while it decodes them
        return 1
    try:
        # The base class reads the header alone; PNG's own method decodes the whole image first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (OSError, ValueError, SyntaxError):  # viewers show such a file as it is stored
        return 1
    return int(orientation) if orientation in range(2, 9) else 1


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn [H, W, bands] as an EXIF orientation says."""
    values = values.swapaxes(0, 1) if orientation >= 5 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
