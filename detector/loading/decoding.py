"""Images as tensors."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from detector.portable.images import decode_array
from detector.portable.pixels import ReadOptions, as_picture, to_array

_DEFAULT_OPTIONS = ReadOptions()


class DecodedImage(NamedTuple):
    pixels: torch.Tensor  # [C, H, W]
    reduction: int = 1  # the file's sides are this many times as long

    @staticmethod
    def of(pixels: np.ndarray, reduction: int = 1) -> "DecodedImage":
        """Wrap an array [H, W, C]."""
        return DecodedImage(torch.from_numpy(pixels).permute(2, 0, 1), reduction)

    @property
    def original_size(self) -> tuple[int, int]:
        """The height and width at full size, which boxes refer to."""
        return self.pixels.shape[1] * self.reduction, self.pixels.shape[2] * self.reduction


def decode_image(path: str | Path, options: ReadOptions = _DEFAULT_OPTIONS) -> DecodedImage:
    """Read a file, at a reduced size if the options allow that."""
    return DecodedImage.of(*decode_array(path, options))


def to_tensor(image: Image.Image, options: ReadOptions = _DEFAULT_OPTIONS, name: str = "The image") -> torch.Tensor:
    """Return the pixels as uint8 [C, H, W]."""
    return DecodedImage.of(to_array(image, options, name)).pixels


def to_picture(pixels: torch.Tensor) -> Image.Image:
    """Return a copy of uint8 [C, H, W] as an RGB image of Pillow's."""
    return as_picture(pixels.permute(1, 2, 0).cpu().numpy())
