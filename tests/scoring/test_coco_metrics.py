import copy
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detector.autofit.choices import crowding_warning
from detector.config.data import DataConfig
from detector.config.model import ModelConfig
from detector.datasets.splits import load_val
from detector.errors import UserError
from detector.portable.detections import Detections
from detector.scoring import coco_metrics, matching
from detector.scoring.results import Results, open_results, read_results

TWELVE = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def content(boxes, image_ids=(5,), category_ids=(0, 7)):
    """Boxes are (image id, category id, bbox)."""
    return {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 300, "height": 300} for i in image_ids],
        "categories": [{"id": i, "name": f"class {i}"} for i in category_ids],
        "annotations": [
            {"id": i, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for i, (image, label, box) in enumerate(boxes, 1)
        ],
    }


def perfect(file):
    return [
        {key: row[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9} for row in file["annotations"]
    ]


def score(annotations, rows, *cap):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        path.write_text(json.dumps(rows))
        return coco_metrics.score(annotations, read_results(open_results(path), annotations), *cap)


@pytest.fixture
def read(tmp_path):
    def read(file):
        (tmp_path / "val.json").write_text(json.dumps(file))
        return load_val(DataConfig(val=str(tmp_path / "val.json")), None)[0]

    return read


def assert_equals_pycocotools(annotations, random):
    truth = COCO(str(annotations.source))
    results = [
        row
        | {"bbox": (row["bbox"] + random.uniform(0, 8, 4)).tolist(), "score": round(random.random(), 1)}  # with ties
        for row in perfect(truth.dataset) * 2
        if random.random() < 0.8
    ]
    scores = score(annotations, results)
    metrics = scores.metrics
    evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    expected = [None if value == -1 else value for value in evaluation.stats]
    assert [metrics[key] for key in TWELVE] == pytest.approx(expected, abs=1e-9)
    for category, curves in zip(evaluation.params.catIds, np.moveaxis(evaluation.eval["precision"][..., 0, -1], 2, 0)):
        name = truth.cats[category]["name"]
        assert metrics["per_class"][name] == (pytest.approx(curves.mean(), abs=1e-9) if curves.min() > -1 else None)
        assert np.abs(scores.curves.get(name, -1) - curves).max() <= 1e-9
    # Our own matching, from which the thresholds and the errors come, finds the same hits.
    cells = [cell for cell in evaluation.evalImgs if cell and cell["aRng"] == evaluation.params.areaRng[0]]
    counted = [np.array([cell["dtScores"], cell["dtMatches"][0] > 0])[:, cell["dtIgnore"][0] == 0] for cell in cells]
    confidences, hits = np.concatenate(counted, 1)
    assert scores.thresholds[:, 1] == pytest.approx([hits[confidences >= x].mean() for x in scores.thresholds[:, 0]])
    assert 0.05 < metrics["AP"] < 0.95


@pytest.mark.parametrize("seed", range(4))
def test_the_twelve_numbers_are_those_of_pycocotools(read, seed, monkeypatch):
    if seed % 2:  # in parts, as for many classes and crowded images
        monkeypatch.setattr(coco_metrics, "_CLASSES_AT_ONCE", 2)
        monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 20)
    random = np.random.default_rng(seed)
    images, categories = random.permutation(200)[:8].tolist(), random.permutation(20)[:4].tolist()
    boxes = [  # some pass the edge, and the last image and category have none
        (
            images[random.integers(7)],
            categories[random.integers(3)],
            random.uniform([-20, -20, 0, 0], [280, 280, 150, 150]).tolist(),
        )
        for _ in range(60)
    ]
    file = content([*boxes, (images[0], categories[0], [5, 5, 0, 0])], images, categories)
    for row in file["annotations"]:
        row |= {"iscrowd": int(random.random() < 0.1), "area": row["area"] * 0.6}
    assert_equals_pycocotools(read(file), random)


@pytest.mark.parametrize("seed", range(3))
def test_they_are_where_boxes_crowd_each_other(read, seed):
    random = np.random.default_rng(seed)
    boxes = [(5, int(random.choice([0, 7])), [*(8 * random.integers(4, size=2)).tolist(), 30, 30]) for _ in range(150)]
    assert_equals_pycocotools(read(content(boxes)), random)


def test_they_are_on_real_coco_too(real_data):
    assert_equals_pycocotools(
        load_val(DataConfig(val=str(real_data / "coco_sample")), None)[0], np.random.default_rng(0)
    )


@pytest.mark.parametrize("ids", [(0, 1), (4, 4), ("a", None)])
def test_annotation_ids_cannot_change_the_score(read, ids, capsys):
    file = content([(5, 0, [0, 0, 20, 20]), (5, 7, [50, 50, 20, 20])])
    results = perfect(file)
    for row, value in zip(file["annotations"], ids):
        row |= {"id": value, "image_id": "5"}
    assert score(read(file), results).metrics["AP"] == pytest.approx(1)
    assert (results, capsys.readouterr().out) == (
        perfect(content([(5, 0, [0, 0, 20, 20]), (5, 7, [50, 50, 20, 20])])),
        "",
    )


def test_no_detections_is_zero_and_no_boxes_is_none(read):
    metrics = score(read(content([(5, 0, [0, 0, 20, 20])])), []).metrics
    assert [metrics[key] for key in TWELVE] == [0, 0, 0, 0, None, None] * 2
    assert metrics["per_class"] == {"class 0": 0, "class 7": None}
    assert (metrics["best_f1"], metrics["best_f1_threshold"]) == (0, None)


