import tracemalloc

import numpy as np
import pytest

from detector.reports.score_tables import format_scores
from detector.scoring import analysis
from detector.scoring.coco_metrics import score_and_match
from tests.scoring.scenes import errors_of, scene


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
    assert "1 of the 2 classes: b." in printed and "each class" not in printed
    assert "set model.score_threshold=0.15, which gives F1 0.808 (precision 0.677, recall 1.000)" in printed
    val, found = scene([*common, (1, 1000)], [(*row, 0.9) for row in [*common, (1, 1000)]])
    assert "Warning" not in format_scores(score_and_match(val, found, 100)[0], per_class=True)


def test_beyond_the_matrixs_size_the_classes_with_the_fewest_errors_share_a_row(monkeypatch):
    monkeypatch.setattr(analysis, "_MATRIX_CLASSES", 2)
    found = [(0, 0, 0.9), (3, 100, 0.9), (2, 200, 0.9)]
    errors = errors_of(*scene([(index, 100 * index) for index in range(4)], found, "abcde"))
    assert errors["classes"] == ["b", "d", "3 others"]
    assert errors["confusion"] == [[0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 2, 0], [0, 0, 0, 0]]


def test_the_pairs_of_a_crowded_image_are_not_held_at_once():
    classes, names = np.arange(3000) % 30, list(map(str, range(30)))
    val, found = scene([(label, 0) for label in classes], [(label, 1, 0.9) for label in classes], names)
    tracemalloc.start()
    errors = errors_of(val, found)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.trace(errors["confusion"]) == 3000 and peak < 3 * 3000**2
