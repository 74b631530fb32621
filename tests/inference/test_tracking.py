"""`track` and `line`, in the command and in Python."""

import gc
import signal
import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.inference.writers.counts import CountsWriter
from detector.reports.pictures import class_colour
from tests.inference.clips import read_clip, write_clip
from tests.inference.finders import Finder, by_colour, detections, predict_with, table  # noqa: F401

# ruff: noqa: F811
pytest.importorskip("trackers")
from benchmarks.moving_shapes import COLOURS, Mover, idf1, render, write_video

CROSSING = [
    Mover("circle", [(0, 16, 22), (72, 112, 98)], hidden=range(10, 19)),
    Mover("square", [(0, 112, 30), (72, 16, 110)]),
    Mover("triangle", [(12, 20, 110), (40, 20, 56), (72, 50, 16)], hidden=range(48, 57)),
]
BLANK = np.zeros((100, 200, 3), np.uint8)
LEVEL = [0, 50, 200, 50]


def at(x, y=50, score=0.9, label=1):
    return [x - 10, y - 10, x + 10, y + 10, score, label]


def scripted(script, **keys):
    frames = iter(script)
    return Finder(lambda _: next(frames), **keys)


def track(script, **keys):
    return detector.predict(scripted(script), [BLANK] * len(script), **{"track": True} | keys)


def ids(results):
    return [one["track_ids"].tolist() for one in results]


@pytest.mark.parametrize("step, workers", [(1, 0), (3, 3)])
def test_crossing_paths_and_short_occlusions(predict_with, tmp_path, step, workers):
    write_video(tmp_path / "a.mp4", render(CROSSING, 72))
    keys = "source=a.mp4", "track=true", "line=[0,64,128,64]", f"frame_step={step}", f"data.workers={workers}"
    last_line = predict_with(Finder(by_colour, list(COLOURS)), *keys).splitlines()[-1]
    assert "1 circle, 1 square, 1 triangle. Crossed the line: circle 1 down; square 1 down; triangle 1 up" in last_line
    expected = [("circle", 0, 72 - step), ("square", 0, 72 - step), ("triangle", 12, 72 - step)]
    assert sorted(row[2:] for row in table("tracks.csv")) == expected
    crossings = table("crossings.csv")
    assert [(row[2], row[5]) for row in crossings] == [("square", "down"), ("triangle", "up"), ("circle", "down")]
    assert [row[3] for row in crossings] == pytest.approx([31, 36, 40], abs=3)
    assert all(row[4] == pytest.approx(row[3] / 30, abs=1e-4) for row in crossings)
    assert idf1(CROSSING, range(0, 72, step), detections()) >= 0.9


