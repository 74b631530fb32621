"""Writing pictures as an MP4 file that browsers play: H.264 in yuv420p, with even sides."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageOps

from detector.errors import UserError
from detector.inference.sources.video import Frame

if TYPE_CHECKING:
    import av

_TIME_BASE = Fraction(1, 90_000)
_BT709 = 1  # FFmpeg's number for these primaries, this transfer curve and this matrix
# The file grows in fragments, which play even after `kill -9`, and becomes an ordinary MP4 when it is closed.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "2000000", "flush_packets": "1"}
# That ordinary MP4's index grows in memory, so a video that may never end stays in fragments.
_ENDLESS_OPTIONS = _MUXER_OPTIONS | {"movflags": "empty_moov+default_base_moof+skip_trailer"}
# Without B-frames, each frame keeps its own duration when the frame rate varies.
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}


class VideoEncoder:
    """Encodes pictures at their frames' times. `size` is the first one's width and height."""

    def __init__(self, path: Path, size: tuple[int, int], interval: float, is_endless: bool = False) -> None:
        import av

        self._path, self._size, self._last_pts = path, size, -1
        self._duration = max(1, round(interval / _TIME_BASE))
        self._reformatter = av.video.reformatter.VideoReformatter()
        with self._write_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            options = _ENDLESS_OPTIONS if is_endless else _MUXER_OPTIONS
            self._container = av.open(f"file:{path}", "w", "mp4", container_options=options)
            rate = 1 / (self._duration * _TIME_BASE)
            self._stream = self._container.add_stream("h264", rate, _ENCODER_OPTIONS, time_base=_TIME_BASE)
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709

    def add(self, picture: Image.Image, frame: Frame) -> None:
        import av

        if picture.size != self._size:  # a recording may change its size midway
            picture = ImageOps.pad(picture, self._size)
        even = picture.crop((0, 0, self._stream.width, self._stream.height))  # pads with black
        with self._write_errors():
            converted = self._reformatter.reformat(
                av.VideoFrame.from_image(even), format="yuv420p", dst_colorspace=_BT709, dst_color_range="MPEG"
            )
            self._last_pts = max(round(frame.time / _TIME_BASE), self._last_pts + 1)
            converted.pts, converted.time_base = self._last_pts, _TIME_BASE
            self._encode(converted)

    def close(self) -> None:
        try:
            with self._write_errors(), self._container:
                self._encode(None)
        finally:
            del self._stream, self._reformatter  # ends their threads now; a forked worker that freed them would hang

    def _encode(self, frame: "av.VideoFrame | None") -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._duration  # it counts for the last frame; the others last until the next
            self._container.mux(packet)

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, OSError, ValueError) as error:  # a ValueError if PyAV was built without H.264
            raise UserError(f"Cannot write {self._path}: {getattr(error, 'strerror', None) or repr(error)}.") from error
