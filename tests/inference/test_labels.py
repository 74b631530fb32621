"""`predict labels=`, read back by our own readers."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.config.data import DataConfig
from detector.datasets.annotations import Wanted
from detector.datasets.splits import load_splits, load_val
from tests.test_docs import blocks

CLASSES = ["a & <b>", "猫 2", "#3"]


@pytest.fixture
def predict(run, trained, shapes, tmp_path):
    """On photos in two folders: one turned by its EXIF tag, one that is decoded smaller, and one without objects."""
    model, (first, second, third) = detector.load(trained), sorted(shapes.glob("val/*.jpg"))[:3]
    model.classes = CLASSES
    (tmp_path / "photos/more").mkdir(parents=True)
    shutil.copy(first, tmp_path / "photos/a.1 é.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(second).resize((150, 200)).save(tmp_path / "photos/more/a.1 é.jpg", exif=exif)
    Image.open(third).resize((640, 512)).save(tmp_path / "photos/large.jpg")
    Image.new("RGB", (90, 70), (40, 40, 40)).save(tmp_path / "photos/empty.png")
    keys = f"checkpoint={detector.save(model, tmp_path / 'model.pt')}", "source=photos", "output=out", "device=cpu"
    return lambda *more, status=0: run("predict", *keys, "data.workers=0", *more, status=status)


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_our_readers_get_the_same_boxes_back(predict, tmp_path, format):
    assert "a score of 0.5 or more" in predict(f"labels={format}", f"pictures={format == 'voc'}")
    expected = defaultdict(list)
    for row in json.loads((tmp_path / "out/detections.json").read_text()):
        if row["score"] >= 0.5:
            expected[row["file_name"]].append((row["category_name"], pytest.approx(row["bbox"], abs=1e-3)))
    val, _ = load_val(DataConfig(val="out/labels", images="photos"), CLASSES)
    assert len(val) == 4 and len(expected) == 3
    for index in range(4):
        boxes = range(val.starts[index], val.starts[index + 1])
        found = [(val.categories[val.box_categories[box]].name, val.boxes[box].tolist()) for box in boxes]
        assert found == expected[val.path(index).relative_to(tmp_path / "photos").as_posix()]


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_labels_find_their_images_after_both_have_moved(predict, shapes, tmp_path, format):
    predict(f"labels={format}", "pictures=false")
    (moved := tmp_path / "moved/away").mkdir(parents=True)
    for name in ("out", "photos"):
        (tmp_path / name).rename(moved / name)
    shutil.copytree(moved / "photos", moved / "images")  # where they would be looked for without the record
    sets = str(shapes / "train.json"), str(moved / "out/labels")
    for keys in {}, {"images": str(shapes)}:
        splits = load_splits(DataConfig(train=sets, val=str(shapes / "val.json"), **keys), 0)
        paths = map(splits.train.path, range(len(splits.train)))
        assert sum(path.is_relative_to(moved / "photos") for path in paths) >= 3  # one is a copy of a val image


@pytest.mark.parametrize(("key", "format"), [("keypoints", "coco"), ("keypoints", "yolo"), ("rotated", "voc")])
def test_the_models_keypoints_and_rotated_boxes_come_back(predict, tmp_path, key, format):
    stored, names = detector.load(tmp_path / "model.pt"), {"keypoint_names": ("tip", "base"), "keypoint_flips": (1, 0)}
    keys = vars(stored.config) | {key: True} | (names if key == "keypoints" else {})
    torch.manual_seed(0)
    model = detector.build("tiny", CLASSES, tmp_path / "model.pt", **keys)
    for weight in model.heads.parameters():
        weight.data.normal_(std=0.3 if key == "keypoints" else 0.02)  # for sure points, and for angles
    detector.save(model, tmp_path / "model.pt")
    predict(f"labels={format}", "pictures=false")
    rows = [row for row in json.loads((tmp_path / "out/detections.json").read_text()) if row["score"] >= 0.5]
    val, _ = load_val(DataConfig(val="out/labels"), CLASSES, wanted=Wanted(**{key: True}))
    if key == "rotated":
        assert val.rotated_boxes[:, 4].any() and np.allclose(
            val.rotated_boxes, [row["rotated_box"] for row in rows], atol=0.01
        )
    else:
        points = np.reshape([row["keypoints"] for row in rows], (-1, 2, 3))
        sure = points[..., 2] >= 0.2
        assert sure.any() and np.allclose(val.keypoints[..., :2], points[..., :2] * sure[..., None], atol=0.01)
        assert (val.skeleton.names, val.skeleton.flips) == tuple(names.values())


def test_labels_find_their_images_from_a_linked_output_folder(predict, tmp_path):
    (tmp_path / "disk/results").mkdir(parents=True)
    (tmp_path / "out").symlink_to("disk/results")
    predict("labels=coco", "pictures=false")
    assert load_val(DataConfig(val="out/labels"), CLASSES)[0].path(0).is_relative_to(tmp_path / "photos")


def test_labels_that_may_have_been_corrected_are_not_replaced(predict, tmp_path):
    predict("labels=voc")
    predict("labels=yolo")
    assert not list(tmp_path.glob("out/**/*.xml"))
    (tmp_path / "out/labels/large.txt").write_text("corrected")
    assert "large.txt was changed" in predict("labels=yolo", status=2)
    assert (tmp_path / "out/labels/large.txt").read_text() == "corrected"


@pytest.mark.parametrize(("format", "name"), [("voc", "LARGE.png"), ("yolo", "classes.png")])
def test_images_that_would_share_a_label_file_are_named(predict, tmp_path, format, name):
    shutil.copy(tmp_path / "photos/empty.png", tmp_path / "photos" / name)
    assert name in predict(f"labels={format}", status=2)
    predict("labels=coco")


def test_an_animation_points_to_the_recipe(predict, tmp_path):
    frames = [Image.new("RGB", (40, 40), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "photos/moving.gif", save_all=True, append_images=frames[1:])
    frames[0].save(tmp_path / "photos/still.gif")
    notes = [line for line in predict().splitlines() if "docs/prediction.md" in line]
    assert len(notes) == 1 and "moving.gif" in notes[0] and "still" not in notes[0]


def test_the_manuals_recipe_detects_in_every_frame(trained, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    shutil.copy(trained, "run/best.pt")
    first, *others = (Image.open(path).resize((128, 128)) for path in sorted(shapes.glob("val/*.jpg"))[:3])
    first.save("clip.gif", save_all=True, append_images=others)
    exec(blocks("docs/prediction.md", "python")[0], {})
    assert len(set(capsys.readouterr().out.split("tensor")[1:])) == 3
