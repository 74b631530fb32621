"""What the predictor takes from any source, and making that from the images that a Python program holds."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detector.data.images import DecodedImage, decode_image, to_tensor
from detector.data.pixels import ReadOptions
from detector.errors import UserError
from detector.inference.image_files import find_images


class Input(NamedTuple):
    """An image, and where it comes from. It is a tuple so that a loader's worker can share and pin its tensors."""

    image: DecodedImage
    path: Path | None = None
    id: int = 0  # its index in a split, or the image_id that `predict` writes
    name: str = ""  # its path within `predict`'s source
    full_size: Tensor | None = None  # for a picture, if `image` was decoded at a reduced size


def inputs_of(images: Any, options: ReadOptions) -> Iterator[Input]:
    """Yield each image of a path, a PIL image, an array, a tensor or an iterable of these, reading one at a time."""
    if isinstance(images, str | os.PathLike):
        yield from (Input(decode_image(path, options), path) for path in find_images(Path(images)))
    elif isinstance(images, Image.Image):
        yield Input(DecodedImage(to_tensor(images, options)))
    elif isinstance(images, np.ndarray) and images.ndim < 4:
        yield Input(DecodedImage(_from_array(images, options)))
    elif isinstance(images, Tensor) and images.ndim < 4:
        if images.ndim != 3 or len(images) != 3:
            raise UserError(f"A tensor must be RGB of shape [3, H, W], not {list(images.shape)}.")
        yield Input(DecodedImage(_checked_pixels(images.detach())))
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            yield from inputs_of(item, options)
    else:
        raise UserError(f"An image is a path, a PIL image, an array or a tensor, not a {type(images).__name__}.")


def one_image(image: Any) -> Tensor:
    """Return a single image of any form as uint8 on the CPU, to draw on."""
    inputs = list(islice(inputs_of(image, ReadOptions(contrast="stretch")), 2))
    if len(inputs) != 1:
        raise UserError("Pass exactly one image.")
    return as_bytes(inputs[0].image.pixels)


def as_bytes(pixels: Tensor) -> Tensor:
    return pixels.cpu() if pixels.dtype == torch.uint8 else (pixels.cpu() * 255).round().clamp(0, 255).byte()


def _from_array(array: np.ndarray, options: ReadOptions) -> Tensor:
    pixels = np.atleast_3d(array)
    if array.ndim < 2 or pixels.shape[2] not in (1, 3, 4):
        raise UserError(f"An array must be RGB, RGBA or grey of shape [H, W, channels], not {list(array.shape)}.")
    if pixels.shape[2] == 1 and pixels.dtype == np.uint16:
        return to_tensor(Image.fromarray(pixels[..., 0]), options)
    if pixels.shape[2] == 4 and pixels.dtype == np.uint8:
        return to_tensor(Image.fromarray(pixels), options)
    return _checked_pixels(torch.from_numpy(pixels[..., :3].copy()).permute(2, 0, 1).expand(3, -1, -1))


def _checked_pixels(image: Tensor) -> Tensor:
    if image.numel() == 0 or (image.dtype != torch.uint8 and not image.is_floating_point()):
        raise UserError(f"An image must hold uint8, or float in 0..1, not {image.dtype} {list(image.shape)}.")
    return image
