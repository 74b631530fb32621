"""Reading image files, with errors that name the file."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, UnidentifiedImageError

from .pixels import ReadOptions, exif_orientation, request_reduced_decoding, to_array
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


def read_options(model: "ModelConfig", exif: str = "auto") -> ReadOptions:
    """Return how images are read for this model. Tiles need every pixel."""
    return ReadOptions(exif, model.contrast, None if model.tile else (model.min_size, model.max_size))


def decode_array(path: str | Path, options: ReadOptions) -> tuple[np.ndarray, int]:
    """Read a file as uint8 RGB [H, W, 3], perhaps at a reduced size. Also return by what its sides were divided."""
    with opened_image(path) as image:
        reduction = request_reduced_decoding(image, options)
        return to_array(image, options), reduction


def probe_image(path: str | Path, decode: bool = False) -> tuple[int, int, int]:
    """Return the stored height, width and EXIF orientation. It decodes only on request, or if the end looks cut off."""
    with opened_image(path) as image:
        orientation = exif_orientation(image)
        if decode or not _ends_with(path, _END_MARKERS.get(image.format or "")):
            image.load()
        return image.height, image.width, orientation


def is_animated(path: Path) -> bool:
    if path.suffix.lower() not in (".gif", ".webp", ".png", ".avif"):  # a JPEG's or TIFF's further frames are no video
        return False
    with suppress(UserError), opened_image(path) as image:
        return getattr(image, "is_animated", False)
    return False


@contextmanager
def opened_image(path: str | Path) -> Iterator[Image.Image]:
    """Open a file with Pillow. A fault, while it is decoded too, becomes an error that names it."""
    try:
        with _lifted_limit, _open(Path(path)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, the limit. Cut it into tiles")
            yield image
    except UnidentifiedImageError as error:
        is_tiff = str(path).lower().endswith((".tif", ".tiff"))
        hint = " If it has 64 bits a value, save it with 32 or fewer." if is_tiff else ""
        raise UserError(f"{path} is not an image, or its header is damaged.{hint}") from error
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"{path} does not fit in memory.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # Pillow's decoders raise all of these
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or str(error).strip()}.") from error


def _open(path: Path) -> Image.Image:
    if path.suffix.lower() in RAW_SUFFIXES:  # most are TIFF files, of which Pillow would read the small preview
        raise UserError(f"{path}: {NEEDS_DEVELOPING}")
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
