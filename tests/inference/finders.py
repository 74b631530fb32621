"""Detectors whose results a test knows, and running `predict` with one."""

import csv
import json
from pathlib import Path

import pytest
import torch

import detector
from detector.weights.opening import open_detector


class Finder(detector.FasterRCNN):
    """`find` takes an image and gives x1, y1, x2, y2, score and label for each object."""

    def __init__(self, find, classes=("car", "van")):
        super().__init__(detector.build("tiny", classes, stem_channels=4, fpn_channels=8).config, list(classes))
        self.find = find

    def forward(self, images, targets=None):
        results = []
        for image in images:
            rows = torch.tensor(self.find(image), dtype=torch.float32).reshape(-1, 6)
            rows = rows[rows[:, 4] > self.config.score_threshold]
            results.append({"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()})
        return results


def by_colour(image):
    """What can be seen of the red, the green and the blue shape, with a score that falls as it is covered."""
    rows = []
    for label, plane in enumerate((image > 200) & (image.sum(0) < 480), 1):
        if plane.sum() >= 30:
            (y1, x1), (y2, x2) = plane.nonzero().aminmax(dim=0)
            rows.append([x1, y1, x2 + 1, y2 + 1, min(0.95, plane.sum() / 400), label])
    return rows


@pytest.fixture
def predict_with(run, monkeypatch):
    def predict_with(model, *keys, status=0):
        monkeypatch.setattr("detector.inference.predictor.open_detector", lambda _, keys: open_detector(model, keys))
        return run("predict", "checkpoint=given", "output=out", "device=cpu", "data.workers=0", *keys, status=status)

    return predict_with


def table(name):
    with Path("out", name).open(encoding="utf-8-sig", newline="") as file:
        return [tuple(row) for row in csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)][1:]


def detections():
    return json.loads(Path("out/detections.json").read_bytes())
