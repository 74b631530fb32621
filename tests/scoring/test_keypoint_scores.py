"""The scores of keypoints beside those of pycocotools."""

import copy
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detector
from detector.config.model import COCO_KEYPOINTS
from tests.scoring.test_coco_metrics import content

TEN = ["AP", "AP50", "AP75", "APm", "APl", "AR100", None, None, "ARm", "ARl"]


def official(truth, rows, sigmas=None):
    truth = COCO(str(truth))
    evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(rows)), "keypoints")
    if sigmas:
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    stats = {f"keypoint_{name}": None if value == -1 else value for name, value in zip(TEN, evaluation.stats) if name}
    return pytest.approx(stats, abs=1e-9)


def scene(names, objects=40, images=4, **category):
    """Some objects are crowds or have no points, and some points are unlabelled. Each object is found five times."""
    random, rows = np.random.default_rng(0), []
    boxes = random.uniform([0, 0, 15, 15], [130, 130, 160, 160], (objects, 4)).tolist()
    file = content([(index % images, index % 3 // 2, box) for index, box in enumerate(boxes)], range(images), range(2))
    for one in file["categories"]:
        one |= {"keypoints": list(names), **category}
    for row in file["annotations"]:
        places = random.uniform(0, row["bbox"][2:], (len(names), 2)) + row["bbox"][:2]
        marks = random.integers(3, size=len(names)) * (random.random() < 0.8)
        row["keypoints"] = (np.column_stack([places, marks]) * (marks[:, None] > 0)).ravel().tolist()
        row |= {"num_keypoints": int((marks > 0).sum()), "iscrowd": int(random.random() < 0.1), "area": row["area"] / 2}
        for _ in range(5):
            found = np.column_stack([random.normal(places, random.uniform(1, 8)), random.random(len(names))])
            kept = {key: row[key] for key in ("image_id", "category_id", "bbox")}
            rows.append(kept | {"keypoints": found.ravel().tolist(), "score": round(random.random(), 2)})
    return file, rows


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(file, rows, **model):
        (tmp_path / "val.json").write_text(json.dumps(file))
        (tmp_path / "results.json").write_text(json.dumps(rows))
        data = {"val": tmp_path / "val.json"}
        return detector.evaluate(detections=tmp_path / "results.json", data=data, model=model, output=tmp_path / "out")

    return evaluate


@pytest.mark.parametrize(
    ("names", "category", "model", "sigmas", "with_boxes"),
    [
        (COCO_KEYPOINTS, {}, {}, None, True),
        ([f"point {number}" for number in range(17)], {}, {}, None, False),
        ("abcdefghijklmnopq", {}, {}, [0.05] * 17, True),
        ("abc", {"sigmas": [0.02, 0.1, 0.07]}, {}, [0.02, 0.1, 0.07], True),
        ("abc", {"sigmas": [0.02, 0.1, 0.07]}, {"keypoint_sigmas": [0.08]}, [0.08] * 3, True),
    ],
)
def test_the_scores_equal_pycocotools(evaluate, tmp_path, names, category, model, sigmas, with_boxes):
    file, rows = scene(names, **category)
    rows = [{key: value for key, value in row.items() if with_boxes or key != "bbox"} for row in rows]
    metrics = evaluate(file, rows, **model)
    expected = official(tmp_path / "val.json", rows, sigmas)
    assert {name: metrics[name] for name in expected.expected} == expected and 0.05 < metrics["keypoint_AP"] < 0.9


def test_a_crowded_image_is_not_capped_and_the_error_is_in_pixels(evaluate, tmp_path):
    file = content([(5, 7, [50 * (index % 5), 50 * (index // 5), 45, 45]) for index in range(25)])
    for row in file["annotations"]:
        row["keypoints"] = [*row["bbox"][:2], 2, 0, 0, 0]
    moved = [np.add(row["keypoints"], [0.3, 0.4, 0, 99, 99, 1]).tolist() for row in file["annotations"]]
    metrics = evaluate(file, [row | {"score": 1, "keypoints": one} for row, one in zip(file["annotations"], moved)])
    assert (metrics["keypoint_AP"], metrics["keypoint_median_error"]) == pytest.approx((1, 0.5))
    assert "median keypoint error<b>0.5 px" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("points", [None, "x", [1, 2, 3], [1, 2, 3, 4], [1, 2, 1, 4, None, 1]])
def test_unusable_points_leave_the_boxes_to_be_scored(evaluate, points):
    file, rows = scene("ab", objects=4)
    metrics = evaluate(file, [*rows, rows[0] | {"keypoints": points}])
    assert metrics["AP"] > 0 and "keypoint_AP" not in metrics
