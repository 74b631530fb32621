"""errors.json and report.html."""

import json
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup

import detector
from detector.datasets.annotations import Category, collect
from detector.datasets.shapes import generate_shapes
from detector.inference.evaluate import write_report
from detector.reports.score_tables import format_scores
from detector.scoring.analysis import analyse
from detector.scoring.coco_metrics import score_and_match
from detector.scoring.results import Results


def scene(truth, found, names=("a", "b"), path="a.jpg"):
    """One image. A true box is (class, x) or (class, x, crowd), and a detection (class, x, score). Sides are 20."""
    columns = {"box_images": [0] * len(truth), "box_categories": [row[0] for row in truth]}
    columns |= {"boxes": [[row[1], 0, 20, 20] for row in truth], "crowds": np.array([len(row) > 2 for row in truth])}
    categories = [Category(index, name) for index, name in enumerate(names)]
    val = collect(Path("val.json"), categories, image_ids=[1], paths=[path], sizes=[[20, 9000]], **columns)
    classes, xs, scores = np.reshape(found, (-1, 3)).T
    boxes = np.stack([xs, 0 * xs, 0 * xs + 20, 0 * xs + 20], 1)
    return val, Results(np.zeros(len(xs), int), classes.astype(int), boxes, scores)


def report(val, detections, cap, folder):
    write_report(val, *score_and_match(val, detections, cap), folder)


def errors_of(val, detections):
    scores, matches = score_and_match(val, detections, 100)
    return analyse(val, matches, scores)


def test_each_kind_of_error_is_counted_once():
    truth = [(0, 0), (0, 100), (0, 200), (0, 300), (1, 400), (1, 500, "crowd")]
    found = [(0, 0), (0, 1), (1, 100), (0, 212), (1, 700), (1, 400), (1, 500)]
    errors = errors_of(*scene(truth, [(*row, 0.9) for row in found]))
    assert errors["classes"] == ["a", "b"] and errors["confusion"] == [[1, 1, 2], [0, 1, 0], [2, 1, 0]]
    assert {kind: cost["count"] for kind, cost in errors["costs"].items()} == dict.fromkeys(errors["costs"], 1)
    [image] = errors["worst_images"]
    assert [one["kind"] for one in image["found"]] == [
        "hit",
        "duplicate",
        "wrong class",
        "poor box",
        "background",
        "hit",
    ]
    assert [one["kind"] for one in image["truth"]] == ["hit", *["missed"] * 3, "hit"] and image["errors"] == 7


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("wrong class", lambda rows: [(1, *rows[0][1:]), *rows[1:]]),
        ("poor box", lambda rows: [(0, 12, 0.9), *rows[1:]]),
        ("duplicate", lambda rows: [*rows, (0, 1, 0.85)]),
        ("background", lambda rows: [*rows, (0, 700, 0.85)]),
        ("missed", lambda rows: rows[1:]),
    ],
)
def test_a_lone_kind_of_error_costs_all_the_ap50_that_pycocotools_misses(kind, change):
    val, found = scene(
        [(0, 0), (0, 100), (0, 200), (1, 300)], change([(0, 0, 0.9), (0, 100, 0.8), (0, 200, 0.7), (1, 300, 0.6)])
    )
    lost, costs = 1 - score_and_match(val, found, 100)[0].metrics["AP50"], errors_of(val, found)["costs"]
    assert lost > 0.05 and next(iter(costs)) == kind
    assert {name: cost["AP50"] for name, cost in costs.items()} == pytest.approx(dict.fromkeys(costs, 0) | {kind: lost})


def test_a_threshold_that_loses_a_rare_class_is_warned_of():
    common = [(0, 30 * i) for i in range(20)]
    noise = [(0, 2000 + 30 * i, 0.4) for i in range(10)]
    val, found = scene([*common, (1, 1000)], [*((*row, 0.9) for row in common), *noise, (1, 1000, 0.3)])
    errors, printed = errors_of(val, found), format_scores(score_and_match(val, found, 100)[0], per_class=True)
    assert (errors["threshold"], errors["lost_classes"]) == (0.9, ["b"])
    assert (
        errors["per_class"]["b"].items() >= {"threshold": 0.3, "precision": 1, "recall": 1, "common_recall": 0}.items()
    )
    assert "1 of the 2 classes: b. To keep them, set model.score_threshold=0.2999" in printed
    val, found = scene([*common, (1, 1000)], [(*row, 0.9) for row in [*common, (1, 1000)]])
    assert "Warning" not in format_scores(score_and_match(val, found, 100)[0], per_class=True)


