"""The scores of masks beside those of pycocotools."""

import copy
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detector
from detector.portable.masks import Masks
from detector.scoring import coco_metrics
from tests.scoring.test_coco_metrics import TWELVE, content


def official(truth, results, kind="segm"):
    truth = COCO(str(truth))
    evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return pytest.approx([None if value == -1 else value for value in evaluation.stats], abs=1e-9)


def evaluate(truth, results, folder):
    (folder / "results.json").write_text(json.dumps(results))
    return detector.evaluate(detections=folder / "results.json", data={"val": truth}, output=folder / "eval")


def assert_both_equal_pycocotools(path, with_boxes, folder):
    random, truth, rows = np.random.default_rng(0), COCO(str(path)), []
    for row in truth.dataset["annotations"] * 2:
        rle = truth.annToRLE(row)
        mask, (x, y) = Masks.from_rle([rle], tuple(rle["size"])), random.integers(-5, 6, 2).tolist()
        moved = mask.crop(x, y, x + mask.size[1], y + mask.size[0]).rle()[0]
        kept = {key: row[key] for key in ["image_id", "category_id", *["bbox"] * with_boxes]}
        rows.append(kept | {"segmentation": moved, "score": round(random.random(), 1)})
    metrics = evaluate(path, rows, folder)
    assert [metrics[f"mask_{name}"] for name in TWELVE] == official(path, rows) and 0.1 < metrics["mask_AP"] < 0.8
    assert [metrics[name] for name in TWELVE] == official(path, rows, "bbox")


@pytest.mark.parametrize("with_boxes", [True, False])
def test_the_scores_of_masks_and_their_boxes_equal_pycocotools(with_boxes, tmp_path, monkeypatch):
    monkeypatch.setattr(coco_metrics, "_CLASSES_AT_ONCE", 2)
    random = np.random.default_rng(1)
    boxes = random.uniform([0, 0, 15, 15], [130, 130, 160, 160], (60, 4)).tolist()
    file = content([(index % 4, index % 3, box) for index, box in enumerate(boxes)], range(4), range(3))
    for row, (x, y, width, height) in zip(file["annotations"], boxes):
        triangle = [[x, y, x + width, y, x, y + height]]
        row |= {"segmentation": triangle, "area": row["area"] / 2, "iscrowd": int(random.random() < 0.1)}
    (tmp_path / "val.json").write_text(json.dumps(file))
    assert_both_equal_pycocotools(tmp_path / "val.json", with_boxes, tmp_path)


@pytest.mark.parametrize("with_boxes", [True, False])
def test_they_do_on_real_coco_too(real_data, with_boxes, tmp_path):
    assert_both_equal_pycocotools(real_data / "coco_sample/annotations/instances_val2017.json", with_boxes, tmp_path)


@pytest.fixture
def two_objects(tmp_path):
    """The second has only a box. Also returns a perfect result for the first, and a poor one for the second."""
    file = content([(5, 7, [10, 10, 40, 40]), (5, 7, [100, 100, 50, 50])])
    file["annotations"][0]["segmentation"] = [[10, 10, 50, 10, 10, 50]]
    (tmp_path / "val.json").write_text(json.dumps(file))
    first, second = file["annotations"]
    return tmp_path / "val.json", [
        first | {"score": 0.5},
        second | {"segmentation": [[100, 100, 120, 100, 100, 120]], "score": 0.9},
    ]


def test_an_object_with_only_a_box_does_not_count_for_mask_ap(two_objects, tmp_path):
    truth, rows = two_objects
    assert evaluate(truth, rows, tmp_path)["mask_AP"] == pytest.approx(1)
    assert evaluate(truth, rows[1:], tmp_path)["mask_AP"] == 0


@pytest.mark.parametrize(
    "mask", [None, "x", [[1, 2, 3]], [[0, 0, 1e12, 0, 5, 5]], {"size": [9, 9], "counts": [81]}, {"counts": 3}]
)
def test_a_result_without_a_usable_mask_is_named_and_the_boxes_are_scored(two_objects, mask, run, tmp_path):
    truth, (first, second) = two_objects
    (tmp_path / "results.json").write_text(json.dumps([first, second | {"segmentation": mask}]))
    printed = run("eval", "detections=results.json", f"data.val={truth}", "output=out")
    assert "only the boxes are scored: 1 (results[1]" in printed and "AP    1.000" in printed
