"""Opening a camera or a network address."""

import os
import re
import sys
import time
from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from detector.errors import UserError
from detector.inference.sources.inputs import Input, frame_input
from detector.inference.sources.receiver import Receiver
from detector.inference.sources.video import NEEDS_PYAV, Frame, VideoReader
from detector.portable.pixels import ReadOptions
from detector.runtime.addresses import ADDRESS, without_secrets
from detector.runtime.log import log

if TYPE_CHECKING:
    import av

_SCHEMES = ("rtsp://", "http://", "https://")
_SILENCE = 5  # seconds after which a connection counts as broken
_LONGEST_OPENING, _LONGEST_READ = 10, 30  # seconds in all. Between two segments, HLS is rightly silent
_NETWORK_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,crypto,rtp,udp",  # so a playlist cannot name a local file
    "rtsp_flags": "prefer_tcp",  # UDP loses packets while the model takes the CPU
    "allowed_media_types": "video",
    "fpsprobesize": "0",  # the frames that FFmpeg studies before it gives the first would all be late
    "analyzeduration": str(10**6),
    "tls_verify": "1",
}


class LiveSource:
    """A camera's number or an address, to be read once. Only `name` and `shown` may be printed or stored."""

    def __init__(self, source: str) -> None:
        self._is_camera = source.isdecimal()
        self.shown = f"camera {int(source)}" if self._is_camera else without_secrets(source)
        self.name = re.sub(r"[^\w.-]+", "_", self.shown).rstrip("_.")
        self._source = re.sub(r"^\w+", lambda scheme: scheme[0].lower(), source)
        if not (self._is_camera or self._source.startswith(_SCHEMES)):
            raise UserError(f"{self.shown} cannot be read. An address starts with one of {', '.join(_SCHEMES)}.")
        if not find_spec("av"):
            raise UserError(NEEDS_PYAV)
        self.is_whole = True  # unless it turns out to be a recording that is cut off

    @staticmethod
    def of(source: Any) -> "LiveSource | None":
        """Return None unless the source is a number or an address. A file or folder of that name comes first."""
        if isinstance(source, Integral) and not isinstance(source, bool) and str(source).isdecimal():
            return LiveSource(str(source))
        if not isinstance(source, str | os.PathLike) or os.path.exists(source):  # noqa: PTH110
            return None
        text = str(source).strip()
        return LiveSource(text) if ADDRESS.match(text) or (isinstance(source, str) and text.isdecimal()) else None

    def inputs(self, options: ReadOptions, frame_step: int) -> Generator[Input, None, None]:
        """Yield the newest frame whenever one is asked for, or every frame if the address is that of a recording."""
        with closing(self._frames(frame_step)) as frames:
            for id, (frame, image) in enumerate(frames, 1):
                yield frame_input(frame, image, Path(self.name), options)._replace(id=id, name=self.name)

    def _connect(self) -> VideoReader:
        import av

        start = time.monotonic()
        try:
            container = self._open_camera() if self._is_camera else self._open_address()
        except (av.FFmpegError, OSError) as error:
            is_silent = time.monotonic() - start >= _SILENCE  # of RTSP, FFmpeg then says "Invalid data"
            reason = "it does not answer" if is_silent else error.strerror
        else:
            return VideoReader(Path(self.name), container, is_live=self._is_camera or not _is_recording(container))
        if self.shown.endswith("..."):
            reason = f"{reason}. In a password, write / ? # as %2F %3F %23"
        elif self._source.startswith("https") and reason == os.strerror(5):  # all that FFmpeg says of TLS
            reason = f"{reason}. If its certificate is your own, name that file in SSL_CERT_FILE"
        raise UserError(f"Cannot open {self.shown}: {reason}.")  # out here, since PyAV's error holds the address

    def _frames(self, step: int) -> Generator[tuple[Frame, Image.Image], None, None]:
        video = self._connect()
        if video.is_live:
            log.info(f"Reading {self.shown} until it is stopped, as by Ctrl-C.")
            yield from Receiver(self.shown, self._connect, step).newest_frames(video)
            return
        with closing(video):
            try:
                yield from video.frames(step)
            except UserError as error:  # an MP4 whose index comes last has to be read out of order
                raise UserError(f"{error}\nIf its server cannot send parts of a file, download it first.") from None
            self.is_whole = video.is_whole

    def _open_address(self) -> "av.container.InputContainer":
        import av
        import certifi

        options = _NETWORK_OPTIONS | {"ca_file": os.environ.get("SSL_CERT_FILE") or certifi.where()}
        options |= dict.fromkeys(("timeout", "rw_timeout"), str(round(_SILENCE * 10**6)))
        timeout = _LONGEST_OPENING, _LONGEST_READ
        return av.open(self._source, container_options=options, timeout=timeout, metadata_errors="replace")

    def _open_camera(self) -> "av.container.InputContainer":
        import av

        number, timeout = int(self._source), (_LONGEST_OPENING, _SILENCE)
        if sys.platform == "darwin":  # few cameras there have FFmpeg's default rate, which is 29.97
            return av.open(f"{number}:none", "r", "avfoundation", {"framerate": "30"}, timeout=timeout)
        if sys.platform == "win32":
            names = [one.name for one in av.enumerate_input_devices("dshow") if "video" in one.media_types]
            if number >= len(names):
                raise UserError(f"Cannot open {self.shown}: there are {len(names)}, numbered from 0.")
            return av.open(f"video={names[number]}", "r", "dshow", timeout=timeout)
        return av.open(f"/dev/video{number}", "r", "v4l2", timeout=timeout)


def _is_recording(container: "av.container.InputContainer") -> bool:
    """Return whether the source states its length, in bytes or in seconds."""
    kind = container.format.name.partition(",")[0]
    has_size = (container.size or 0) > 0 and kind not in (
        "hls",
        "dash",
        "mpjpeg",
    )  # a playlist's size, or a made-up one
    # A live MP4 gives the duration of its first fragment.
    has_duration = any(stream.frames for stream in container.streams.video) if kind == "mov" else container.duration
    return bool(has_size or has_duration)
