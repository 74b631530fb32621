import json

import numpy as np
import pytest

import detector
from benchmarks import label_errors
from detector.datasets.shapes import generate_shapes
from tests.reports.test_page import parse
from tests.scoring.scenes import errors_of, scene

SOUND = [(index % 2, 1000 + 30 * index) for index in range(20)]  # labels that are found as they are


def suspects(truth, found, names="ab"):
    errors = errors_of(*scene([*SOUND, *truth], [*((*row, 0.8) for row in SOUND), *found], names))
    return [(one["kind"], (one["truth"] or one["found"])["bbox"][0]) for one in errors["label_errors"]]


@pytest.mark.parametrize(
    ("truth", "found", "expected"),
    [
        ([], [], []),
        ([(0, 0)], [(1, 0, 0.9)], [("wrong class", 0)]),
        ([(0, 0)], [(1, 0, 0.9), (0, 0, 0.85)], []),  # the model is in two minds
        ([], [(0, 0, 0.9)], [("missing", 0)]),
        ([], [(0, 0, 0.9), (1, 1, 0.85)], [("missing", 0)]),  # one object
        ([(0, 0)], [(0, 9, 0.9), (0, -9, 0.85)], [("shifted", 0)]),
        ([(0, 0)], [], [("spurious", 0)]),
        ([(0, 0)], [(0, 1, 0.1)], []),  # something is there
        ([(0, 0, "crowd")], [], []),
        ([(0, 0, "crowd")], [(1, 0, 0.9)], []),
    ],
)
def test_the_kind_of_a_suspect(truth, found, expected):
    assert suspects(truth, found) == expected


def test_scores_in_per_cent_give_the_same_suspects():
    truth, found = [*SOUND, (0, 0), (0, 100)], [*((*row, 80) for row in SOUND), (1, 0, 90), (0, 200, 85)]
    assert {one["kind"] for one in errors_of(*scene(truth, found))["label_errors"]} == {*label_errors.KINDS}


def test_no_detection_under_the_reports_threshold_is_a_witness():
    assert suspects([(0, 0), (0, 100)], [(1, 0, 0.79), (0, 109, 0.79), (0, 200, 0.79)]) == []


def test_a_class_that_the_model_does_not_know_is_not_suspect():
    unknown = [(2, 30 * index) for index in range(10)]
    assert suspects(unknown, [(0, 0, 0.9), (0, 30, 0.9)], "abc") == []


def test_a_model_without_a_hit_suspects_nothing():
    assert errors_of(*scene(SOUND, [(0, 0, 0.99)]))["label_errors"] == []


@pytest.fixture(scope="module")
def detected(trained, tmp_path_factory):
    """A split of shapes, and the stored model's detections in it."""
    folder = tmp_path_factory.mktemp("detected")
    _, path = generate_shapes(folder, train=0, val=60)
    detector.evaluate(checkpoint=trained, data={"val": path, "workers": 0}, device="cpu", output=folder / "out")
    return path, folder / "out/detections.json"


def test_changed_labels_rank_at_the_top(detected):
    path, detections = detected
    content, random, planted = json.loads(path.read_text()), np.random.default_rng(0), {}
    rows, ids = content["annotations"], [category["id"] for category in content["categories"]]
    for number, index in enumerate(random.permutation(len(rows))[:18]):
        row, kind = rows[index], ("wrong class", "missing", "shifted")[number % 3]
        planted[index] = row["image_id"], np.array(row["bbox"], float), kind
        if kind == "wrong class":
            row["category_id"] = ids[ids.index(row["category_id"]) - 1]
        elif kind == "shifted":
            row["bbox"][number % 2] += random.choice([-1, 1]) * random.uniform(0.35, 0.6) * row["bbox"][2 + number % 2]
    content["annotations"] = [row for index, row in enumerate(rows) if planted.get(index, [""])[-1] != "missing"]

    listed = label_errors.suspects_of(content, detections)[: 2 * len(planted)]
    caught = [
        any(
            (one["image_id"], one["kind"]) == (image, kind)
            and np.abs(box - one["found"]["bbox"]).max() < 0.3 * box[2:].max()
            for one in listed
        )
        for image, box, kind in planted.values()
    ]
    assert np.mean(caught) >= 0.8


def test_the_report_shows_half_of_the_errors_planted_at_random(detected, tmp_path):
    path, detections = detected
    content, planted = label_errors.plant(json.loads(path.read_text()), [*label_errors.KINDS, "shifted"] * 6, seed=0)
    (tmp_path / "val.json").write_text(json.dumps(content))
    detector.evaluate(
        detections=detections, data={"val": tmp_path / "val.json", "images": path.parent}, output=tmp_path
    )
    errors = json.loads((tmp_path / "errors.json").read_text())
    listed = errors["label_errors"]
    caught = np.reshape([label_errors.is_listed(error, listed[: 2 * len(planted)]) for error in planted], (-1, 4))
    # This model confuses circles with squares, which hides some of the wrong classes.
    assert caught.mean() >= 0.5 and caught.any(0).all() and caught.sum() >= 0.75 * len(listed)
    assert all(one["found"]["score"] >= errors["threshold"] for one in listed if one["found"])
    page = parse(tmp_path / "report.html")
    assert len(page.findall(".//div[@class='crops']//img")) == len(listed)
    assert len(page.findall(".//div[@class='pair']//img")) == 16


def test_the_list_stays_short_however_much_is_wrong(detected):
    path, detections = detected
    content = json.loads(path.read_text())
    assert len(label_errors.suspects_of(content, detections)) < 0.1 * len(content["annotations"])
    content, _ = label_errors.plant(content, ["spurious"] * 30 + ["wrong class"] * 25 + ["missing"] * 25, seed=0)
    assert len(label_errors.suspects_of(content, detections)) == 50


def test_the_benchmark_counts_each_kind(detected, capsys):
    label_errors.main([*map(str, detected), "--errors=6", "--seeds", "0", "2"])
    printed = capsys.readouterr().out
    assert all(f"| {kind} | 2 |" in printed for kind in label_errors.KINDS) and "half in 2 of 2" in printed
