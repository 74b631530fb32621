import json

import numpy as np
import pytest
from PIL import Image

from detector.autofit.anchor_fit import Geometry, best_anchors, better_input_size
from detector.autofit.check_data import check_data
from detector.config.layers import Layers, resolve
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.reports.data_check import write_data_report

USUAL = Geometry(800, 1333, (32, 64, 128, 256, 512), (0.5, 1, 2))


def check(path, val=None, max_detections=100):
    keys = {"data.train": path, "data.val": val or path, "model.max_detections": max_detections}
    return write_data_report(check_data(resolve(RunConfig, Layers(user=keys | {"output": path.parent / "out"}))))


def test_the_report(coco, load_coco, tmp_path):
    coco["categories"] += [{"id": 3, "name": "$猫^$"}]
    coco["annotations"][1]["bbox"] = [5, 5, 0, 0]
    text = check(load_coco(coco)[0].source, max_detections=1)
    report = json.loads((tmp_path / "out/check.json").read_text(encoding="utf-8"))
    for split in (report["train"], report["val"]):
        assert (split["images"], split["boxes"], split["classes"]) == (2, 2, ["cat", "dog", "$猫^$"])
        assert split["per_class"] == {"cat": 1, "dog": 1, "$猫^$": 0}
    assert report["overrides"] and all(line in text for line in report["problems"] + report["overrides"])
    for words in ("not trained on: 1", "cannot be learnt: $猫^$", "model.max_detections=100"):
        assert words in text
    for name in ("box_sizes.png", "samples.jpg"):
        with Image.open(tmp_path / "out" / name) as picture:
            assert np.asarray(picture).std() > 10


def test_masks_are_counted_and_drawn_for_a_model_without_them(coco, load_coco, tmp_path):
    assert "mask" not in check(load_coco(coco)[0].source).replace(tmp_path.name, "")
    boxes_only = (tmp_path / "out/samples.jpg").read_bytes()
    coco["annotations"][0]["segmentation"] = [[10, 10, 40, 10, 10, 30]]
    (tmp_path / "out").rename(tmp_path / "before")
    assert "Objects with a mask: 1 in train, 1 in val. model.masks=true" in check(load_coco(coco)[0].source)
    assert json.loads((tmp_path / "out/check.json").read_text(encoding="utf-8"))["train"]["masks"] == 1
    assert (tmp_path / "out/samples.jpg").read_bytes() != boxes_only


def test_damage_inside_a_file_is_found(coco, load_coco, write_image):
    path = write_image("c.png")
    path.write_bytes(path.read_bytes()[:500] + bytes(500) + path.read_bytes()[1000:])
    coco["images"][0]["file_name"] = "c.png"
    source = load_coco(coco)[0].source  # its header and end are whole
    assert len(load_coco(coco, skip_unreadable=True)[0]) == 1
    with pytest.raises(UserError, match=r"c\.png"):
        check(source, max_detections=100)


def boxes(low, high, ratio, image):
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), (500, 1)))
    return sizes * [ratio**0.5, ratio**-0.5], np.tile(image, (500, 1))


def test_sizes_and_anchors_that_suit_are_left_alone():
    sides = boxes(32, 500, 1, (800, 1200))
    assert best_anchors(USUAL, *sides) == USUAL and better_input_size(USUAL, *sides) is None


@pytest.mark.parametrize(
    ("sides", "key", "expected"),
    [
        (boxes(10, 40, 1, (800, 1200)), "anchor_sizes", (12, 24, 48, 96, 192)),
        (boxes(40, 200, 8, (800, 1200)), "anchor_ratios", (4, 8, 16)),
    ],
)
def test_the_best_anchors_cover_the_boxes(sides, key, expected):
    better = best_anchors(USUAL, *sides)
    assert getattr(better, key) == expected
    assert (better.best_ious(*sides) >= 0.5).mean() > 0.9


def test_the_input_grows_for_small_boxes_and_shrinks_for_small_images():
    assert better_input_size(USUAL, *boxes(20, 60, 1, (3000, 4000)))[0] == 1216
    assert better_input_size(USUAL, *boxes(40, 100, 1, (128, 128)))[0] == 128


def test_duplicates_and_thin_classes(coco, load_coco, write, tmp_path):
    load_coco(coco), write("val.json", coco | {"annotations": coco["annotations"][:1]})
    twin = coco["annotations"][0] | {"bbox": [10, 10, 30, 20.2]}
    coco["annotations"] += [twin | {"id": 4}, twin | {"id": 5, "category_id": 2}]
    text = check(write("set.json", coco), tmp_path / "val.json")
    assert "the same class (IoU 0.95 or more), kept: 1 (a.jpg)" in text
    assert "another class (IoU 0.95 or more), kept: 1 (a.jpg)" in text
    assert "too few to learn well: cat (2), dog (3)" in text and "not scored: dog" in text


@pytest.mark.slow
def test_the_demo_can_be_checked(run):
    assert "train: 512 images" in run("check-data", "experiment=demo", "output=out")
