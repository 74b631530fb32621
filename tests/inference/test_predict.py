import json
import shutil
import signal
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.inference.predictor import Predictor
from detector.loading.decoding import read_image
from detector.weights.checkpoint import read_file

NAMES = ["a.png", "b [1], é.PNG", "inner/a.png"]


@pytest.fixture
def photos(shapes, tmp_path):
    (tmp_path / "photos/inner").mkdir(parents=True)
    for name, path in zip(NAMES, sorted(path for path in shapes.rglob("*") if path.suffix in (".png", ".jpg"))):
        Image.open(path).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


@pytest.fixture
def predict(run, trained, photos, tmp_path):
    def predict(*arguments, status=0):
        printed = run("predict", f"checkpoint={trained}", "output=out", "data.workers=0", *arguments, status=status)
        return printed, None if status else json.loads((tmp_path / "out/detections.json").read_text(encoding="utf-8"))

    return predict


@pytest.mark.parametrize(
    "source, names", [("photos", NAMES), ("photos/b [1], é.PNG", NAMES[1:2]), ("photos/**/a.*", NAMES[::2])]
)
def test_an_image_a_folder_or_a_glob(predict, tmp_path, source, names):
    rows = predict(f"source={source}")[1]
    assert sorted({row["file_name"] for row in rows}) == names
    assert all(Image.open(tmp_path / "out/pictures" / name).width >= 256 for name in names)


@pytest.mark.parametrize("source", ["photos", "photos/*/*.png", "photos/inner/../in*/a.png"])
def test_a_lone_subfolder_stays_in_the_names(predict, photos, source):
    for name in NAMES[:2]:
        (photos / name).unlink()
    assert {row["file_name"] for row in predict(f"source={source}")[1]} == {"inner/a.png"}


@torch.no_grad()
def test_the_rows_are_the_models_detections(predict, trained, photos):
    model, rows = detector.load(trained), predict("source=photos/a.png", "device=cpu")[1]
    [expected] = model([read_image(photos / "a.png")])
    boxes = torch.tensor([row["bbox"] for row in rows])
    torch.testing.assert_close(
        torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1), expected["boxes"], rtol=0, atol=2e-3
    )
    assert [row["category_name"] for row in rows] == [model.classes[label - 1] for label in expected["labels"]]


def test_an_unreadable_image_does_not_lose_the_rest(predict, photos):
    (photos / "aa.jpg").write_bytes(b"no image")
    printed, rows = predict("source=photos", "data.workers=1")
    assert "aa.jpg" in printed and "1 unreadable" in printed and {row["file_name"] for row in rows} == set(NAMES)
    assert "no image in" in predict("source=photos/aa.jpg", status=2)[0]


def test_a_turned_photo_is_seen_upright(predict, photos):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.open(photos / "a.png").transpose(Image.Transpose.ROTATE_90).save(photos / "turned.png", exif=tags)
    upright, turned = ([row["bbox"] for row in predict(f"source=photos/{name}.png")[1]] for name in ("a", "turned"))
    assert upright and turned == upright


def test_class_names_in_any_script(predict, trained, tmp_path):
    classes = ["圆形", "مربع $x$", "треугольник\n🙂"]
    replace(read_file(trained), classes=classes).save(tmp_path / "named.pt")
    rows = predict("source=photos", "checkpoint=named.pt", "model.score_threshold=0")[1]
    assert {row["category_name"] for row in rows} == set(classes)


def test_only_sure_detections_are_drawn(predict, tmp_path):
    def colours(threshold):
        predict("source=photos/a.png", f"draw_threshold={threshold}")
        return np.asarray(Image.open(tmp_path / "out/pictures/a.png"))

    plain, zoom = np.asarray(Image.open(tmp_path / "photos/a.png")), len(colours(1))
    zoom //= len(plain)
    assert np.array_equal(colours(1)[::zoom, ::zoom], plain) and not np.array_equal(colours(0.1), colours(1))


def test_the_source_is_never_overwritten(predict, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "out/pictures")
    assert "output=" in predict("source=out/pictures", status=2)[0]


