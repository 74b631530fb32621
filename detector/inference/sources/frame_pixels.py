"""A decoded frame as a player shows it: in RGB, cropped, upright and with square pixels."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from detector.errors import UserError

if TYPE_CHECKING:
    import av

_UNSPECIFIED, _RESERVED, _YCGCO = 2, 3, 8  # colour matrices, as ITU-T H.273 numbers them
# By the signs of a, b, c and d in the display matrix, which maps (x, y) to (a x + c y, b x + d y).
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class FrameConverter:
    """For the frames of one track. It still works once their container is closed."""

    def __init__(self, path: Path, container: "av.container.InputContainer", stream: "av.VideoStream") -> None:
        import av

        self._path, self._stretch = path, stream.sample_aspect_ratio or 1
        self._crop = _stated_crop(container, stream.index)
        self._reformatter = av.video.reformatter.VideoReformatter()

    def as_shown(self, frame: "av.VideoFrame") -> Image.Image:
        stretch = self._stretch
        pixels = self._pixels(frame, max(1, round(frame.width * stretch)))
        left, right, top, bottom = self._crop
        cropped = pixels[top : frame.height - bottom, round(left * stretch) : round((frame.width - right) * stretch)]
        is_sound = left + right < frame.width and top + bottom < frame.height and cropped.size
        image = Image.fromarray(cropped if is_sound else pixels)
        transpose = _transpose_of(frame)
        return image if transpose is None else image.transpose(transpose)

    def _pixels(self, frame: "av.VideoFrame", width: int) -> np.ndarray:
        """Return the frame at that width as RGB bytes, or as 16-bit grey if it is such."""
        import av

        matrix, is_grey = frame.colorspace, frame.format.name.startswith("gray")
        if is_grey or matrix in (_RESERVED, _YCGCO):  # FFmpeg refuses these tags even where it needs no matrix
            frame.colorspace = _UNSPECIFIED
        try:
            if matrix == _YCGCO and not is_grey and not frame.format.is_rgb:
                planes = self._reformatter.reformat(frame, width, format="yuv444p").to_ndarray()
                return _from_ycgco(planes, frame.color_range == av.video.reformatter.ColorRange.JPEG)
            is_deep_grey = is_grey and frame.format.components[0].bits > 8
            return self._reformatter.reformat(frame, width, format="gray16le" if is_deep_grey else "rgb24").to_ndarray()
        except av.FFmpegError as error:
            raise UserError(
                f"{self._path}: FFmpeg cannot convert {frame.format.name} with the colour matrix {matrix} to RGB: "
                f"{error.strerror}. Export the video in BT.709."
            ) from error


def _stated_crop(container: "av.container.InputContainer", index: int) -> tuple[int, ...]:
    """Return the pixels that the container hides at a track's left, right, top and bottom. No decoder applies this."""
    import av

    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)  # PyAV gives the crop only in FFmpeg's description, which is logged
    try:
        description = container.dumps_format()  # type: ignore[attr-defined]
    finally:
        av.logging.set_level(level)
    track = re.split(r"\n +Stream #0:", re.split(rf"\n +Stream #0:{index}\b", description)[-1])[0]
    crop = re.search(r"\n +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", track, re.IGNORECASE)
    return tuple(map(int, crop.groups())) if crop else (0, 0, 0, 0)


def _from_ycgco(planes: np.ndarray, is_full_range: bool) -> np.ndarray:
    """Convert the planes Y, Cg and Co [3, H, W] to RGB [H, W, 3], by H.273's equations."""
    luma, green, orange = planes - np.array([0, 128, 128], np.float32)[:, None, None]
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], axis=2)
    return (rgb if is_full_range else (rgb - 16) * (255 / 219)).round().clip(0, 255).astype(np.uint8)


def _transpose_of(frame: "av.VideoFrame") -> Image.Transpose | None:
    """Return the turn or mirroring that the frame's display matrix asks for, to the nearest quarter turn."""
    from av.sidedata.sidedata import SideDataContainer

    # In PyAV 17, `frame.side_data` makes a reference cycle, and decoded frames pile up until they are collected.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return None
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _UPRIGHT.get(tuple(np.sign(nearest).tolist()))