def test_planted_label_errors_rank_at_the_top(trained, tmp_path):
    _, path = generate_shapes(tmp_path, train=0, val=60)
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
    path.write_text(json.dumps(content))
    detector.evaluate(checkpoint=trained, data={"val": path, "workers": 0}, device="cpu", output=tmp_path / "out")

    listed = json.loads((tmp_path / "out/errors.json").read_text())["label_errors"][: 2 * len(planted)]
    caught = [
        any(
            (one["image_id"], one["kind"]) == (image, kind)
            and np.abs(box - one["found"]["bbox"]).max() < 0.3 * box[2:].max()
            for one in listed
        )
        for image, box, kind in planted.values()
    ]
    assert np.mean(caught) >= 0.8
    page = BeautifulSoup((tmp_path / "out/report.html").read_bytes(), "html.parser")
    assert len(page.select(".crops img")) >= 15 and len(page.select(".pair img")) == 16


def test_a_results_file_gets_the_same_report_with_pictures_where_the_images_are(run, trained, shapes, tmp_path):
    run("eval", f"checkpoint={trained}", f"data.val={shapes / 'val.json'}", "device=cpu", "output=model")
    rows = json.loads((tmp_path / "model/detections.json").read_text())
    (tmp_path / "few.json").write_text(json.dumps(rows[len(rows) // 2 :]))
    (tmp_path / "moved.json").write_bytes((shapes / "val.json").read_bytes())
    for name, results, val in [
        ("same", "model/detections.json", shapes / "val.json"),
        ("few", "few.json", shapes / "val.json"),
        ("blind", "few.json", "moved.json"),
    ]:
        run("eval", f"detections={results}", f"data.val={val}", f"output={name}")
    assert (tmp_path / "same/errors.json").read_text() == (tmp_path / "model/errors.json").read_text()
    few, blind = ((tmp_path / name / "report.html").read_text() for name in ("few", "blind"))
    assert "image/jpeg" in few and "image/jpeg" not in blind and "data.val_images" in blind


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path, shapes):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }} &amp; 猫", "background"]
    (image := tmp_path / "<b>'a\udcff\" onload=x.jpg").write_bytes(next(shapes.glob("val/*.jpg")).read_bytes())
    val, found = scene(
        [(i, 25 * i) for i in range(4)], [((i + i % 2) % 4, 25 * i, 0.9) for i in range(4)], names, str(image)
    )
    val.sizes[:] = 0
    report(val, found, 100, tmp_path)
    page = BeautifulSoup((tmp_path / "report.html").read_bytes(), "html.parser")
    assert set(names) <= {tag.text for tag in page.select("bdi")} and "<b>'a" in page.text and page.select(".box")
    assert not page.select("script, link, iframe, a") and all(tag["src"].startswith("data:") for tag in page("img"))
    assert not any(name.startswith("on") for tag in page() for name in tag.attrs)
    assert json.loads((tmp_path / "errors.json").read_bytes())["classes"] == names


@pytest.mark.parametrize("found", [[], [(0, 500, 0.0)]], ids=["none", "no hit"])
def test_a_report_without_a_single_hit(tmp_path, found):
    report(*scene([(0, 0)], found), 100, tmp_path)
    confusion = json.loads((tmp_path / "errors.json").read_text())["confusion"]
    assert confusion == [[0, 0, 1], [0, 0, 0], [len(found), 0, 0]]


def test_with_1203_classes_the_page_shows_the_most_confused_and_stays_small(tmp_path):
    names = [f"class {i}" for i in range(1203)]
    found = [(i if i < 1190 else i - 1, 30 * i, 0.9) for i in range(1203)]
    report(*scene([(i, 30 * i) for i in range(1203)], found, names), 100, tmp_path)
    page = BeautifulSoup((tmp_path / "report.html").read_bytes(), "html.parser")
    shown = [tag.text for tag in page.select(".matrix thead bdi")]
    assert shown[-3:] == ["class 1202", "1,183 others", "background"] and len(shown) == 22
    assert sum(int(cell.text or 0) for cell in page.select(".matrix td")) == 1203
    assert (tmp_path / "report.html").stat().st_size < 600_000
