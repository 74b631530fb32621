"""Opening the files of which Pillow would lose bits, bands or pages: with tifffile, or with imagecodecs."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from .raster import UNNAMED_PAGES, Alpha, Raster, exif_orientation, upright

TIFF_START = re.compile(rb"II[*+]\0|MM\0[*+]")
_NEEDS_LIBRARIES = "its depth, bands or pages need two more packages. Run: pip install tifffile imagecodecs"

_BITS, _ORIENTATION, _NO_DATA = 258, 274, 42113  # TIFF's tags
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6  # photometric interpretations
_COLOUR_MODELS = (3, 5, 6, 8)  # a palette, CMYK, YCbCr and Lab, which Pillow converts
_FIRST_NEW_CODEC = 33000  # Pillow may lack those from here up, such as JPEG 2000, LERC and Zstandard
_STACK_AXES = {"Z": "depths", "T": "times"}
_MOST_BANDS_AS_COLUMNS = 32
_CODESTREAM = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # JPEG 2000's SIZ, up to the first band's depth


@contextmanager
def opened_tiff(file: BinaryIO) -> Iterator[Raster | None]:
    """Yield a TIFF's picture, without its overviews and thumbnails, or None if Pillow reads all of that."""
    try:
        import tifffile
    except ImportError:  # beside run_model.py
        _require_plain(file)
        yield None
        return
    with _as_value_errors():
        tiff = tifffile.TiffFile(file, _multifile=False)  # OME's metadata may name other files
    with tiff:
        with _as_value_errors():
            raster = _tiff_raster(tiff)
        yield raster


def deep_colour(image: Image.Image, file: BinaryIO) -> Raster | None:
    """Return a PNG, JPEG 2000 or PPM of which Pillow would keep only 8 bits."""
    if image.format not in ("PNG", "JPEG2000", "PPM") or image.mode not in ("RGB", "RGBA", "LA"):
        return None
    head = file.read(2**16 if image.format == "JPEG2000" else 32)
    bands = len(image.mode)
    if image.format == "PNG" and head[24] == 16:
        bands = 2 if head[25] == 4 else bands  # Pillow opens grey with alpha as RGBA
        decode = partial(_decoded, "png_decode", file)
    elif image.format == "JPEG2000" and (size := _CODESTREAM.search(head)) and size[1][0] & 0x7F >= 8:
        decode = partial(_decoded, "jpeg2k_decode", file)
    elif head.startswith(b"P6") and (tile := image.tile[0])[0] == "ppm" and tile[3][-1] > 255:  # type: ignore
        decode = partial(np.fromfile, file, ">u2", image.height * image.width * 3, offset=tile[2])
    else:
        return None

    def read() -> np.ndarray:
        file.seek(0)
        return decode().reshape(image.height, image.width, -1)[..., :bands]

    alpha: Alpha = "no" if bands == 3 else "stated"
    return Raster(image.height, image.width, bands, read, bands > 2, alpha, orientation=exif_orientation(image))


def _tiff_raster(tiff: Any) -> Raster | None:
    pages = _full_size_pages(tiff)
    first, (axes, shape) = pages[0], _layout(tiff, pages)
    count = math.prod(side for axis, side in zip(axes, shape) if axis not in "YXS")
    if count == 1 and first.index == 0 and _suits_pillow(first):
        return None
    if any(page.dtype is None or page.dtype.kind not in "buif" for page in pages):
        raise ValueError("its samples are not real numbers")
    if any(sum(piece) > tiff.filehandle.size for page in pages for piece in zip(page.dataoffsets, page.databytecounts)):
        raise ValueError("it is cut off")

    parts = pages if count == len(pages) else tiff.series[:1]  # a large stack may describe its first page alone
    size, turned = (first.imagelength, first.imagewidth), _size_if_rows_are_pages(axes, shape, first)
    size, count = (turned, 1) if turned else (size, count)
    bands = sum(part.size for part in parts) // (size[0] * size[1])
    orientation = first.tags.valueof(_ORIENTATION, 1)
    orientation = int(orientation) if orientation in range(1, 9) else 1

    def read() -> np.ndarray:
        with _as_value_errors():
            planes = (
                [tiff.series[0].asarray().reshape(*size, -1)] if turned else [_as_bands(one, size) for one in parts]
            )
        return upright(planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2), orientation)

    may_be_stack = count > 1 or (turned and bands > _MOST_BANDS_AS_COLUMNS)
    others = [axis for axis in axes if axis not in "YXSCE"] if may_be_stack else []
    named = " and ".join(_STACK_AXES[axis] for axis in others if axis in _STACK_AXES)
    is_colour = first.photometric in (_RGB, _YCBCR) and first.samplesperpixel >= 3
    height, width = size[::-1] if orientation >= 5 else size
    return Raster(
        height,
        width,
        bands=bands,
        read=read,
        is_colour=is_colour,
        alpha=_alpha(first, is_colour) if len(pages) == count == 1 else "no",
        pages=count,
        is_whole=True,
        stack=named or (UNNAMED_PAGES if others else ""),
        no_data=float(str(first.tags.valueof(_NO_DATA)).replace(",", ".")) if first.tags.valueof(_NO_DATA) else None,
    )


