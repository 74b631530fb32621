"""Reading a video's frames as a player shows them, each at its own time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from PIL import Image

from detector.errors import UserError
from detector.inference.sources.frame_pixels import FrameConverter
from detector.runtime.log import log

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".ogv", ".wmv", ".asf", ".flv", ".mxf"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".m2t", ".vob", ".3g2", ".f4v", ".qt", ".divx", ".dv", ".dav"),
    *(".mod", ".tod", ".trp", ".wtv", ".ogm", ".nut", ".mj2"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".m2v", ".mjpeg", ".mjpg", ".ivf", ".y4m"),  # bare streams
    *(".m1v", ".mpv", ".h263", ".vc1", ".av1", ".obu"),
)
NEEDS_PYAV = "Videos need PyAV. Run: pip install av"
PARTLY_READ = "Only the frames that are cut off or damaged are missing."
DEFAULT_RATE = 25  # frames a second, for a source that gives none

# How these begin: MP4 and QuickTime, AVI, Matroska, FLV, MPEG's program and transport streams, bare H.264 and HEVC.
_VIDEO_START = re.compile(
    rb"....ftyp(iso|mp4|avc|qt|3g)|RIFF....AVI |\x1aE\xdf\xa3|FLV\x01|\0\0\x01[\xb3\xba]|(G.{187}){4}|(....G.{187}){4}"
    rb"|\0\0\0\x01(\x09|[\x27\x47\x67][\x42\x4d\x64]|[\x40\x46]\x01)",
    re.DOTALL,
)
_LENGTH_TOLERANCE = 0.5  # seconds by which a whole file may end before the length in its header


class Frame(NamedTuple):
    """An image's place in its video."""

    number: int  # from 0
    time: float  # seconds since the first frame
    interval: float  # the usual number of seconds until the next frame that is taken


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def starts_as_video(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(_VIDEO_START.match(file.read(1024)))
    return False


class VideoReader:
    """An open video, to be read once. It raises `UserError` if no frame can be read, or one cannot be converted.

    Given a `container`, it reads that, and `path` is only its name.
    """

    def __init__(
        self, path: Path, container: "av.container.InputContainer | None" = None, is_live: bool = False
    ) -> None:
        import av

        self.path, self.is_live = path, is_live
        self._container = _open(path) if container is None else container
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in self._container.streams.video if not stream.disposition & cover_art]
        streams.sort(key=_preference, reverse=True)
        if not streams or streams[0].codec_context is None:
            self._container.close()
            raise UserError(f"{path} has {'a codec that PyAV cannot decode' if streams else 'no video track'}.")
        self._stream = streams[0]
        if len(streams) > 1:
            size = f"{self._stream.width}x{self._stream.height}"
            log.info(f"{path} has {len(streams)} video tracks. Only track {self._stream.index}, of {size}, is read.")
        self.is_whole = True  # until `frames` has ended and found otherwise
        self.converter = FrameConverter(path, self._container, self._stream)
        self.pixel_count = self._stream.width * self._stream.height
        self._stream.thread_type = "SLICE" if is_live else "AUTO"  # a thread for each frame delays them all
        self.rate = float(self._stream.guessed_rate or self._stream.average_rate or DEFAULT_RATE)
        kind = self._container.format  # for these, FFmpeg makes up the times
        is_untimed = kind.flags & cast(int, av.format.Flags.no_timestamps.value)
        self.has_times = not (is_untimed or kind.name == "mpjpeg" or kind.name.endswith("_pipe"))
        self._size = self._container.size or 0  # in bytes; 0 or less if it is not known
        self._is_damaged = False
        self._read_until = 0.0  # seconds, in any track

    def close(self) -> None:
        self._container.close()
        del self._stream, self.converter  # ends their threads now; a forked worker that freed them would hang

    def estimated_frames(self) -> int:
        """Return about how many frames there are, from the header if it tells."""
        if count := self._stream.frames or round(self._stated_seconds() * self.rate):
            return count
        with _open(self.path) as container:
            return sum(1 for packet in container.demux(container.streams[self._stream.index]) if packet.size)

    def frames(self, step: int = 1) -> Iterator[tuple[Frame, Image.Image]]:
        """Yield every `step`-th frame. At the end, warn if the file was cut off or damaged."""
        count, time = 0, 0.0
        for time, decoded in self.timed_frames():
            if count % step == 0:
                yield Frame(count, round(time, 6), step / self.rate), self.converter.as_shown(decoded)
            count += 1
        if not count:
            raise UserError(f"{self.path} has no frame that can be read. It is cut off or damaged.")
        self.is_whole = not (self._is_cut_off() or self._is_damaged)
        if self._is_cut_off():
            log.warning(f"{self.path} is cut off. Its first {count:,} frames were read, up to {time:.2f} s.")
        elif self._is_damaged:
            log.warning(f"{self.path} is damaged or cut off. {count:,} frames were read, and some may be garbled.")

    def _decode(self) -> Iterator["av.VideoFrame"]:
        """Yield the frames in the order shown, and go on after one that is damaged."""
        import av

        for packet in self._packets():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                self._is_damaged = True
                continue
            self._is_damaged |= any(frame.is_corrupt for frame in frames)
            yield from frames

    def _packets(self) -> Iterator["av.Packet | None"]:
        """Yield the video's packets, and then None, which makes the decoder give up the frames that it holds."""
        import av

        try:
            for packet in self._container.demux():  # every track, since the sound may be the longest
                if packet.pts is not None and packet.time_base:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self._read_until = max(self._read_until, end)
                if packet.stream.index != self._stream.index or not packet.size:
                    continue
                self._is_damaged |= packet.is_corrupt
                # Half a packet makes the decoder fail, and lose the frames that its threads hold. In MPEG streams, a
                # gap nearby also marks a packet, which may well be whole.
                if not packet.is_corrupt or self._container.format.name in ("mpeg", "mpegts"):
                    yield packet
        except av.FFmpegError:  # which is also how a download of no stated size may end
            self._is_damaged |= self._size > 0
        yield None

    def timed_frames(self) -> Iterator[tuple[float, "av.VideoFrame"]]:
        """Give each frame a time that always rises, also where the file has none or its clock jumps back."""
        time: float | None = None
        last_stamp: int | None = None
        seconds_per_tick = float(self._stream.time_base or 0)
        for frame in self._decode():
            # AVI stores no time of display, and FFmpeg's guesses at it come in the order of decoding.
            stamp = frame.dts if self._container.format.name == "avi" else frame.pts
            if time is None:
                time = 0.0
            elif stamp is not None and last_stamp is not None and stamp > last_stamp:
                time += (stamp - last_stamp) * seconds_per_tick
            else:
                time += 1 / self.rate
            last_stamp = stamp
            yield time, frame

    def _is_cut_off(self) -> bool:
        """Return whether the file holds less than its index or its header promises."""
        index = self._stream.index_entries
        if len(index) and 0 < self._size < index[-1].pos + index[-1].size:
            return True
        return 0 < self._read_until < self._stated_seconds() - max(_LENGTH_TOLERANCE, 2 / self.rate)

    def _stated_seconds(self) -> float:
        return (self._container.duration or 0) / 1_000_000


def _preference(stream: "av.VideoStream") -> tuple[bool, int]:
    """Rank a track: one that is marked as the default comes first, and then the largest, which is no preview."""
    import av

    pixels = stream.width * stream.height if stream.codec_context else 0
    return bool(stream.disposition & av.stream.Disposition.default), pixels


def _open(path: Path) -> "av.container.InputContainer":
    import av

    try:
        # FFmpeg would read 12:30.mp4 as an address, and follow those in a playlist, whatever its name.
        return av.open(f"file:{path}", container_options={"protocol_whitelist": "file"}, metadata_errors="replace")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise UserError(f"{path} {_why_unreadable(path)}") from error


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(8)
    if not start:
        return "is empty."
    if start[4:] == b"ftyp":
        return (
            "has no whole index, as when a recording or a copy is cut off, and no frame can be read without it. "
            "Copy it again, or repair it with a tool such as untrunc."
        )
    return "is not a video, or its header is damaged."
