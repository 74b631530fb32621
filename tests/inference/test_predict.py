import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.data.images import read_image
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


@torch.no_grad()
def test_the_rows_are_the_models_detections(predict, trained, photos):
    model, rows = detector.load(trained), predict("source=photos/a.png", "device=cpu")[1]
    [expected] = model([read_image(photos / "a.png", "auto")])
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
