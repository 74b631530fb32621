"""Writing small videos, as cameras and editors do."""

import struct
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")


def reformat(frame, **keys):
    """Like `frame.reformat`, which keeps threads that would hang the forked workers of later tests."""
    return av.video.reformatter.VideoReformatter().reformat(frame, threads=1, **keys)


def write_clip(path, frames, codec="libx264", pixels="yuv420p", times=None, sound=0, options=None, muxer=None, **more):
    """Write RGB arrays at 10 a second, or at `times`. `sound` is in seconds, and `more` sets the codec's attributes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", container_options=muxer) as container:
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        if len(frames):
            stream = container.add_stream(codec, 10, options or {"crf": "10", "threads": "1"})
            stream.height, stream.width = frames[0].shape[:2]
            stream.pix_fmt, stream.codec_context.time_base = pixels, Fraction(1, 1000 if times else 10)
            for name, value in more.items():
                setattr(stream.codec_context, name, value)
            for number, array in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(
                    np.ascontiguousarray(array), "gray16le" if array.ndim == 2 else "rgb24"
                )
                colours = {"dst_colorspace": more.get("colorspace"), "dst_color_range": more.get("color_range")}
                frame = reformat(frame, format=pixels, **colours)
                frame.pts = round(times[number] * 1000) if times else number
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path


def set_display_matrix(path, a, b, c, d):
    """Write into the first track's header that a player shows the pixel (x, y) at (a x + c y, b x + d y)."""
    data = bytearray(path.read_bytes())
    matrix = [value << 16 for value in (a, b, 0, c, d, 0, 0, 0)]
    struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, *matrix, 1 << 30)
    path.write_bytes(data)


def set_clean_aperture(path, width, height, right, down):
    """State in an MP4 file that a player shows only this much, shifted so far from the middle."""
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    start = data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.index(name, start)
        (size,) = struct.unpack_from(">I", data, start - 4)
        struct.pack_into(">I", data, start - 4, size + len(box))
    path.write_bytes(data[: start - 4 + size] + box + data[start - 4 + size :])


def write_planes(path, planes, matrix, full_range=False):
    """Write one frame [3, H, W] as it is, tagged with a colour matrix."""
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.height, stream.width, stream.pix_fmt = *planes.shape[1:], "yuv444p"
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(planes), "yuv444p")
        for tagged in (frame, stream.codec_context):
            tagged.colorspace, tagged.color_range = matrix, 1 + full_range
        container.mux(stream.encode(frame) + stream.encode())
    return path


def cut(path, fraction):
    path.write_bytes(path.read_bytes()[: round(path.stat().st_size * fraction)])


def read_clip(path):
    """Return the times and the RGB arrays, as they are stored."""
    with av.open(f"file:{path}") as container:
        frames = list(container.decode(video=0))
        return [frame.time for frame in frames], [reformat(frame, format="rgb24").to_ndarray() for frame in frames]
