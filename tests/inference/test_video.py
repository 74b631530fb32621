"""`predict` and `stream` on videos."""

import csv
import gc
import json
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.inference.writers.counts import CountsWriter
from tests.inference.clips import cut, read_clip, set_display_matrix, write_clip, write_planes

LOSSLESS = {"codec": "libx264rgb", "pixels": "rgb24", "options": {"crf": "0"}}
TIMES = [0, 0.1, 0.15, 0.9, 1]


@pytest.fixture
def frames(shapes):
    return [np.array(Image.open(path).resize((127, 95))) for path in sorted(shapes.glob("val/*.jpg"))[:5]]


@pytest.fixture
def clip(frames, tmp_path):
    """As from a phone: stored on its side, and at a rate that varies. Its sides are odd."""
    path = write_clip(tmp_path / "in/clip.mp4", [np.rot90(one) for one in frames], times=TIMES, **LOSSLESS)
    set_display_matrix(path, 0, 1, -1, 0)
    return path


@pytest.fixture
def predict(run, trained):
    keys = f"checkpoint={trained}", "source=in", "output=out", "device=cpu", "data.workers=0"
    return lambda *more, status=0: run("predict", *keys, *more, status=status)


def results(tmp_path):
    """Return the rows of detections.json and of counts.csv."""
    with (tmp_path / "out/counts.csv").open(encoding="utf-8-sig", newline="") as file:
        return json.loads((tmp_path / "out/detections.json").read_bytes()), list(csv.DictReader(file))


def test_python_finds_in_a_frame_what_it_finds_in_the_image(trained, clip, frames):
    model = detector.load(trained)
    found, expected = detector.predict(model, clip, frame_step=2), detector.predict(model, frames[::2])
    assert [(one["path"], one["frame"], one["time"]) for one in found] == [(clip, n, TIMES[n]) for n in (0, 2, 4)]
    for one, other in zip(found, expected):
        assert len(one["boxes"]) and torch.equal(one["boxes"], other["boxes"])
        drawn = detector.draw(clip, one, model.classes), detector.draw(frames[one["frame"]], other, model.classes)
        assert np.array_equal(*drawn)
    with pytest.raises(detector.UserError, match="frame_step must be a whole number"):
        detector.stream(model, clip, frame_step=0)


def test_the_files_of_a_clip(predict, trained, clip, frames, tmp_path):
    assert "in 5 frames of 1 video." in predict("source=in/clip.mp4")
    rows, counts = results(tmp_path)
    model = detector.load(trained)
    expected = detector.predict(model, frames)
    assert [(row["file_name"], row["image_id"], row["frame"], row["time"], row["score"]) for row in rows] == [
        ("clip.mp4", n + 1, n, TIMES[n], score) for n in range(5) for score in expected[n]["scores"].tolist()
    ]
    assert list(counts[0]) == ["file_name", "frame", "time", *model.classes]
    assert [(int(row["frame"]), float(row["time"])) for row in counts] == list(enumerate(TIMES))

    times, drawn = read_clip(tmp_path / "out/pictures/clip.mp4")
    assert times == pytest.approx(TIMES) and drawn[0].shape == (380, 508, 3)
    Image.fromarray(frames[3]).save(tmp_path / "third.png")
    predict("source=third.png")
    picture = np.asarray(Image.open(tmp_path / "out/pictures/third.png"), int)
    undrawn = frames[3].repeat(4, 0).repeat(4, 1)
    is_drawn = (picture != undrawn).any(2)
    assert np.abs(drawn[3] - picture).mean() < 5
    assert np.abs(drawn[3] - picture)[is_drawn].mean() < np.abs(undrawn - picture)[is_drawn].mean() / 2


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_photos_and_clips_become_one_labelled_set(predict, trained, clip, frames, tmp_path, format):
    write_clip(tmp_path / "in/more/clip.MOV", frames[:3], **LOSSLESS)
    Image.fromarray(frames[0]).save(tmp_path / "in/7.png")
    Image.fromarray(frames[1]).save(tmp_path / "in/more/3.png")
    (tmp_path / "in/empty.mp4").touch()
    printed = predict(f"labels={format}", "frame_step=2", f"data.workers={3 * (format == 'coco')}", status=2)
    assert "empty.mp4 is empty" in printed and "in 2 images and 5 frames of 2 videos." in printed
    rows, counts = results(tmp_path)
    assert [row["frame"] for row in counts] == ["", "0", "2", "4", "", "0", "2"]
    assert list(dict.fromkeys(row["image_id"] for row in rows)) == [7, 8, 9, 10, 3, 11, 12]
    assert len(read_clip(tmp_path / "out/pictures/more/clip.MOV.mp4")[0]) == 2

    classes = detector.load(trained).classes
    val, _ = load_val(DataConfig(val="out/labels"), classes)
    labelled = {
        val.path(index).relative_to(tmp_path / "out/images").as_posix(): val.starts[index + 1] - val.starts[index]
        for index in range(len(val))
    }
    names = [f"{row['file_name']}/clip_00000{row['frame']}.jpg" if row["frame"] else row["file_name"] for row in counts]
    assert labelled == {name: sum(int(row[key]) for key in classes) for name, row in zip(names, counts)}
    saved = np.asarray(Image.open(tmp_path / "out/images/clip.mp4/clip_000002.jpg"), int)
    assert np.abs(saved - frames[2]).mean() < 5 and sum(labelled.values()) > 5


