"""Cameras and network streams, which do not wait for the model."""

import os
import re
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import count
from numbers import Integral
from pathlib import Path
from queue import Empty, Full, Queue
from typing import TYPE_CHECKING, Any

from PIL import Image

from detector.errors import UserError
from detector.inference.sources.frame_pixels import FrameConverter
from detector.inference.sources.inputs import Input, frame_input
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
_WAITS = (0.5, 1, 2, 4, 8, 15)  # seconds before each attempt to reconnect
_STEADY = 10  # seconds of video after which a connection has earned all attempts again
_CATCH_UP = 1.5  # frames that come in a burst, as HLS's do, are offered at no less than this multiple of their pace
_SHORTEST_INTERVAL = 1 / 120  # a stream's header may give its clock's rate for that of the frames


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

    def connect(self) -> VideoReader:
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
        video = self.connect()
        if video.is_live:
            log.info(f"Reading {self.shown} until it is stopped, as by Ctrl-C.")
            yield from _Receiver(self, step).newest_frames(video)
            return
        with closing(video):
            yield from video.frames(step)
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


class _Receiver:
    """A thread that decodes every frame as it arrives, and keeps the newest alone."""

    def __init__(self, source: LiveSource, step: int) -> None:
        self._source, self._step = source, step
        self._newest: Queue[tuple[Frame, av.VideoFrame, FrameConverter]] = Queue(1)
        self._stop = threading.Event()
        self._error: Exception | None = None
        self._numbers, self._dropped = count(), 0
        self._time: float | None = None  # of the last frame, in the stream
        self._arrival = 0.0  # of the last frame, by the clock

    def newest_frames(self, video: VideoReader) -> Iterator[tuple[Frame, Image.Image]]:
        thread, taken = threading.Thread(target=self._receive, args=[video], daemon=True), 0
        thread.start()
        try:
            while thread.is_alive() or not self._newest.empty():
                try:
                    frame, decoded, converter = self._newest.get(timeout=0.1)
                except Empty:
                    continue
                taken += 1
                yield frame, converter.as_shown(decoded)
        finally:
            self._stop.set()
            thread.join(1)  # if the source is silent, the thread ends later, by itself
            if total := taken + self._dropped:
                share = f"{self._dropped:,} of {total:,} frames ({self._dropped / total:.0%})"
                log.info(f"{self._source.shown}: dropped {share} to keep up.")
        if self._error:
            raise self._error

    def _receive(self, video: VideoReader) -> None:
        try:
            waits = list(_WAITS)
            while True:
                with closing(video):
                    if self._follow(video) >= _STEADY:
                        waits = list(_WAITS)
                if not (reconnected := self._reconnect(waits)):
                    return
                video = reconnected
        except Exception as error:
            self._error = error

    def _reconnect(self, waits: list[float]) -> VideoReader | None:
        """Use up waits until the source opens. Return None if it is no longer wanted."""
        if self._stop.is_set():
            return None
        if self._time is None:
            raise UserError(f"{self._source.shown} sends no frame that can be read.")
        log.warning(f"{self._source.shown} broke off after {self._time:.1f} s. Reconnecting.")
        last_fault = ""
        while waits:
            if self._stop.wait(waits.pop(0)):
                return None
            try:
                return self._source.connect()
            except UserError as error:
                last_fault = f" {error}"
        raise UserError(f"Gave up on {self._source.shown} after {len(_WAITS)} attempts to reconnect.{last_fault}")

    def _follow(self, video: VideoReader) -> float:
        """Offer a connection's frames until it breaks, and return for how many seconds they came."""
        interval, first_arrival, start = self._step * max(1 / video.rate, _SHORTEST_INTERVAL), None, 0.0
        for own_time, decoded in video.timed_frames():
            if self._stop.is_set():
                break
            now = time.monotonic()
            if first_arrival is None:  # the time goes on through a break
                first_arrival, start = now, 0.0 if self._time is None else self._time + now - self._arrival
            stated = start + (own_time if video.has_times else now - first_arrival)
            gap = 0.0 if self._time is None else max(stated - self._time, 1e-3)
            self._time = (self._time or 0) + gap
            if (number := next(self._numbers)) % self._step == 0:
                patience = min(gap * self._step, 1) / _CATCH_UP - (now - self._arrival) * self._step
                self._offer((Frame(number, round(self._time, 6), interval), decoded, video.converter), patience)
            self._arrival = time.monotonic()
        return 0 if first_arrival is None else self._arrival - first_arrival

    def _offer(self, item: tuple[Frame, "av.VideoFrame", FrameConverter], patience: float) -> None:
        """Give the last frame so many more seconds to be taken, and then replace it."""
        try:
            self._newest.put(item, timeout=max(patience, 0))
        except Full:
            with suppress(Empty):
                self._newest.get_nowait()
                self._dropped += 1
            self._newest.put(item)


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