@pytest.mark.parametrize("speed", [3, 12])
def test_a_dense_row_on_a_conveyor(speed):
    places = [range(speed * n - 28 * 7, speed * n + 1, 28) for n in range(410 // speed)]
    results = track([[at(x) for x in row if 10 <= x <= 190] for row in places], line=[100, 0, 100, 100])
    assert [item for one in results for item in one["crossings"].items()] == [(id, "right") for id in range(1, 9)]
    assert max(id for row in ids(results) for id in row) == 8


@pytest.mark.parametrize("rate", [1, 30, 1000])
def test_a_bounce_at_any_frame_rate(tmp_path, rate):
    clip = write_video(tmp_path / "a.mp4", [BLANK[:16, :16]] * 40, rate)
    results = detector.predict(scripted([[at(150 - 5 * abs(n - 20))] for n in range(40)]), clip, track=True)
    assert ids(results)[2:] == [[1]] * 38


def test_idf1_falls_with_a_swap():
    movers = [Mover("square", [(0, x, 20), (9, x, 20)], side=20) for x in (20, 80)]
    rows = [{"frame": n, "bbox": [x, 10, 20, 20], "track_id": x} for n in range(10) for x in (10, 70)]
    swapped = [row | {"track_id": 80 - row["track_id"]} if row["frame"] >= 7 else row for row in rows]
    assert (idf1(movers, range(10), rows), idf1(movers, range(10), swapped)) == (1, 0.7)


def test_a_trained_model_keeps_its_detections_and_gains_ids(trained, tmp_path):
    clip = write_video(tmp_path / "a.mp4", render([Mover("triangle", [(0, 30, 30), (8, 60, 50)], side=36)], 8))
    model = detector.load(trained)
    tracked, plain = detector.predict(model, clip, track=True), detector.predict(model, clip)
    assert all(
        torch.equal(one[name], other[name]) for one, other in zip(tracked, plain) for name in ("boxes", "scores")
    )
    assert [one[0] for one in ids(tracked)] == [-1, -1] + [1] * 6 and max(map(max, ids(tracked))) == 1
    assert tracked[0]["track_ids"].dtype == torch.int64 and tracked[0].keys() - plain[0].keys() == {"track_ids"}


def test_other_columns_stay_with_their_rows():
    class WithMasks(Finder):
        def forward(self, images, targets=None):
            [found] = super().forward(images)
            masks = torch.zeros(len(found["boxes"]), 1, 100, 200)
            masks[range(len(masks)), 0, 0, found["boxes"][:, 0].long()] = 1
            return [found | {"masks": masks, "keypoints": found["boxes"][:, None, :3]}]

    script = iter([[at(30), at(100, score=0.2), at(150)]] * 3 + [[at(150, score=0.3), at(100, score=0.2), at(30)]])
    found = detector.predict(WithMasks(lambda _: next(script)), [BLANK] * 4, track=True, score_threshold=0.5)[-1]
    assert found["track_ids"].tolist() == [2, 1] and found["keypoints"][:, 0, 0].tolist() == [140, 20]
    assert found["masks"].dense()[:, 0].nonzero()[:, 1].tolist() == [140, 20]


def test_faint_detections_continue_a_track_and_start_none():
    script = [[at(20 + 2 * n, score=0.9 if n < 3 or n > 40 else 0.2), at(20, 85, score=0.3)] for n in range(44)]
    model = scripted(script)
    model.score_threshold = 0.6
    assert ids(detector.predict(model, [BLANK] * 44, track=True)) == [[-1]] * 2 + [[1]] * 42
    assert model.score_threshold == 0.6


def test_a_false_alarm_that_lingers_is_no_object():
    assert ids(track([[at(50)]] + [[at(50, score=0.2)]] * 9)) == [[-1]] * 10


@pytest.mark.parametrize("frames, expected", [(6, -1), (12, 3)])
def test_a_box_over_known_objects_counts_only_if_it_lasts(frames, expected):
    pair = [at(50), at(75)]
    assert ids(track([pair] * 3 + [[*pair, [40, 40, 85, 60, 0.8, 1]]] * frames))[-1] == [1, 2, expected]


def test_a_class_that_flickers_counts_once_as_what_it_was_most(predict_with, tmp_path):
    labels = [2] * 5 + [1] * 3 + [2] + [1] * 6
    script = [[at(50, 35 + 5 * n, label=label), at(51, 35 + 5 * n, 0.8, 3 - label)] for n, label in enumerate(labels)]
    write_video(tmp_path / "a.mp4", [BLANK] * 15)
    printed = predict_with(scripted(script, classes=["=car", "van"]), "source=a.mp4", f"line={LEVEL}")
    assert "Tracked 1 =car. Crossed the line: =car 1 down." in printed
    assert table("tracks.csv") == [("a.mp4", 1, "'=car", 0, 14)]
    assert table("crossings.csv") == [("a.mp4", 1, "'=car", 4, 0.133333, "down")]


@pytest.mark.parametrize(
    "rate, step, missed, objects", [(50, 1, 40, 1), (10, 1, 40, 2), (50, 5, 40, 1), (0.2, 1, 2, 1)]
)
def test_an_id_lasts_for_a_second_or_three_frames(tmp_path, rate, step, missed, objects):
    script = ([[at(50)]] * 15 + [[]] * missed + [[at(50)]] * 15)[::step]
    clip = write_video(tmp_path / "a.mp4", [BLANK[:16, :16]] * (30 + missed), rate)
    assert ids(detector.predict(scripted(script), clip, track=True, frame_step=step))[-1] == [objects]


def test_each_video_starts_afresh_and_photos_have_no_ids(predict_with, tmp_path):
    for name in "ac":
        write_video(tmp_path / f"in/{name}.mp4", [BLANK] * 4)
    Image.fromarray(BLANK).save(tmp_path / "in/b.png")
    model = Finder(lambda _: [at(50), at(100, label=2)])
    printed = predict_with(model, "source=in", "track=true", "data.classes=[van]", "labels=coco")
    assert "Tracked 2 van." in printed and "b.png, are not tracked" in printed
    assert not Path("out/crossings.csv").exists()
    assert ids(detector.predict(model, ["in/a.mp4"] * 2, track=True)) == ([[-1, -1]] * 2 + [[1, 2]] * 2) * 2
    assert table("tracks.csv") == [("a.mp4", 1, "van", 0, 3), ("c.mp4", 1, "van", 0, 3)]
    assert [row["track_id"] for row in detections()] == [-1, -1, 1, 1, -1, -1, -1, 1, 1]


def test_two_streams_share_nothing():
    model = Finder(lambda _: [at(50)])
    first, second = (detector.stream(model, [BLANK] * 3, track=True) for _ in range(2))
    assert ids([*zip(first, second)][-1]) == [[1], [1]]


DOWN, JITTER = list(range(20, 50, 4)), [53, 47, 54, 46, 52, 48, 53]


@pytest.mark.parametrize(
    "heights, line, expected",
    [
        (DOWN + JITTER + [58, 64, 70], LEVEL, ["down"]),
        (DOWN + JITTER + [47], LEVEL, ["down"]),
        (DOWN + JITTER + DOWN[::-1], LEVEL, ["down", "up"]),
        ([*DOWN, 52, 56, 60, 64, 64, 60, 56, 52, 48], [200, 50, 0, 50], ["down", "up"]),
        (JITTER * 3, LEVEL, []),
        ([46, 52, 58, 64], LEVEL, ["down"]),
        ([*DOWN, 52, 58, 64], [0, 50, 90, 50], []),
        ([*DOWN, 52, 58, 64], [70, 10, 130, 90], ["left"]),
        ([*DOWN, 52, 58, 64], [70, 90, 130, 10], ["right"]),
    ],
    ids=["jitters", "stays", "turns", "returns", "stands", "starts near", "beside", "steep", "steep and rising"],
)
def test_crossings(heights, line, expected):
    results = track([[at(100, y)] for y in heights], line=line, track=False)
    assert [way for one in results for way in one["crossings"].values()] == expected


@pytest.mark.parametrize("faint_frames, expected", [(3, []), (12, ["down", "up"])])
def test_faint_boxes_cross_only_if_they_last(faint_frames, expected):
    sure = [[at(100, 38)]] * 3
    results = track(sure + [[at(100, 52, 0.2)]] * faint_frames + sure, line=LEVEL)
    assert ids(results)[2:] == [[1]] * (4 + faint_frames)
    assert [way for one in results for way in one["crossings"].values()] == expected


def test_a_crossing_is_written_while_its_object_lingers(predict_with, tmp_path):
    def find(_):
        number = next(numbers)
        written.append(len(table("crossings.csv")) if number else 0)
        return [at(100, min(30 + 6 * number, 70))]

    numbers, written = count(), []
    write_video(tmp_path / "a.mp4", [BLANK] * 30, rate=2)
    predict_with(Finder(find), "source=a.mp4", f"line={LEVEL}", "pictures=false")
    assert written[-1] == 1 == len(table("crossings.csv"))


def test_the_video_shows_ids_trails_the_line_and_the_totals(predict_with, tmp_path):
    write_video(tmp_path / "a.mp4", [np.full((200, 520, 3), 90, np.uint8)] * 20)
    script = [[at(200, 20 + 6 * n), at(400, 150)] for n in range(20)]
    predict_with(scripted(script), "source=a.mp4", "line=[0,100,520,100]")
    first, *_, last = (frame.astype(int) for frame in read_clip(tmp_path / "out/pictures/a.mp4")[1])

    def nearest_colour(pixels):
        colours = np.array([(90, 90, 90), class_colour(1), class_colour(2), (255, 255, 0)])
        furthest = pixels.reshape(-1, 3)[np.abs(pixels - 90).sum(-1).argmax()]
        return ["none", 1, 2, "line"][np.abs(colours - furthest).sum(1).argmin()]

    assert nearest_colour(first[50:60, 195:205]) == "none" and nearest_colour(last[50:60, 195:205]) == 1
    assert nearest_colour(last[145:155, 387:394]) == 2 and nearest_colour(last[99:101, 300:310]) == "line"
    assert np.abs(first[:12, :40] - 90).max() < 10 and last[:12, :40].min() < 30 and last[:12, :40].max() > 200
    result = {"boxes": [[20, 30, 90, 90]], "labels": [1]}
    drawn = [np.asarray(detector.draw(BLANK, result | {"track_ids": torch.tensor([id])}, ["car"])) for id in (-1, 1, 2)]
    assert [tuple(one[60, 20]) for one in drawn] == [class_colour(1), class_colour(1), class_colour(2)]
    assert not np.array_equal(drawn[0], drawn[1])


def test_after_ctrl_c_the_tables_end_where_the_other_files_do(predict_with, tmp_path, monkeypatch):
    add = CountsWriter.adding

    def interrupted_add(writer, prediction):
        if prediction.input.frame.number == 7:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        return add(writer, prediction)

    monkeypatch.setattr(CountsWriter, "adding", interrupted_add)
    write_clip(tmp_path / "a.mp4", [BLANK] * 20)
    model = scripted([[at(100, 30 + 4 * n)] for n in range(20)])
    printed = predict_with(model, "source=a.mp4", f"line={LEVEL}", status=130)
    assert "Stopped after 8 frames of 1 video. Tracked 1 car. Crossed the line: car 1 down." in printed
    assert table("tracks.csv") == [("a.mp4", 1, "car", 0, 7)] and len(table("crossings.csv")) == 1


def test_an_endless_stream_keeps_nothing_of_past_objects():
    script = ([at(20 + 40 * (n // 10 % 4), 32 + 4 * (n % 10))] for n in count())
    results = detector.stream(scripted(script), (BLANK for _ in count()), line=LEVEL)

    def objects_after(frames):
        last = max(one["track_ids"].item() for one in islice(results, frames))
        gc.collect()
        return last, len(gc.get_objects())

    (_, before), (last, after) = objects_after(80), objects_after(200)
    assert last == 28 and after - before < 20


@pytest.mark.parametrize(
    "key, message",
    [
        ("line=[1,2,3]", "line must be a list of 4 items"),
        ("line=[5,5,5,5]", "two different points in pixels"),
        ("line=[0,0.5,1,0.5]", "two different points in pixels"),
        ("track=true", "track has no effect on photos"),
    ],
)
def test_mistakes(run, shapes, key, message):
    assert message in run("predict", "checkpoint=none", f"source={shapes}", key, status=2)


def test_a_line_outside_the_frame_and_a_missing_library_are_named(predict_with, tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", [BLANK])
    model = Finder(lambda _: [])
    printed = predict_with(model, "source=a.mp4", "line=[0,540,1920,540]")
    assert "a.mp4, of 200x100, so nothing crosses" in printed and "Tracked no object" in printed
    assert table("tracks.csv") == table("crossings.csv") == []
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert "pip install trackers" in predict_with(model, "source=a.mp4", "track=true", status=2)
