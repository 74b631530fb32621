"""A video's frames come out as a player shows them, or a message says why they do not."""

import gc
import shutil
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from detector import UserError
from detector.inference.sources.inputs import inputs_of
from detector.inference.sources.video import Frame, VideoReader
from detector.inference.writers.video_encoder import VideoEncoder
from detector.portable.pixels import ReadOptions
from detector.runtime.log import log
from tests.inference.clips import av, cut, read_clip, set_clean_aperture, set_display_matrix, write_clip, write_planes

QUARTERS = np.array([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [235, 235, 235]]], np.uint8)
PICTURE = QUARTERS.repeat(24, 0).repeat(32, 1)
NOISE = np.random.default_rng(0).integers(0, 16, (30, *PICTURE.shape), np.uint8)
FRAMES = PICTURE + NOISE  # of like sizes in the file, so that a cut falls among them
INDEX_FIRST = {"movflags": "faststart"}


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(log, "warning", found.append)
    return found


def read(path, step=1):
    with closing(VideoReader(path)) as video:
        return [(frame, np.asarray(image)) for frame, image in video.frames(step)]


def quarters(image):
    height, width = image.shape[:2]
    return image[height // 4 :: height // 2, width // 4 :: width // 2][:2, :2].astype(int)


@pytest.mark.parametrize(
    "a, b, c, d", [(x, 0, 0, y) for x in (1, -1) for y in (1, -1)] + [(0, x, y, 0) for x in (1, -1) for y in (1, -1)]
)
def test_every_turn_and_mirroring(tmp_path, a, b, c, d):
    set_display_matrix(write_clip(tmp_path / "clip.mov", [PICTURE] * 2), a, b, c, d)
    expected = np.zeros_like(QUARTERS)
    for x, y in np.ndindex(2, 2):
        expected[int(b * (x - 0.5) + d * (y - 0.5) > 0), int(a * (x - 0.5) + c * (y - 0.5) > 0)] = QUARTERS[y, x]
    for _, image in read(tmp_path / "clip.mov"):
        assert image.shape == ((48, 64, 3) if a else (64, 48, 3))
        np.testing.assert_allclose(quarters(image), expected, atol=5)


@pytest.mark.parametrize("turned, shape", [(False, (48, 96, 3)), (True, (96, 48, 3))])
def test_pixels_are_made_square_before_the_turn(tmp_path, turned, shape):
    path = write_clip(tmp_path / "clip.mp4", [PICTURE], options={"x264-params": "sar=3/2"})
    if turned:
        set_display_matrix(path, 0, 1, -1, 0)
    assert read(path)[0][1].shape == shape


@pytest.mark.parametrize(
    "keys",
    [
        {"pixels": "yuv420p10le"},
        {"pixels": "yuv420p10le", "codec": "libx265", "options": {"crf": "10", "x265-params": "log-level=none"}},
        {"colorspace": 1},
        {"color_range": 2},
        {"pixels": "yuvj420p", "codec": "mjpeg"},
    ],
    ids=["10 bits", "HEVC", "BT.709", "full range", "MJPEG"],
)
def test_colours(tmp_path, keys):
    [(_, image)] = read(write_clip(tmp_path / "clip.mov", [PICTURE], **keys))
    np.testing.assert_allclose(quarters(image), QUARTERS, atol=5)


@pytest.mark.parametrize("full_range", [False, True])
def test_ycgco_which_ffmpeg_does_not_convert(tmp_path, full_range):
    red, green, blue = (PICTURE * 1.0 if full_range else PICTURE * (219 / 255) + 16).transpose(2, 0, 1)
    planes = np.stack([green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4 + 128, (red - blue) / 2 + 128])
    [(_, image)] = read(write_planes(tmp_path / "a.mkv", planes.round().astype(np.uint8), 8, full_range))
    np.testing.assert_allclose(image.astype(int), PICTURE, atol=2)


@pytest.mark.parametrize("matrix", range(1, 15))
def test_any_colour_matrix_is_converted_or_named(tmp_path, matrix):
    path = write_planes(tmp_path / "a.mkv", np.full((3, 16, 16), 128, np.uint8), matrix, full_range=True)
    if matrix < 10:
        np.testing.assert_allclose(read(path)[0][1].astype(int), 128, atol=1)
    else:
        with pytest.raises(UserError, match=rf"a\.mkv: .* colour matrix {matrix} "):
            read(path)


@pytest.mark.parametrize("defaults, expected", [([0], 16), ([1], 32), ([], 32), ([0, 1], 32)])
def test_the_default_track_is_read_or_else_the_largest(tmp_path, defaults, expected):
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("ffv1", 10, width=side, height=side) for side in (16, 32)]
        for default in defaults:
            streams[default].disposition = av.stream.Disposition.default
        for stream in streams:
            frame = av.VideoFrame.from_ndarray(np.zeros((stream.height * 3 // 2, stream.width), np.uint8), "yuv420p")
            container.mux(stream.encode(frame) + stream.encode())
    assert len(read(tmp_path / "a.mkv")[0][1]) == expected


@pytest.mark.parametrize("stretch", [1, 2])
def test_the_containers_crop_comes_before_the_turn(tmp_path, stretch):
    path = write_clip(tmp_path / "a.mp4", FRAMES[:1], options={"x264-params": f"sar={stretch}/1"})
    [(_, whole)] = read(path)
    set_clean_aperture(path, 40, 30, 4, -3)
    set_display_matrix(path, 0, 1, -1, 0)
    assert np.array_equal(read(path)[0][1], np.rot90(whole[6:36, 16 * stretch : 56 * stretch], -1))
    assert av.logging.get_level() is None


def test_deep_grey_follows_the_models_contrast(tmp_path):
    dim = PICTURE[..., 0].astype(np.uint16) + 1000
    path = write_clip(tmp_path / "cells.mkv", [dim], "ffv1", "gray16le")
    Image.fromarray(dim).save(tmp_path / "cells.png")
    frame, photo = inputs_of([path, tmp_path / "cells.png"], ReadOptions(contrast="stretch"))
    assert frame.image.pixels.max() == 255 and frame.image.pixels.equal(photo.image.pixels)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv", "a.h264", "a.264"])
def test_a_whole_file_gives_every_frame_and_no_warning(tmp_path, warnings, name):
    path = write_clip(tmp_path / name, FRAMES, sound=5 * name.endswith(("mp4", "mkv")))
    assert [frame[:2] for frame, _ in read(path)] == [(number, pytest.approx(number / 10)) for number in range(30)]
    assert not warnings
    with closing(VideoReader(path)) as video:
        assert 30 <= video.estimated_frames() < 55


@pytest.mark.parametrize(
    "name, codec",
    [("a.mpg", "mpeg2video"), ("a.m2v", "mpeg2video"), ("a.m1v", "mpeg1video"), ("a.wmv", "wmv2"), ("a.nut", "ffv1")],
)
def test_a_whole_file_of_an_older_kind_is_not_called_cut_off(tmp_path, warnings, name, codec):
    assert len(read(write_clip(tmp_path / name, FRAMES, codec, options={"strict": "-1"}))) == 30 and not warnings


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_and_a_late_start(tmp_path, warnings, name):
    times = [0, 0.033, 0.05, 0.9, 0.933, 2.5, 2.51]
    path = write_clip(tmp_path / name, FRAMES[:7], times=[time + 3 for time in times])
    assert [frame.time for frame, _ in read(path)] == pytest.approx(times)
    assert [frame[:2] for frame, _ in read(path, 3)] == [(0, 0), (3, 0.9), (6, 2.51)] and not warnings


def test_time_goes_on_where_the_clock_jumps_back(tmp_path):
    path = write_clip(tmp_path / "joined.ts", FRAMES[:10])
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame, _ in read(path)] == pytest.approx(np.arange(20) / 10)


@pytest.mark.parametrize(
    "name, muxer, fraction",
    [
        ("a.mp4", INDEX_FIRST, 0.6),
        ("a.mp4", INDEX_FIRST, 0.99),
        ("a.mp4", {"movflags": "empty_moov", "frag_duration": "1000000"}, 0.6),
        ("a.mkv", None, 0.6),
    ],
)
def test_a_cut_off_file_gives_its_start_and_says_so(tmp_path, warnings, name, muxer, fraction):
    path = write_clip(tmp_path / name, FRAMES, muxer=muxer, options={"crf": "10", "bf": "0"})
    whole = read(path)
    cut(path, fraction)
    start = read(path)
    assert 30 * fraction - 4 < len(start) < 30
    assert all(frame == other and np.array_equal(a, b) for (frame, a), (other, b) in zip(start, whole))
    assert len(warnings) == 1 and f"{name} is cut off. Its first {len(start)} frames" in warnings[0]


def test_reading_goes_on_after_damage(tmp_path, warnings):
    path = write_clip(tmp_path / "a.mp4", FRAMES, options={"crf": "10", "g": "5"})
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4000] = bytes(4000)
    path.write_bytes(data)
    frames = read(path)
    assert 20 < len(frames) < 30 and frames[-1][0].time == 2.9 and "is damaged" in warnings[0]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("<html>Sign in</html>"), "is not a video"),
        (lambda path: write_clip(path, [], sound=1), "has no video track"),
        (lambda path: cut(write_clip(path, FRAMES), 0.7), "has no whole index"),
        (lambda path: cut(write_clip(path, FRAMES, muxer=INDEX_FIRST), 0.04), "has no frame that can be read"),
    ],
)
def test_a_file_without_frames_is_named_with_the_cause(tmp_path, make, message):
    make(tmp_path / "a.mp4")
    with pytest.raises(UserError, match=f"a.mp4 {message}"):
        read(tmp_path / "a.mp4")


