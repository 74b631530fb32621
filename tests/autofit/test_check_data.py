import json

import numpy as np
import pytest
from PIL import Image

from detector.config.layers import Layers, resolve
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.reports.data_check import run_check


def check(path, val=None, max_detections=100):
    keys = {"data.train": path, "data.val": val or path, "model.max_detections": max_detections}
    return run_check(resolve(RunConfig, Layers(user=keys | {"output": path.parent / "out"})))[1]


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


def test_duplicates_and_thin_classes(coco, load_coco, write, tmp_path):
    load_coco(coco), write("val.json", coco | {"annotations": coco["annotations"][:1]})
    twin = coco["annotations"][0] | {"bbox": [10, 10, 30, 20.2]}
    coco["annotations"] += [twin | {"id": 4}, twin | {"id": 5, "category_id": 2}]
    text = check(write("set.json", coco), tmp_path / "val.json")
    assert "the same class (IoU 0.95 or more), kept: 1 (a.jpg)" in text
    assert "another class (IoU 0.95 or more), kept: 1 (a.jpg)" in text
    assert "too few to learn well: cat (2), dog (3)" in text and "not scored: dog" in text


def test_of_thousands_of_classes_the_largest_are_printed(coco, load_coco, tmp_path):
    coco["categories"] += [{"id": number, "name": f"class {number}"} for number in range(3, 3000)]
    text = check(load_coco(coco)[0].source)
    assert "100 largest of 2,999 classes" in text and "2  dog" in text and len(text.splitlines()) < 130
    assert len(json.loads((tmp_path / "out/check.json").read_text())["train"]["per_class"]) == 2999


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["data/train.json", "data/val/00001.jpg", "check.json", "samples.jpg", "box_sizes.png"]
)
def test_a_users_file_is_refused_before_anything_is_written(run, write, name, tmp_path):
    write(name, "mine")
    assert name in run("check-data", "experiment=demo", "output=.", status=2).replace("\\", "/")
    assert files_in(tmp_path) == {name: b"mine"}


def test_the_data_sets_own_folder_can_take_the_report_again_and_again(run, coco, load_coco, tmp_path):
    source = load_coco(coco)[0].source
    before = files_in(tmp_path)
    first, second = (run("check-data", f"data.train={source}", f"data.val={source}", "output=.") for _ in range(2))
    assert second == f"Replacing the earlier result of check-data in .\n{first}"
    assert files_in(tmp_path).items() > before.items()


@pytest.mark.slow
def test_the_demo_can_be_checked_and_its_data_goes_with_its_report(run, shapes, tmp_path):
    assert "train: 512 images" in run("check-data", "experiment=demo", "output=out")
    assert "train: 64 images" in run(
        "check-data", "data.train=out/data/val.json", "data.val=out/data/val.json", "output=out"
    )
    assert (tmp_path / "out/data/val.json").is_file()
    run("check-data", "experiment=demo", "output=other")
    run("check-data", f"data.train={shapes / 'train.json'}", "output=other")
    assert {path.name for path in (tmp_path / "other").glob("[!.]*")} == {"check.json", "box_sizes.png", "samples.jpg"}
