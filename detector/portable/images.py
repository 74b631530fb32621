"""Reading image files, with errors that name the file."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from .bands.decoders import TIFF_START, deep_colour, opened_tiff
from .bands.raster import Raster, upright
from .pixels import ReadOptions, exif_orientation, raster_of, request_reduced_decoding, to_array
from .user_error import UserError

if TYPE_CHECKING:
    from detector.config.model import ModelConfig

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif"),
    *(".jp2", ".j2k", ".jpf", ".jpx", *HEIF_SUFFIXES),
)
RAW_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2", ".rwl", ".raw"),
    *(".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".kdc", ".dcr", ".mrw", ".gpr"),
)
NEEDS_HEIF = "HEIF photos need pi-heif. Run: pip install pi-heif"
NEEDS_DEVELOPING = "A camera's raw files are not read. Export them as JPEG or TIFF."
MAX_PIXELS = 300_000_000
_BANDS_AT_MAX_PIXELS = 4  # an image with more may have as many values

# Only these are tried, since Pillow's other decoders include one that starts Ghostscript.
_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES})
_HEIF_START = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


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


class DeepSamples(NamedTuple):
    values: np.ndarray  # [H, W, bands], in the file's own dtype
    pages: int  # which are joined in the bands
    no_data: float | None


def read_options(model: "ModelConfig", exif: str = "auto") -> ReadOptions:
    """Return how images are read for this model. Tiles need every pixel."""
    limits = None if model.tile else (model.min_size, model.max_size)
    return ReadOptions(exif, model.contrast, limits, model.channels)


def picture_options(model: "ModelConfig") -> ReadOptions:
    """Return how images are read to be shown: in full, and whatever their bands."""
    return ReadOptions(contrast=model.contrast or "stretch", channels=model.channels, any_bands=True)


def decode_array(path: str | Path, options: ReadOptions) -> tuple[np.ndarray, int]:
    """Read a file as uint8 [H, W, channels], perhaps at a reduced size. Also return by what its sides were divided."""
    with _opened_in_full(Path(path)) as image:
        reduction = 1 if isinstance(image, Raster) else request_reduced_decoding(image, options)
        return to_array(image, options, str(path)), reduction


def deep_samples(path: str | Path, exif: str = "auto") -> DeepSamples | None:
    """Return a file's unscaled samples, or None if `opened_image` gives all that it holds."""
    with _opened_in_full(Path(path)) as image:
        if not isinstance(image, Raster):
            return None
        return DeepSamples(
            upright(image.read(), 1 if exif == "ignore" else image.orientation), image.pages, image.no_data
        )


def probe_image(path: str | Path, decode: bool = False) -> tuple[int, int, int]:
    """Return the stored height, width and EXIF orientation. It decodes only on request, or if the end looks cut off."""
    with _opened_in_full(Path(path)) as image:
        if isinstance(image, Raster):
            if decode or not (image.is_whole or _ends_with(path, _END_MARKERS["PNG"])):
                image.read()
            return image.height, image.width, image.orientation
        orientation = exif_orientation(image)
        if decode or not _ends_with(path, _END_MARKERS.get(image.format or "")):
            image.load()
        return image.height, image.width, orientation


@contextmanager
def opened_raster(path: str | Path) -> Iterator[Raster]:
    """Open a file of any kind, to learn its size and its bands."""
    with _opened_in_full(Path(path)) as image:
        yield image if isinstance(image, Raster) else raster_of(image)


def is_animated(path: Path) -> bool:
    if path.suffix.lower() not in (".gif", ".webp", ".png", ".avif"):  # a JPEG's or TIFF's further frames are no video
        return False
    with suppress(UserError), opened_image(path) as image:
        return getattr(image, "is_animated", False)
    return False


@contextmanager
def opened_image(path: str | Path) -> Iterator[Image.Image]:
    """Open a file with Pillow. A fault, while it is decoded too, becomes an error that names it."""
    with _naming_faults(Path(path)), _lifted_limit, _open(Path(path)) as image:
        _require_size(image.height, image.width)
        yield image


@contextmanager
def _opened_in_full(path: Path) -> Iterator[Image.Image | Raster]:
    """Open a file with Pillow where that loses nothing."""
    with _naming_faults(path), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        is_tiff = TIFF_START.match(file.read(4))
        file.seek(0)
        raster = stack.enter_context(opened_tiff(file)) if is_tiff else None
        if raster is None:
            image = stack.enter_context(opened_image(path))
            raster = deep_colour(image, file)
        if raster:
            _require_size(raster.height, raster.width, raster.bands)
        yield raster or image


def _require_size(height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, the limit. Cut it into tiles")
    if height * width * bands > (limit := MAX_PIXELS * _BANDS_AT_MAX_PIXELS):
        raise ValueError(f"its {bands:,} bands or pages have more than {limit:,} values, the limit. Cut it into tiles")


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    if path.suffix.lower() in RAW_SUFFIXES:  # most are TIFF files, of which we would read the small preview
        raise UserError(f"{path}: {NEEDS_DEVELOPING}")
    try:
        yield
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image, or its header is damaged.") from error
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"{path} does not fit in memory.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # the decoders raise all of these
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or str(error).strip()}.") from error


def _open(path: Path) -> Image.Image:
    try:
        return Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        with path.open("rb") as file:
            if not _HEIF_START.match(file.read(12)):  # by its content, since a phone's photo is often renamed to .jpg
                raise
    try:
        import pi_heif
    except ImportError as error:
        raise UserError(f"{path}: {NEEDS_HEIF}") from error
    pi_heif.register_heif_opener()
    return Image.open(path, formats=["HEIF"])


def _ends_with(path: str | Path, marker: bytes | None) -> bool:
    if marker is None:
        return False
    with Path(path).open("rb", buffering=0) as file:
        file.seek(-len(marker), os.SEEK_END)
        return file.read() == marker
