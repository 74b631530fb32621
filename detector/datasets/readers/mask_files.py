"""One label image of any depth, palette or colours, as a mask for each of its values."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detector.datasets.readers.mask_edges import hardened, has_soft_edges
from detector.datasets.readers.source import Reading
from detector.errors import UserError
from detector.portable.bands.raster import exif_orientation
from detector.portable.images import DeepSamples, deep_samples, opened_image
from detector.portable.masks import Masks
from detector.portable.pixels import turned_upright

# A value is a pixel's number, or else its red, green and blue in 16 bits each, with this bit. A grey is a number.
COLOUR = 1 << 48
WHITES = (255, 65535)
_PLACES = np.array([32, 16, 0])


class MaskFile(NamedTuple):
    path: Path
    masks: Masks  # one for each value but 0, which is also black and transparent
    values: np.ndarray  # [N]
    indices: dict[int, int]  # if it has a palette, each value's place in it
    is_soft: bool = False  # its edges were hardened, so its values may be a little off
    unlabelled: Sequence[Sequence[float]] = ()  # the boxes of its wide void regions, as x, y, width and height

    def select(self, rows: np.ndarray) -> "MaskFile":
        return self._replace(masks=self.masks[rows], values=self.values[rows])

    def with_zero(self) -> "MaskFile":
        """Add the mask of the value 0, if any pixel has it."""
        zero = Masks.from_label_image(self.masks.label_image() == 0)[0]
        values = np.append(np.zeros(len(zero), np.int64), self.values)
        return self._replace(masks=Masks.concatenate([zero, self.masks]), values=values)


def colour_values(colours: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the values of colours [..., 3], or of numbers [..., 1]."""
    bands = np.moveaxis(np.asarray(colours), -1, 0)
    if (bands == bands[0]).all():
        return bands[0]
    red, green, blue = bands.astype(np.int64)
    return np.where((red == green) & (red == blue), red, COLOUR | red << 32 | green << 16 | blue)


def numbers_of(value: int) -> list[int]:
    """Return a value's red, green and blue, or its one number."""
    return (value >> _PLACES & 0xFFFF).tolist() if value >= COLOUR else [value]


def as_key(value: int) -> str:
    """Write a value as data.mask_background takes it."""
    return str(numbers_of(value)).replace(" ", "") if value >= COLOUR else str(value)


def read_mask_file(path: Path, reading: Reading) -> MaskFile:
    pixels, indices, is_jpeg = _read_pixels(path, reading.config.exif)
    labels = colour_values(pixels)
    masks, values = Masks.from_label_image(labels)
    is_soft = len(values) > 0 if is_jpeg else has_soft_edges(labels, masks, values)
    if is_soft:
        masks, values = Masks.from_label_image(_without_shades(pixels, is_jpeg, path))
        reading.problems.add("masks that are JPEGs or have soft edges, cut at half brightness", path)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise UserError(f"{path} holds fractions, where a mask has 0 for the background and whole numbers for objects.")
    places = {}
    # A palette that has black anywhere but first was made from the colours, so its order means nothing.
    if indices is not None and not is_soft and not indices[labels == 0].any():
        columns, rows, _ = masks.runs[masks.starts[:-1]].T
        places = dict(zip(values.tolist(), indices[rows, columns].tolist()))
    return MaskFile(path, masks, values.astype(np.int64), places, is_soft)


def _read_pixels(path: Path, exif: str) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Return numbers [H, W, 1] or colours [H, W, 3], their places in a palette [H, W], and whether it is a JPEG."""
    if deep := deep_samples(path, exif):
        return _deep_pixels(deep, path), None, False
    with opened_image(path) as file:
        _require_one_page(1 if file.format in ("TIFF", "MPO") else getattr(file, "n_frames", 1), path)
        image = turned_upright(file, 1 if exif == "ignore" else exif_orientation(file))
        is_jpeg = file.format in ("JPEG", "MPO")
        if image.mode.startswith(("I", "F")):
            return _deep_pixels(DeepSamples(np.asarray(image)[..., None], 1, None), path), None, False
        indices = np.asarray(image) if image.mode == "P" else None
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        pixels = np.atleast_3d(np.asarray(image.convert(mode)))
        if indices is not None:
            used = np.flatnonzero(image.histogram())
            if len(image.convert(mode).getcolors() or ()) < len(used):  # the colours do not tell the indices apart
                return indices[..., None], indices, False
    return _without_alpha(pixels) if mode == "RGBA" else pixels, indices, is_jpeg


def _deep_pixels(deep: DeepSamples, path: Path) -> np.ndarray:
    _require_one_page(deep.pages, path)
    pixels, bands = deep.values, deep.values.shape[2]
    if pixels.dtype.kind == "f" or deep.no_data is not None:
        pixels = np.where(~np.isfinite(pixels) | (pixels == deep.no_data), 0, pixels)
    if bands == 1 or (pixels == pixels[..., :1]).all():
        return pixels[..., :1] * 1
    if pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = (pixels * 255).round()
    has_alpha = bands in (2, 4) and pixels[..., -1].max() in WHITES
    if not (bands == 3 or has_alpha) or (pixels != pixels.astype(np.uint16)).any():
        raise UserError(f"{path} has {bands} bands that are no colours. Save a mask with one value for each pixel.")
    return _without_alpha(pixels.astype(np.uint16)) if has_alpha else pixels.astype(np.uint16)


def _require_one_page(pages: int, path: Path) -> None:
    if pages > 1:
        raise UserError(f"{path} is a stack of {pages} images. Save each plane's mask as a file of its own.")


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    """Make what is transparent 0. Where the colours say nothing, the last band is the mask."""
    colours, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == alpha.max():
        return colours * (alpha > 0)
    labels, shown = colour_values(colours), alpha[..., 0] > alpha.max() // 2
    paints = np.unique(labels[alpha[..., 0] > 0])
    is_cut_out = (labels[1:] != labels[:-1])[shown[1:]].sum() > shown.sum() / 2 and len(paints) > 16  # of a photo
    if is_cut_out or (len(paints) == 1 and paints[0] in (0, *WHITES)):
        return alpha
    black = shown & (labels == 0)
    if black.sum() < (~shown).sum():  # it is one paint among others, and must differ from the background
        colours = np.where(black[..., None], np.array([0, 0, 1], colours.dtype), colours)
    return colours * shown[..., None]


def _without_shades(pixels: np.ndarray, is_jpeg: bool, path: Path) -> np.ndarray:
    """Return the values [H, W] that a mask had before it was smoothed or compressed."""
    if (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    plain = hardened(pixels, is_jpeg)
    if is_jpeg and (plain is None or pixels.max() < 32 or (pixels.shape[2] == 1 and len(plain[0]) > 2)):
        raise UserError(
            f"{path} is a JPEG that is not black and white or in a few plain colours, so its labels are lost. "
            "Save masks as PNG."
        )
    if plain is None:
        raise UserError(f"{path} has shades all over, like a photo, where a mask has areas of one value.")
    colours, chosen = plain
    if is_jpeg:  # so that a colour is the same in all files
        colours = np.minimum((colours / 32).round() * 32, 255)
    elif pixels.dtype.kind == "f" and colours.max() <= 1:
        colours = (colours * 255).round()
    return colour_values(colours.round().astype(np.int64))[chosen]
