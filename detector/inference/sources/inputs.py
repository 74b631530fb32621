"""What the predictor takes from any source, and making that from the images that a Python program holds."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detector.errors import UserError
from detector.inference.sources.image_files import Skipped, find_files
from detector.inference.sources.video import Frame, VideoReader, is_video
from detector.loading.decoding import DecodedImage, decode_image, to_tensor
from detector.portable.pixels import ReadOptions, from_array
from detector.runtime.addresses import ADDRESS, without_secrets
from detector.runtime.log import log


class Input(NamedTuple):
    """An image, and where it comes from. It is a tuple so that a loader's worker can share and pin its tensors."""

    image: DecodedImage
    path: Path | None = None
    id: int = 0  # its index in a split, or the image_id that `predict` writes
    name: str = ""  # its path within `predict`'s source
    frame: Frame | None = None  # if `path` is a video

    @property
    def frame_suffix(self) -> str:
        """What follows the file's name in a message."""
        return f" (frame {self.frame.number})" if self.frame else ""


def inputs_of(images: Any, options: ReadOptions, frame_step: int = 1) -> Iterator[Input]:
    """Yield each image of a path, a PIL image, an array, a tensor or an iterable of these, reading one at a time."""
    if isinstance(images, str | os.PathLike):
        yield from _read_path(Path(images), options, frame_step)
    elif isinstance(images, Image.Image):
        yield Input(DecodedImage(to_tensor(images, options)))
    elif isinstance(images, np.ndarray) and images.ndim < 4:
        yield Input(DecodedImage(torch.from_numpy(from_array(images, options).copy()).permute(2, 0, 1)))
    elif isinstance(images, Tensor) and images.ndim < 4:
        channels = options.channels or 3
        if images.ndim != 3 or not (len(images) == channels or (options.any_bands and images.shape[2] > 4)):
            raise UserError(f"A tensor must be [{channels}, H, W] for this model.channels, not {list(images.shape)}.")
        yield Input(DecodedImage(_checked_pixels(images.detach())))
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            yield from inputs_of(item, options, frame_step)
    else:
        raise UserError(f"An image is a path, a PIL image, an array or a tensor, not a {type(images).__name__}.")


def frames_of(video: VideoReader, options: ReadOptions, frame_step: int) -> Iterator[Input]:
    try:
        for frame, image in video.frames(frame_step):
            yield frame_input(frame, image, video.path, options)
    except MemoryError as error:
        raise UserError(f"{video.path} has a frame that does not fit in memory.") from error


def frame_input(frame: Frame, image: Image.Image, video: Path, options: ReadOptions) -> Input:
    return Input(DecodedImage(to_tensor(image, options, str(video))), video, frame=frame)


def one_image(image: Any, frame: int = 0) -> Tensor:
    """Return a single image of any form, or that frame of a video, as uint8 on the CPU, to draw on."""
    inputs = list(
        islice(inputs_of(image, ReadOptions(contrast="stretch", any_bands=True), frame_step=max(frame, 1)), 2)
    )
    if len(inputs) != 1 or inputs[0].frame:
        is_one_video = all(one.frame and one.path == inputs[0].path for one in inputs)
        inputs = [one for one in inputs if is_one_video and one.frame and one.frame.number == frame]
    if not inputs:
        raise UserError(f"Pass exactly one image, or a video that has frame {frame}.")
    return as_bytes(inputs[0].image.pixels)


def as_bytes(pixels: Tensor) -> Tensor:
    return pixels.cpu() if pixels.dtype == torch.uint8 else (pixels.cpu() * 255).round().clamp(0, 255).byte()


def _read_path(source: Path, options: ReadOptions, frame_step: int) -> Iterator[Input]:
    """Read a file, or those of a folder or a glob. Among several, a video that cannot be read is skipped."""
    if ADDRESS.match(str(source)) and not os.path.exists(source):  # noqa: PTH110
        raise UserError(f"{without_secrets(str(source))} is an address. Give it to detector.stream, by itself.")
    skipped = Skipped()
    paths = find_files(source, skipped)
    for line in skipped.lines():
        log.warning(line)
    for path in paths:
        if not is_video(path):
            yield Input(decode_image(path, options), path)
            continue
        try:
            with closing(VideoReader(path)) as video:
                yield from frames_of(video, options, frame_step)
        except UserError as error:
            if len(paths) == 1:
                raise
            log.warning(f"Skipped: {error}")


def _checked_pixels(image: Tensor) -> Tensor:
    if image.numel() == 0 or (image.dtype != torch.uint8 and not image.is_floating_point()):
        raise UserError(f"An image must hold uint8, or float in 0..1, not {image.dtype} {list(image.shape)}.")
    return image