@pytest.mark.parametrize("matrix", [None, (0, 1, -1, 0)])
def test_decoded_frames_do_not_wait_for_the_garbage_collector(tmp_path, matrix):
    path = write_clip(tmp_path / "a.mp4", FRAMES)
    if matrix:
        set_display_matrix(path, *matrix)
    gc.collect()
    gc.disable()
    try:
        read(path)
        assert sum(type(one) is av.VideoFrame for one in gc.get_objects()) < 5
    finally:
        gc.enable()


def test_the_encoder_keeps_colours_and_times_and_makes_the_sides_even(tmp_path):
    times, picture = [0, 0.04, 0.05, 3, 3.5], Image.fromarray(PICTURE[:47, :63])
    with closing(VideoEncoder(tmp_path / "a.mp4", picture.size, 0.25)) as encoder:
        for number, time in enumerate(times):
            encoder.add(picture.resize((126, 94)) if number == 3 else picture, Frame(number, time, 0.25))
    found_times, images = read_clip(tmp_path / "a.mp4")
    assert found_times == pytest.approx(times)
    np.testing.assert_allclose([quarters(image) for image in images], [QUARTERS] * 5, atol=6)
    with av.open(tmp_path / "a.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 64, 48)
        assert container.duration == 3_750_000 and container.streams.video[0].frames == 5


def test_a_video_that_was_never_closed_still_opens(tmp_path):
    with closing(VideoEncoder(tmp_path / "a.mp4", (64, 48), 0.1)) as encoder:
        for number in range(200):
            encoder.add(Image.fromarray(PICTURE), Frame(number, number / 10, 0.1))
        shutil.copy(tmp_path / "a.mp4", tmp_path / "killed.mp4")
    assert len(read_clip(tmp_path / "killed.mp4")[0]) >= 100