def test_a_detection_on_an_image_without_boxes_is_false(read):
    file = content([(5, 0, [0, 0, 20, 20])], image_ids=(5, 6))
    results = [*perfect(file), perfect(file)[0] | {"image_id": 6, "score": 1}]
    assert score(read(file), results).metrics["AP"] == pytest.approx(0.5)


def test_the_cap_can_be_raised(read):
    file = content([(5, 0, [i % 12 * 25, i // 12 * 25, 20, 20]) for i in range(120)])
    annotations = read(file)
    assert "model.max_detections=200" in crowding_warning([annotations], ModelConfig())
    assert crowding_warning([annotations], ModelConfig(max_detections=120)) is None
    advice = crowding_warning([annotations], ModelConfig(max_detections=200, test_proposals=100, test_candidates=100))
    assert advice.endswith("Set model.test_candidates=600 model.test_proposals=600.")
    assert score(annotations, perfect(file)).metrics["AR100"] == pytest.approx(100 / 120)
    raised = score(annotations, perfect(file), 200).metrics
    assert (raised["AP"], raised["AR100"], raised["AR10"]) == pytest.approx((1, 1, 10 / 120))


def test_the_best_threshold_counts_ties_and_not_crowds(read):
    file = content([(5, 0, [x, 0, 20, 20]) for x in (0, 50, 100, 150)])
    file["annotations"][3]["iscrowd"] = 1
    found = [(150, 0.95), (0, 0.9), (200, 0.8), (50, 0.7), (100, 0.3), (210, 0.3), (220, 0.3), (230, 0.3)]
    scores = score(read(file), [perfect(file)[0] | {"bbox": [x, 0, 20, 20], "score": value} for x, value in found])
    expected = [[0.9, 1, 1 / 3, 0.5], [0.8, 0.5, 1 / 3, 0.4], [0.7, 2 / 3, 2 / 3, 2 / 3], [0.3, 3 / 7, 1, 0.6]]
    assert scores.thresholds == pytest.approx(np.array(expected))
    assert scores.metrics["best_f1_threshold"] == 0.7


@pytest.mark.parametrize("gap", [0.3, 1e-3, 1e-5, 1e-7])
def test_a_model_with_the_best_threshold_keeps_the_best_detections_and_no_others(read, gap):
    file = content([(5, 0, [0, 0, 20, 20])])
    for right in np.array([0.5, 0.7, 0.31234, 0.98765], np.float32):
        wrong = np.float32(right - gap)
        rows = [perfect(file)[0] | {"score": float(value)} for value in (right, wrong)]
        threshold = score(read(file), rows).best_threshold
        assert (np.array([right, wrong]) > threshold).tolist() == [True, False]
        assert threshold == pytest.approx(right - gap / 2, abs=1e-4)


def test_further_columns_reach_the_rows_and_stay_with_their_detection(read):
    annotations = read(content([(5, 0, [0, 0, 20, 20])]))
    boxes = np.array([[0, 0, np.nan, 1], [0, 0, 20, 20], [0, 0, 9, 9]], np.float32)
    columns = {"age": np.array([1, 2, 3]), "score": np.zeros(3)}
    results = Results.of([Detections(boxes, np.full(3, 0.5), np.ones(3, int), columns)], annotations)
    rows = results.select(np.array([1, 0])).rows(annotations)
    assert [(row["age"], row["bbox"][2], row["score"]) for row in rows] == [(3, 9, 0.5), (2, 20, 0.5)]


def test_results_carry_the_files_ids_and_unknown_classes_count_as_missed(read):
    file = content([("x", 0, [0, 0, 20, 20]), ("x", "7", [1, 2, 30, 40])], ["x"], [0, "7"])
    annotations = replace(read(file), classes=("N/A", "class 7", "N/A", "fox"))
    boxes = np.array([[1, 2, 31, 42]] * 3 + [[0, 0, np.nan, 1]], np.float32)
    found = Detections(boxes, np.full(4, 0.5, np.float32), np.array([1, 2, 4, 2]))
    results = Results.of([found], annotations).rows(annotations)
    assert results == [{"image_id": "x", "category_id": "7", "bbox": [1, 2, 30, 40], "score": 0.5}]
    assert score(annotations, results).metrics["per_class"] == {"class 7": pytest.approx(1), "class 0": 0, "fox": None}


def test_a_results_file_may_spell_ids_and_numbers_its_own_way(read, tmp_path):
    file = content([(5, 7, [1, 2, 30, 40])])
    rows = [{"image_id": "5", "category_id": 7.0, "bbox": ["1", 2, 30, 40], "score": "0.9"}]
    (tmp_path / "results.json").write_text(json.dumps(rows), encoding="utf-16")
    assert read_results(open_results(tmp_path / "results.json"), read(file)).rows(read(file)) == perfect(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 6}, "image_id 6"),
        ({"category_id": 1}, "category_id 1.*0, 7"),
        ({"score": None}, "needs a score"),
        ({"score": float("nan")}, "needs a score"),
        ({"bbox": [1, 2, 3]}, "needs a bbox"),
        ({"bbox": [1, 2, -3, 4]}, "negative size"),
    ],
)
def test_a_bad_result_is_named(read, tmp_path, change, message):
    file = content([(5, 7, [1, 2, 30, 40])])
    (tmp_path / "results.json").write_text(json.dumps([*perfect(file), perfect(file)[0] | change]))
    with pytest.raises(UserError, match=rf"results.json: results\[1\].*{message}"):
        read_results(open_results(tmp_path / "results.json"), read(file))
