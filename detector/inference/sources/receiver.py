"""Keeping up with a live source, which does not wait for the model, and reconnecting when it breaks."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from queue import Empty, Full, Queue
from typing import TYPE_CHECKING

from PIL import Image

from detector.errors import UserError
from detector.inference.sources.frame_pixels import FrameConverter
from detector.inference.sources.video import Frame, VideoReader
from detector.runtime.log import log

if TYPE_CHECKING:
    import av

_WAITS = (0.5, 1, 2, 4, 8, 15)  # seconds before each attempt to reconnect
_STEADY = 10  # seconds of video after which a connection has earned all attempts again
_CATCH_UP = 1.5  # frames that come in a burst, as HLS's do, are offered at no less than this multiple of their pace
_SHORTEST_INTERVAL = 1 / 120  # a stream's header may give its clock's rate for that of the frames


class Receiver:
    """A thread that decodes every frame as it arrives, and keeps the newest alone."""

    def __init__(self, name: str, connect: Callable[[], VideoReader], step: int) -> None:
        self._name, self._connect, self._step = name, connect, step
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
                log.info(f"{self._name}: dropped {share} to keep up.")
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
            raise UserError(f"{self._name} sends no frame that can be read.")
        log.warning(f"{self._name} broke off after {self._time:.1f} s. Reconnecting.")
        last_fault = ""
        while waits:
            if self._stop.wait(waits.pop(0)):
                return None
            try:
                return self._connect()
            except UserError as error:
                last_fault = f" {error}"
        raise UserError(f"Gave up on {self._name} after {len(_WAITS)} attempts to reconnect.{last_fault}")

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
