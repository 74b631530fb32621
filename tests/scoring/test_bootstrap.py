from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detector.datasets.annotations import Category, collect
from detector.scoring import bootstrap
from detector.scoring.coco_metrics import rankings, score
from detector.scoring.results import Results

NAMES = ("a", "b", "c")


def split_of(images, classes, boxes, crowds, ids):
    categories = [Category(index, name) for index, name in enumerate(NAMES)]
    per_image = {"image_ids": ids, "paths": ["a.jpg"] * len(ids), "sizes": [[300, 300]] * len(ids)}
    columns = {"box_images": images, "boxes": boxes, "box_categories": classes, "crowds": crowds}
    return collect(Path("val.json"), categories, **per_image, **columns)


def random_split(random, count):
    objects = 5 * count
    boxes = np.hstack([random.uniform(0, 200, (objects, 2)), random.uniform(20, 90, (objects, 2))])
    images, classes = random.integers(count, size=objects), random.choice(3, objects, p=[0.6, 0.35, 0.05])
    return split_of(images, classes, boxes, random.random(objects) < 0.1, random.permutation(count).tolist())


def detections(random, val, blur=3, digits=12):
    rows = random.integers(len(val.boxes), size=2 * len(val.boxes))
    boxes = abs(val.boxes[rows] + random.normal(0, blur, (len(rows), 4)))
    classes = np.where(random.random(len(rows)) < 0.8, val.box_categories[rows], random.integers(3, size=len(rows)))
    return Results(val.box_images()[rows], classes, boxes, random.random(len(rows)).round(digits))


def compared(val, *models):
    return bootstrap.compare(val, [(set(NAMES), found, score(val, found)) for found in models])["AP"]


@pytest.mark.parametrize("seed", range(5))
def test_the_split_itself_gets_the_scorers_ap_with_ties_crowds_and_a_class_that_is_never_found(seed, monkeypatch):
    monkeypatch.setattr(bootstrap, "_CELLS_AT_ONCE", 5000)
    val = random_split(random := np.random.default_rng(seed), 20)
    found = detections(random, val, digits=1)
    models = found, found.select(found.categories > 0), found.select(found.scores > 1)
    table, expected = compared(val, *models), [score(val, one).metrics for one in models]
    assert table["all"]["values"] == pytest.approx([one["AP"] for one in expected], abs=1e-12)
    for name, row in table["per_class"].items():
        assert row["values"] == pytest.approx([one["per_class"][name] for one in expected], abs=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_weights_give_the_ap_of_a_split_that_repeats_its_images(seed):
    val = random_split(random := np.random.default_rng(seed), 12)
    found, drawn = detections(random, val), random.integers(12, size=12)
    images, rows = np.nonzero(drawn[:, None] == val.box_images())
    repeated = split_of(images, val.box_categories[rows], val.boxes[rows], val.crowds[rows], list(range(12)))
    images, rows = np.nonzero(drawn[:, None] == found.images)
    expected = score(repeated, replace(found.select(rows), images=images)).metrics["per_class"]
    for name, ranking in rankings(val, found, 100, None).items():
        [ap] = bootstrap.weighted_ap(ranking, np.bincount(drawn, minlength=12)[None])
        assert np.isnan(ap) if expected[name] is None else ap == pytest.approx(expected[name], abs=1e-12)


def test_equally_good_models_are_seldom_told_apart_and_a_plainly_worse_one_always():
    verdicts = []
    for seed in range(20):
        val = random_split(random := np.random.default_rng(seed), 30)
        models = [detections(random, val, blur) for blur in (3, 3, 12)]
        equal, worse = compared(val, *models)["all"]["differences"]
        verdicts.append(equal["verdict"])
        assert worse["verdict"] == "worse" and worse["interval"][0] < worse["gain"] < worse["interval"][1] < 0
    assert verdicts.count("within noise") >= 17
    assert compared(val, *models) == compared(val, *models)
    assert compared(val, models[2], models[0])["all"]["differences"][0]["verdict"] == "better"


def test_a_few_images_give_no_verdict():
    val = random_split(random := np.random.default_rng(0), 2)
    [difference] = compared(val, detections(random, val), detections(random, val, 30))["all"]["differences"]
    assert difference["gain"] < 0 and (difference["interval"], difference["verdict"]) == (None, "too few images")
