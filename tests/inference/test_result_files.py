"""`predict`'s files end at the same image, whatever ends the command and whichever threads write them."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.inference.predictor import Prediction
from detector.inference.sources.inputs import Input
from detector.inference.writers import growing_file, picture_writer
from detector.inference.writers.labels import label_writer
from detector.loading.decoding import DecodedImage
from detector.model.faster_rcnn import FasterRCNN
from detector.portable import images
from detector.portable.detections import Detections
from detector.runtime import threads
from detector.runtime.outputs import Outputs

NAMES = [f"{letter}.jpg" for letter in "abcdefg"]
FORMATS = ["coco", "yolo", "voc"]


@pytest.fixture
def arguments(trained, shapes, tmp_path):
    (tmp_path / "in").mkdir()
    for name, path in zip(NAMES, sorted(shapes.glob("val/*.jpg")), strict=True):
        shutil.copy(path, tmp_path / "in" / name)
    return "predict", f"checkpoint={trained}", "source=in", "output=out", "device=cpu"


@pytest.fixture(params=["no threads", "in turns", "on spare cores"])
def predict(request, run, arguments, monkeypatch):
    spare = 3 * (request.param == "on spare cores")
    monkeypatch.setattr(threads, "core_count", lambda: torch.get_num_threads() + spare)
    workers = 0 if request.param == "no threads" else 3
    return lambda *more, status=0: run(*arguments, f"data.workers={workers}", *more, status=status)


@pytest.fixture
def before_detecting(monkeypatch):
    def arrange(name, action):
        forward, names = FasterRCNN.forward, iter(NAMES)

        def preceded(model, images):
            if next(names) == name:
                action()
            return forward(model, images)

        monkeypatch.setattr(FasterRCNN, "forward", preceded)

    return arrange


def raising(error):
    def action(*_):
        raise error

    return action


def counts():
    with Path("out/counts.csv").open(encoding="utf-8-sig", newline="") as file:
        return {name: sum(map(int, numbers)) for name, *numbers in list(csv.reader(file))[1:]}


def labels(trained, folder="out/labels"):
    val, _ = load_val(DataConfig(val=folder, images="in"), detector.load(trained).classes)
    return {val.path(index).name: val.starts[index + 1] - val.starts[index] for index in range(len(val))}


def assert_all_hold(names, trained):
    rows = json.loads(Path("out/detections.json").read_bytes())
    assert list(dict.fromkeys(row["file_name"] for row in rows)) == list(counts()) == names
    assert labels(trained) == counts() and sum(counts().values()) >= len(names)
    assert sorted(path.name for path in Path("out/pictures").iterdir()) == names
    assert not list(Path("out").rglob(".partial*"))


def test_threads_change_no_byte(predict, run, arguments, monkeypatch):
    def written():
        return {path: path.read_bytes() for path in Path("out").rglob("*.*") if ".detector" not in path.parts}

    run(*arguments, "labels=coco", "data.workers=0")
    expected, draw, delays = written(), picture_writer.draw_detections, iter([0.2])
    monkeypatch.setattr(picture_writer, "draw_detections", lambda *given: time.sleep(next(delays, 0)) or draw(*given))
    predict("labels=coco")
    assert written() == expected and len(expected) == 10


def test_a_users_columns_reach_the_rows_and_replace_none_of_ours(run, arguments, monkeypatch):
    def with_columns(model, images, forward=FasterRCNN.forward):
        return [one | dict.fromkeys(["classes", "bbox"], one["labels"] + 10) for one in forward(model, images)]

    monkeypatch.setattr(FasterRCNN, "forward", with_columns)
    run(*arguments, "source=in/a.jpg", "labels=coco")
    labelled = json.loads(Path("out/labels/annotations.json").read_bytes())["annotations"]
    for rows in (labelled, json.loads(Path("out/detections.json").read_bytes())):
        assert rows and all(row["classes"] == row["category_id"] + 10 and len(row["bbox"]) == 4 for row in rows)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_stop_keeps_the_finished_images(predict, before_detecting, trained, number):
    before_detecting("e.jpg", lambda: signal.getsignal(number)(number, None))
    assert "Stopped after 4 of 7 images" in predict("labels=yolo", status=128 + number)
    assert_all_hold(NAMES[:4], trained)


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_ends_all_files_at_the_same_image(predict, trained, monkeypatch, format):
    write_end, left = growing_file.GrowingFile._write_end, [4]

    def on_a_full_disk(file, start, data):
        if file._name.startswith("labels/") and data:
            left[0] -= 1
            if not left[0]:
                write_end(file, start, data[:5])
                raise detector.UserError("No space left")
        write_end(file, start, data)

    monkeypatch.setattr(growing_file.GrowingFile, "_write_end", on_a_full_disk)
    assert "Stopped after 3 of 7 images" in predict(f"labels={format}", status=2)
    assert_all_hold(NAMES[:3], trained)


def test_a_file_that_the_system_cuts_short_stays_whole(run, arguments, trained):
    resource = pytest.importorskip("resource")
    run(*arguments, "pictures=false")
    limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), Path("out/detections.json").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 50, limits[1]))
    try:
        assert "Cannot write out/detections.json" in run(*arguments, "pictures=false", "labels=yolo", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads(Path("out/detections.json").read_bytes())[-1]["file_name"] == NAMES[5]
    assert list(counts()) == NAMES[:6] and labels(trained) == counts()


@pytest.mark.parametrize("format", FORMATS)
def test_the_labels_are_there_while_the_command_runs(run, arguments, before_detecting, trained, format):
    seen = []
    before_detecting("d.jpg", lambda: seen.extend([counts(), labels(trained)]))
    run(*arguments, f"labels={format}", "data.workers=0")
    assert list(seen[0]) == NAMES[:3] and seen[0] == seen[1]


@pytest.mark.parametrize("format", FORMATS)
def test_a_crash_after_any_write_leaves_whole_images_labels(run, arguments, trained, monkeypatch, format):
    writing, copies = Outputs.writing, []

    @contextmanager
    def copied(outputs, name):
        with writing(outputs, name) as path:
            yield path
        if name.startswith("labels/") and len(counts()) > 1:
            copies.append(shutil.copytree("out/labels", f"copy{len(copies)}"))

    monkeypatch.setattr(Outputs, "writing", copied)
    run(*arguments, "source=in/[abc].jpg", f"labels={format}", "data.workers=0")
    found, whole = [list(labels(trained, copy).items()) for copy in copies], list(counts().items())
    assert len(found) >= 4 and found[-1] == whole and all(one == whole[: len(one)] for one in found)


def test_a_second_command_on_the_folder_is_refused(run, arguments, before_detecting, trained):
    before_detecting("d.jpg", lambda: printed.append(run(*arguments, "source=in/a.jpg", status=2)))
    printed = []
    run(*arguments, "labels=coco")
    assert "another job is writing to out" in printed[0]
    assert_all_hold(NAMES, trained)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGKILL")
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_after_kill_9_the_labels_read_back_and_the_folder_serves_again(run, arguments, trained, format):
    for number in range(300):
        shutil.copy(f"in/{NAMES[number % 7]}", f"in/z{number:04}.jpg")
    table = Path("out/counts.csv")
    with subprocess.Popen([sys.executable, "-m", "detector", *arguments, f"labels={format}"]) as process:
        while process.poll() is None and not (table.exists() and table.read_bytes().count(b"\n") > 20):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert list(labels(trained).items()) in (list(counts().items()), list(counts().items())[:-1])
    run(*arguments, "source=in/?.jpg", f"labels={format}")
    assert_all_hold(NAMES, trained)


@pytest.mark.parametrize("stage", ["decoding", "the model"])
def test_an_image_that_does_not_fit_in_memory_is_skipped(predict, before_detecting, trained, monkeypatch, stage):
    if stage == "the model":
        before_detecting("b.jpg", raising(MemoryError))
    else:
        to_array, fail = images.to_array, raising(MemoryError)
        monkeypatch.setattr(
            images, "to_array", lambda one, *more: (fail if "b.jpg" in str(one.filename) else to_array)(one, *more)
        )
    printed = predict("labels=coco", status=2)
    assert "does not fit in memory" in printed and "Skipped 1: " in printed and "in 6 images" in printed
    assert_all_hold([NAMES[0], *NAMES[2:]], trained)


@pytest.mark.parametrize("error", [MemoryError(), OSError(28, "No space left on device")])
def test_a_picture_that_cannot_be_made_costs_no_detection(predict, monkeypatch, error):
    save = Image.Image.save
    monkeypatch.setattr(
        Image.Image,
        "save",
        lambda one, path, **keys: raising(error)() if "b.jpg" in str(path) else save(one, path, **keys),
    )
    assert "b.jpg. Only the picture is missing" in predict(status=2) and list(counts()) == NAMES
    assert sorted(path.name for path in Path("out/pictures").iterdir()) == [NAMES[0], *NAMES[2:]]


@pytest.mark.parametrize("format, boxes", [("coco", 0), ("coco", 10), ("yolo", 10)])
def test_labels_are_not_kept_in_memory_nor_copied_over_and_over(tmp_path, monkeypatch, format, boxes):
    found = Detections(np.tile([1.0, 2, 5, 6], (boxes, 1)), np.ones(boxes), np.ones(boxes, int))
    image, copied, copy = DecodedImage(torch.zeros(3, 8, 8)), [], shutil.copyfileobj
    monkeypatch.setattr(shutil, "copyfileobj", lambda old, new: copy(old, new) or copied.append(new.tell()))
    with (
        Outputs(tmp_path, "predict", ["labels/"]) as outputs,
        closing(label_writer(outputs, format, ["a"], [1])) as writer,
    ):
        tracemalloc.start()
        try:
            for number in range(300):
                writer.add(Prediction(Input(image, None, number, f"{number}.jpg"), found))
                if number == 99:
                    held = tracemalloc.get_traced_memory()[0]
            grown = tracemalloc.get_traced_memory()[0] - held
        finally:
            tracemalloc.stop()
    assert grown < 200 * (100 if format == "coco" else 700)  # the folder's owner notes each file
    if format == "coco":
        text = (tmp_path / "labels/annotations.json").read_text()
        assert [one["id"] for one in json.loads(text)["images"]] == list(range(300)) and "  " not in text
        assert len(text) < sum(copied) < 8 * len(text)
