from pathlib import Path

import numpy as np
import pytest

from detector.autofit import duplicates
from detector.datasets.annotations import Category, collect


def counts(boxes, labels=0):
    """How many repeat a box of their own class, and how many one of another."""
    columns = {"box_images": np.zeros(len(boxes)), "boxes": boxes, "box_categories": np.zeros(len(boxes)) + labels}
    categories = [Category(index, str(index)) for index in range(3)]
    split = collect(Path("a.json"), categories, image_ids=[1], paths=["a.jpg"], sizes=[[10**5] * 2], **columns)
    lines = duplicates.find_duplicates(split).lines("train")
    return [
        sum(int(line.split("kept: ")[1].split()[0].replace(",", "")) for line in lines if kind in line)
        for kind in ("same", "another")
    ]


@pytest.mark.parametrize("seed", range(3))
def test_every_copy_is_found_among_boxes_of_all_sizes(seed):
    random = np.random.default_rng(seed)
    boxes = np.column_stack([random.uniform(50, 3000, (2000, 2)), np.exp(random.uniform(1, 6.5, (2000, 2)))])
    copies, rows, axes = boxes[:900].copy(), np.arange(900), random.integers(2, size=900)
    growth = copies[rows, 2 + axes] * np.where(rows < 600, 0.052, 0.054)  # to an IoU just over 0.95, or just under
    copies[rows, 2 + axes] += growth
    copies[rows, axes] -= growth * random.integers(2, size=900)
    order, labels = random.permutation(2900), np.append(np.zeros(2000), rows < 200)
    assert counts(np.concatenate([boxes, copies])[order], labels[order]) == [400, 200]


def test_each_copy_counts_once():
    assert counts([[0, 0, 50, 50]] * 500, np.arange(500) % 3) == [497, 2]


def test_boxes_that_are_not_trained_on_are_passed_over():
    assert counts([[5, 5, 0, 0]] * 3) == [0, 0]


@pytest.mark.parametrize(
    "layout",
    [
        lambda steps, noise: 0 * noise + 50,
        lambda steps, noise: 100 + noise,
        lambda steps, noise: [0, 0, 1000, 1000] + 1000 * noise,
        lambda steps, noise: 20 + steps * [0, 0, 1, 1],
        lambda steps, noise: 10 + steps * [0, 4, 0, 0],
    ],
    ids=["identical", "nearly identical", "all overlapping", "nested", "in a column"],
)
def test_a_box_is_compared_with_few_others(layout, monkeypatch):
    pairs, iou = [], duplicates.bbox_iou
    monkeypatch.setattr(duplicates, "bbox_iou", lambda a, b, crowds: pairs.append(len(a) * len(b)) or iou(a, b, crowds))
    counts(layout(np.arange(20_000)[:, None], np.random.default_rng(0).random((20_000, 4))))
    assert 0 < sum(pairs) < 400 * 20_000