def files_under(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_source_with_two_dots_writes_only_in_output_and_counts_once(predict, photos, tmp_path):
    (photos / "inner/one").mkdir()
    (photos / "inner/two").mkdir()
    before = files_under(photos)
    printed, rows = predict("source=photos/inner/*/../../../**/a.png")
    assert "in 2 images" in printed and {row["file_name"] for row in rows} == {"a.png", "inner/a.png"}
    assert files_under(photos) == before
    assert set(files_under(tmp_path / "out")) == {
        "detections.json",
        "counts.csv",
        "pictures/a.png",
        "pictures/inner/a.png",
    }


def test_every_image_gets_a_picture_of_its_own(predict, photos, tmp_path):
    names = ["b.tif", "b.tif.jpg", "b.tif-2.jpg", "A.png", "n" * 246 + ".png", "n" * 251 + ".tif", "n" * 251 + ".bmp"]
    for name in names:
        Image.open(photos / "a.png").save(photos / name)
    Image.new("RGB", (70_000, 8)).save(photos / "strip.tif")
    printed = predict("source=photos")[0]
    pictures = files_under(tmp_path / "out/pictures")
    assert len({name.casefold() for name in pictures}) == len(files_under(photos)) and "No picture" not in printed
    assert {"b.tif.jpg", "b.tif-2.jpg", "b.tif-3.jpg", names[4], "strip.tif.jpg"} <= set(pictures)


def test_a_picture_that_cannot_be_written_costs_no_detection(predict, tmp_path):
    (tmp_path / "out/pictures/a.png").mkdir(parents=True)
    printed, rows = predict("source=photos")
    assert "Cannot write out/pictures/a.png" in printed and "Free some space" not in printed
    assert {row["file_name"] for row in rows} == set(NAMES)


@pytest.fixture
def at_second_image(monkeypatch):
    def arrange(action):
        detect, actions = Predictor.__call__, iter([None, action])

        def preceded(predictor, images):
            if due := next(actions, None):
                due()
            return detect(predictor, images)

        monkeypatch.setattr(Predictor, "__call__", preceded)

    return arrange


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_stop_keeps_the_finished_images(predict, at_second_image, tmp_path, number):
    at_second_image(lambda: signal.getsignal(number)(number, None))
    assert "Stopped after 1 of 3 images" in predict("source=photos", status=128 + number)[0]
    assert {row["file_name"] for row in json.loads((tmp_path / "out/detections.json").read_text())} == {"a.png"}


def test_a_long_job_writes_as_it_goes(predict, at_second_image, tmp_path):
    rows = []
    at_second_image(lambda: rows.extend(json.loads((tmp_path / "out/detections.json").read_text())))
    predict("source=photos")
    assert {row["file_name"] for row in rows} == {"a.png"}


def test_an_image_that_does_not_fit_in_memory_is_skipped(predict, at_second_image):
    at_second_image(Mock(side_effect=MemoryError))
    printed, rows = predict("source=photos")
    assert f"{NAMES[1]}: out of memory" in printed and {row["file_name"] for row in rows} == set(NAMES[::2])


def test_images_that_hit_the_cap_are_counted(predict):
    assert (
        "cap of 1 detections, and may hold more: 3, such as a.png"
        in predict("source=photos", "model.max_detections=1")[0]
    )
    assert "the cap" not in predict("source=photos")[0]


def test_a_checkpoint_with_a_nan_is_refused(run, predict, trained, shapes, tmp_path):
    checkpoint = read_file(trained)
    checkpoint.weights["roi_heads.stages.0.fc2.bias"][0] = torch.nan
    checkpoint.save(tmp_path / "nan.pt")
    message = "nan.pt holds NaN or infinite weights, first in roi_heads.stages.0.fc2.bias"
    assert message in predict("source=photos", "checkpoint=nan.pt", status=2)[0]
    assert message in run("eval", "checkpoint=nan.pt", f"data.val={shapes / 'val.json'}", status=2)