def _size_if_rows_are_pages(axes: str, shape: tuple[int, ...], page: Any) -> tuple[int, int] | None:
    """Given an array [H, W, bands] and no layout, tifffile writes each row as a page. Return H and W if it has."""
    while len(shape) > 3 and shape[0] == 1:
        axes, shape = axes[1:], shape[1:]
    if axes not in ("QYX", "YXC", "YXS", "YXE") or shape[1:] != page.shape:
        return None
    height, width, bands = shape
    return (height, width) if axes != "QYX" or bands < min(height, width) or height == width != bands else None


def _full_size_pages(tiff: Any) -> list[Any]:
    pages = [page for page in (one.aspage() for one in tiff.pages) if not page.is_mask]
    largest = max(pages, key=lambda page: (not page.is_reduced, page.imagelength * page.imagewidth))
    size = largest.imagelength, largest.imagewidth
    # tifffile only logs a link to a page that is not there. Some cameras end their single page with one.
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)) and (len(pages) > 1 or tiff.is_shaped or tiff.is_imagej):
        raise ValueError("it is cut off")
    pages = [page for page in pages if page.is_reduced == largest.is_reduced]
    pages = [page for page in pages if 2 * page.imagelength * page.imagewidth > size[0] * size[1]]
    if any((page.imagelength, page.imagewidth) != size for page in pages):
        raise ValueError("its pages are pictures of several sizes. Save each as a file of its own")
    return pages


def _layout(tiff: Any, pages: list[Any]) -> tuple[str, tuple[int, ...]]:
    """Return tifffile's axes and their lengths. Metadata counts only if it fits the pages: editors leave it stale."""
    first = pages[0]
    if len(pages) > 1 or tiff.is_shaped or tiff.is_imagej or tiff.is_stk:
        series = tiff.series[0]
        if series.is_truncated or series.size == sum(page.size for page in pages):
            return series.axes, series.shape
    return "I" + first.axes, (len(pages), *first.shape)


def _suits_pillow(page: Any) -> bool:
    """Whether it is an everyday picture, which is thus read the same with and without tifffile."""
    if page.bitspersample in (1, 2, 4) or page.photometric in _COLOUR_MODELS:
        return (page.photometric, page.bitspersample) != (_PALETTE, 16)  # that is grey with a table to show it by
    if page.dtype != np.uint8 or page.samplesperpixel != (3 if page.photometric == _RGB else 1):
        return False
    is_everyday = page.compression < _FIRST_NEW_CODEC and not page.parent.is_bigtiff
    return page.photometric == _WHITE_IS_ZERO or (page.photometric in (_GREY, _RGB) and is_everyday)


def _alpha(page: Any, is_colour: bool) -> Alpha:
    kind = page.extrasamples[-1] if page.extrasamples and page.samplesperpixel > 1 else None
    if kind == 1:
        return "premultiplied"
    return "possible" if kind == 2 or (is_colour and page.samplesperpixel == 4) else "no"


def _as_bands(part: Any, size: tuple[int, int]) -> np.ndarray:
    """Decode a page or a series as [H, W, bands]."""
    values = np.moveaxis(part.asarray(maxworkers=1), [part.axes.index("Y"), part.axes.index("X")], [0, 1])
    return values.reshape(*size, -1) * np.uint8(255) if values.dtype == bool else values.reshape(*size, -1)


def _require_plain(file: BinaryIO) -> None:
    try:
        with Image.open(file, formats=["TIFF"]) as image:
            tags, is_stack = image.tag_v2, image.is_animated  # type: ignore[attr-defined]
    except (OSError, ValueError) as error:
        raise ValueError(_NEEDS_LIBRARIES) from error
    bits = tags.get(_BITS, (1,))
    has_bytes = max(bits) <= 8 and (len(bits) in (1, 3) or image.mode == "CMYK")
    if is_stack or not (has_bytes or (image.mode.startswith("I;16") and _NO_DATA not in tags)):
        raise ValueError(_NEEDS_LIBRARIES)


def _decoded(codec: str, file: BinaryIO) -> np.ndarray:
    with _as_value_errors():
        return getattr(import_module("imagecodecs"), codec)(file.read())


@contextmanager
def _as_value_errors() -> Iterator[None]:
    """In a damaged file these libraries trip over anything."""
    try:
        yield
    except ImportError as error:
        raise ValueError(_NEEDS_LIBRARIES) from error
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, struct.error) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from error
