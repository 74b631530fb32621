import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.loading.decoding import decode_image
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
        file = tmp_path / "out/detections.json"
        return printed, json.loads(file.read_bytes()) if file.exists() else None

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
    [expected] = model([decode_image(photos / "a.png").pixels])
    boxes = torch.tensor([row["bbox"] for row in rows])
    torch.testing.assert_close(
        torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1), expected["boxes"], rtol=0, atol=2e-3
    )
    assert [row["category_name"] for row in rows] == [model.classes[label - 1] for label in expected["labels"]]


def test_an_unreadable_image_does_not_lose_the_rest(predict, photos):
    (photos / "aa.jpg").write_bytes(b"no image")
    printed, rows = predict("source=photos", "data.workers=1", status=2)
    assert "aa.jpg" in printed and "Skipped 1: " in printed and {row["file_name"] for row in rows} == set(NAMES)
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
    paths = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != ".detector"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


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


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_large_jpeg_has_the_same_detections_and_a_picture_at_its_full_size(predict, photos, tmp_path, mode):
    tags = Image.Exif()
    tags[0x0112] = 6
    large = Image.open(photos / "a.png").resize((1600, 1200)).transpose(Image.Transpose.ROTATE_90).convert(mode)
    large.save(photos / "large.jpg", exif=tags, comment="private")
    rows = predict("source=photos/large.jpg", "pictures=false")[1]
    assert rows and predict("source=photos/large.jpg", "draw_threshold=1")[1] == rows
    picture = Image.open(tmp_path / "out/pictures/large.jpg")
    assert picture.size == (1600, 1200) and not picture.getexif() and "comment" not in picture.info
    assert (
        np.abs(np.asarray(picture, int) - decode_image(photos / "large.jpg").pixels.permute(1, 2, 0).numpy()).mean() < 2
    )


def test_a_checkpoint_with_a_nan_is_refused(run, predict, trained, shapes, tmp_path):
    checkpoint = read_file(trained)
    checkpoint.weights["roi_heads.stages.0.fc2.bias"][0] = torch.nan
    checkpoint.save(tmp_path / "nan.pt")
    message = "nan.pt holds NaN or infinite weights, first in roi_heads.stages.0.fc2.bias"
    assert message in predict("source=photos", "checkpoint=nan.pt", status=2)[0]
    assert message in run("eval", "checkpoint=nan.pt", f"data.val={shapes / 'val.json'}", status=2)
