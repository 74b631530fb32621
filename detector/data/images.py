"""Image files of any mode as RGB, by one rule for training and prediction."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from detector.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif")
MAX_PIXELS = 300_000_000
Limits = tuple[float, float]  # on the short and the long side of a resized image

# Only these are tried, since Pillow's other decoders include one that starts Ghostscript.
_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES})
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _LiftedLimit:
    """Lifts Pillow's global pixel limit, which refuses 200-megapixel photos, while any thread reads an image here."""

    def __init__(self) -> None:
        self._lock, self._readers = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                Image.MAX_IMAGE_PIXELS = self._limit


_lifted_limit = _LiftedLimit()


class Reduced(NamedTuple):
    pixels: torch.Tensor
    factor: int = 1  # by which the file's sides are longer


def read_image(path: str | Path, exif: str = "auto", contrast: str | None = None) -> torch.Tensor:
    return read_reduced(path, None, exif, contrast).pixels


def read_reduced(path: str | Path, limits: Limits | None, exif: str = "auto", contrast: str | None = None) -> Reduced:
    """A JPEG is decoded at a half, a quarter or an eighth of its size, if resizing to `limits` would shrink it more."""
    with _opened(path) as image:
        width, height = image.size
        scale = min(limits[0] / min(image.size), limits[1] / max(image.size)) if limits else 1
        # Only a factor that divides both sides leaves the resized size and the boxes' places exactly as they were.
        if factors := [one for one in (8, 4, 2) if one * scale <= 1 and width % one == height % one == 0]:
            image.draft(None, (width // factors[0], height // factors[0]))  # other formats ignore this
        factor = width // image.width
        return Reduced(to_tensor(image, exif, contrast), factor)


def to_tensor(image: Image.Image, exif: str = "auto", contrast: str | None = None) -> torch.Tensor:
    """uint8 RGB [3, H, W], turned as a viewer shows it unless `exif` is "ignore". `contrast` is model.contrast."""
    orientation = 1 if exif == "ignore" else _orientation(image)
    rgb = _to_rgb(image, contrast)
    pixels = np.array(rgb.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else rgb)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def probe_image(path: str | Path, decode: bool = False) -> tuple[int, int, int]:
    """The stored height and width and the EXIF orientation. Decodes only on request or if the file's end is amiss."""
    with _opened(path) as image:
        orientation = _orientation(image)
        if decode or not _ends_with(path, _END_MARKERS.get(image.format or "")):
            image.load()
        return image.height, image.width, orientation


def is_animated(path: Path) -> bool:
    if path.suffix.lower() not in (".gif", ".webp", ".png", ".avif"):  # a JPEG's or TIFF's further frames are no film
        return False
    with suppress(UserError), _opened(path) as image:
        return getattr(image, "is_animated", False)
    return False


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with _lifted_limit, Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, the limit. Cut it into tiles")
            yield image
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image, or its header is damaged.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's decoders raise all of these
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _ends_with(path: str | Path, marker: bytes | None) -> bool:
    if marker is None:
        return False
    with Path(path).open("rb", buffering=0) as file:
        file.seek(-len(marker), os.SEEK_END)
        return file.read() == marker


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these while it decodes them
        return 1
    try:
        # The base class reads the header alone; PNG's own method decodes the whole image first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (OSError, ValueError, SyntaxError):  # viewers show such a file as it is stored
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


def _filled_range(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, except that a few dead or hot pixels far from the rest do not count."""
    low, high = np.quantile(values, [0.001, 0.999])
    reach = high - low or np.inf
    return max(values.min(), low - reach), min(values.max(), high + reach)


def _to_rgb(image: Image.Image, contrast: str | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        black, white = 0.0, 65535.0 if image.mode != "F" else 1.0 if values.max() <= 1 else 255.0
        if contrast == "stretch" and values.max() > values.min():
            black, white = _filled_range(values)
        image = Image.fromarray(((values - black) * (255 / (white - black))).clip(0, 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