def test_frames_never_go_among_other_images(predict, clip, tmp_path):
    (tmp_path / "out/images").mkdir(parents=True)
    (tmp_path / "out/images/mine.jpg").touch()
    assert "out/images/mine.jpg is not from an earlier predict" in predict("labels=coco", status=2)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse some of these names")
def test_odd_names(predict, frames, tmp_path):
    names = ["12:30 %03d [1].mp4", "=猫, é.mp4", "n" * 251 + ".mkv", "\udcff.mp4"]
    (tmp_path / "in").mkdir()
    for name in names:
        shutil.copy(write_clip(tmp_path / "plain.mp4", frames[:1], **LOSSLESS), tmp_path / "in" / name)
    assert "4 frames of 4 videos." in predict("labels=voc")
    assert {row["file_name"] for row in results(tmp_path)[0]} == set(names)
    assert [len(read_clip(path)[0]) for path in (tmp_path / "out/pictures").iterdir()] == [1] * 4


def test_a_cut_off_clip_fails_the_command_and_keeps_its_start(predict, trained, frames, tmp_path):
    cut(write_clip(tmp_path / "in/a.mp4", frames, muxer={"movflags": "faststart"}, **LOSSLESS), 0.7)
    assert "a.mp4 is cut off. Its first 3 frames" in predict(status=2)
    assert len(results(tmp_path)[1]) == len(read_clip(tmp_path / "out/pictures/a.mp4")[0]) == 3
    assert len(detector.predict(trained, tmp_path / "in/a.mp4")) == 3


@pytest.mark.parametrize("suffix", ["264", "hevc", "ts", "m2ts", "mpg", "flv", "mkv", "mp4"])
def test_a_video_under_an_unknown_suffix_is_named_with_the_remedy(predict, frames, tmp_path, suffix):
    codec = {"hevc": "libx265", "mpg": "mpeg2video"}.get(suffix, "libx264")
    options = {"x265-params": "log-level=none"}
    path = write_clip(tmp_path / f"in/a.{suffix}", [frames[0][:64, :64]] * 2, codec, options=options)
    shutil.copy(path, tmp_path / "in/cam.bin")
    printed = predict(status=2)
    assert "cam.bin. Files with this suffix are not read" in printed and "2 frames of 1 video" in printed
    assert "Convert or rename" in predict("source=in/cam.bin", status=2)
    shutil.copy(path, tmp_path / "cam.mp4")
    assert "2 frames of 1 video" in predict("source=cam.mp4")


def test_an_unreadable_clip_raises_in_python_unless_there_are_other_files(trained, clip):
    clip.with_name("bad.mp4").touch()
    assert len(detector.predict(trained, clip.parent, frame_step=9)) == 1
    with pytest.raises(detector.UserError, match=r"bad\.mp4 is empty"):
        detector.predict(trained, clip.with_name("bad.mp4"))


def test_a_video_that_cannot_be_written_costs_no_detection(predict, clip, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.inference.writers.video_encoder._ENCODER_OPTIONS", {"preset": "none such"})
    assert predict(status=2).count("Cannot write out/pictures/clip.mp4") == 1 and len(results(tmp_path)[1]) == 5


def test_after_ctrl_c_all_files_end_at_the_same_frame(predict, clip, tmp_path, monkeypatch):
    add = CountsWriter.adding

    def interrupted_add(writer, prediction):
        if prediction.input.frame.number == 2:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        return add(writer, prediction)

    monkeypatch.setattr(CountsWriter, "adding", interrupted_add)
    assert "Stopped after 3 frames of 1 video" in predict("labels=coco", status=130)
    rows, counts = results(tmp_path)
    assert rows[-1]["frame"] == 2 and len(counts) == len(read_clip(tmp_path / "out/pictures/clip.mp4")[0]) == 3
    assert len(json.loads((tmp_path / "out/labels/annotations.json").read_text())["images"]) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_no_thread_of_a_codec_outlives_the_command(predict, clip, frames, tmp_path):
    """A worker that is forked later, as for training, would hang as it freed the codec."""
    Image.fromarray(frames[0]).save(tmp_path / "a.png")
    predict("source=a.png")  # starts PyTorch's own threads
    gc.collect()
    gc.disable()
    try:
        before = set(Path("/proc/self/task").iterdir())
        predict("data.workers=2")
        time.sleep(0.1)  # a thread that was joined is listed for a moment longer
        assert set(Path("/proc/self/task").iterdir()) <= before
    finally:
        gc.enable()


def test_without_pyav_the_message_says_how_to_install_it(predict, clip, frames, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in predict(status=2)
    Image.fromarray(frames[0]).save(clip.with_name("a.png"))
    printed = predict(status=2)
    assert "pip install av" in printed and "in 1 image." in printed


@pytest.mark.parametrize("workers", [0, 3])
def test_a_colour_matrix_that_is_not_converted_loses_only_its_clip(predict, clip, tmp_path, workers):
    write_planes(tmp_path / "in/a.mkv", np.full((3, 16, 16), 128, np.uint8), 14)
    printed = predict(f"data.workers={workers}", status=2)
    assert "a.mkv: FFmpeg cannot convert" in printed and "in 5 frames of 1 video." in printed
    assert [row["frame"] for row in results(tmp_path)[1]] == list("01234")
