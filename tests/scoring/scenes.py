"""Squares in a row, as labels and as detections."""

from pathlib import Path

import numpy as np

from detector.datasets.annotations import Category, collect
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


def errors_of(val, detections):
    scores, matches = score_and_match(val, detections, 100)
    return analyse(val, matches, scores)
