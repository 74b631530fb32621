"""The images that `predict` is given, in any form, as tensors [3, H, W]."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detector.data.images import IMAGE_SUFFIXES, read_image, to_tensor
from detector.errors import UserError


def find_images(source: Path) -> list[Path]:
    """The file itself, or the images under a folder or at a glob, sorted."""
    source = source.expanduser()
    if source.is_file():
        return [source]
    pattern = f"{glob.escape(str(source))}/**" if source.is_dir() else str(source)
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    paths = sorted(path for path in matches if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir())
    if not paths:
        raise UserError(f"There is no image at {source}.")
    return paths


def each_image(images: Any, contrast: str | None) -> Iterator[tuple[Tensor, Path | None]]:
    """Each image and its file, if it has one. Files are read one at a time."""
    if isinstance(images, str | os.PathLike):
        yield from ((read_image(path, contrast=contrast), path) for path in find_images(Path(images)))
    elif isinstance(images, Image.Image):
        yield to_tensor(images, contrast=contrast), None
    elif isinstance(images, np.ndarray) and images.ndim < 4:
        yield _from_array(images, contrast), None
    elif isinstance(images, Tensor) and images.ndim < 4:
        if images.ndim != 3 or len(images) != 3:
            raise UserError(f"A tensor must be RGB of shape [3, H, W], not {list(images.shape)}.")
        yield _checked_pixels(images.detach()), None
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            yield from each_image(item, contrast)
    else:
        raise UserError(f"An image is a path, a PIL image, an array or a tensor, not a {type(images).__name__}.")


def one_image(image: Any) -> Tensor:
    """As uint8 on the CPU."""
    found = each_image(image, "stretch")
    pixels, _ = next(found, (None, None))
    if pixels is None or next(found, None):
        raise UserError("Pass exactly one image.")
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
