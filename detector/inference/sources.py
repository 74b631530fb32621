"""The images that `predict` is given, in any form, as tensors [3, H, W]."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detector.data.images import IMAGE_SUFFIXES, Limits, Reduced, is_animated, read_reduced, to_tensor
from detector.data.problems import some
from detector.errors import UserError
from detector.runtime.log import log

_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mts")
_RECIPE = "docs/prediction.md shows under 'Video' how to detect in each frame."


def find_images(source: Path) -> list[Path]:
    """The file itself, or the images under a folder or at a glob, sorted."""
    source = source.expanduser()
    pattern = f"{glob.escape(str(source))}/**" if source.is_dir() else str(source)
    files = [source] if source.is_file() else sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    videos = [path for path in files if path.suffix.lower() in _VIDEO_SUFFIXES]
    paths = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()]
    if source.is_file() and not videos:
        paths = files
    if not paths:
        raise UserError(f"{videos[0]} is a video. {_RECIPE}" if videos else f"There is no image at {source}.")
    if videos:
        log.info(f"Videos are left out: {some(videos, most=3)}. {_RECIPE}")
    if animated := list(filter(is_animated, paths)):
        log.info(f"Only the first of several frames is read: {some(animated, most=3)}. {_RECIPE}")
    return paths


def source_folder(source: Path) -> Path:
    """The folder itself, a file's parent, or a glob's folders before its first wildcard."""
    source = source.expanduser()
    if source.exists():
        return source if source.is_dir() else source.parent
    return Path(*takewhile(lambda part: not glob.has_magic(part), source.parts))


def each_image(
    images: Any, contrast: str | None, limits: Limits | None = None
) -> Iterator[tuple[Reduced, Path | None]]:
    """Each image and its file, if it has one. Files are read one at a time."""
    if isinstance(images, str | os.PathLike):
        yield from ((read_reduced(path, limits, contrast=contrast), path) for path in find_images(Path(images)))
    elif isinstance(images, Image.Image):
        yield Reduced(to_tensor(images, contrast=contrast)), None
    elif isinstance(images, np.ndarray) and images.ndim < 4:
        yield Reduced(_from_array(images, contrast)), None
    elif isinstance(images, Tensor) and images.ndim < 4:
        if images.ndim != 3 or len(images) != 3:
            raise UserError(f"A tensor must be RGB of shape [3, H, W], not {list(images.shape)}.")
        yield Reduced(_checked_pixels(images.detach())), None
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            yield from each_image(item, contrast, limits)
    else:
        raise UserError(f"An image is a path, a PIL image, an array or a tensor, not a {type(images).__name__}.")


def one_image(image: Any) -> Tensor:
    """As uint8 on the CPU."""
    found = list(islice(each_image(image, "stretch"), 2))
    if len(found) != 1:
        raise UserError("Pass exactly one image.")
    return as_bytes(found[0][0].pixels)


def as_bytes(pixels: Tensor) -> Tensor:
    return pixels.cpu() if pixels.dtype == torch.uint8 else (pixels.cpu() * 255).round().clamp(0, 255).byte()


def _from_array(array: np.ndarray, contrast: str | None) -> Tensor:
    pixels = np.atleast_3d(array)
    if array.ndim < 2 or pixels.shape[2] not in (1, 3, 4):
        raise UserError(f"An array must be RGB, RGBA or grey of shape [H, W, channels], not {list(array.shape)}.")
    if pixels.shape[2] == 1 and pixels.dtype == np.uint16:
        return to_tensor(Image.fromarray(pixels[..., 0]), contrast=contrast)
    if pixels.shape[2] == 4 and pixels.dtype == np.uint8:
        return to_tensor(Image.fromarray(pixels))
    return _checked_pixels(torch.from_numpy(pixels[..., :3].copy()).permute(2, 0, 1).expand(3, -1, -1))


def _checked_pixels(image: Tensor) -> Tensor:
    if image.numel() == 0 or (image.dtype != torch.uint8 and not image.is_floating_point()):
        raise UserError(f"An image must hold uint8, or float in 0..1, not {image.dtype} {list(image.shape)}.")
    return image
