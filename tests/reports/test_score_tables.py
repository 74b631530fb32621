from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from detector.datasets.annotations import Category, collect
from detector.reports.score_tables import curve_numbers, format_scores, plot_curves
from detector.scoring.coco_metrics import score
from detector.scoring.results import Results

NAMES = ["_under", r"$\bad{$", "猫", "unused"]
FOUND = [[0, 0, 20, 20]]


def scores_for(results, max_detections=100):
    categories = [Category(index, name) for index, name in enumerate(NAMES)]
    boxes = {"box_images": [0] * 3, "boxes": [[0, 0, 20, 20]] * 3, "box_categories": [0, 1, 2]}
    annotations = collect(Path("val.json"), categories, image_ids=[1], paths=["a.jpg"], sizes=[[50, 50]], **boxes)
    first = np.zeros(len(results), int)
    return score(annotations, Results(first, first, np.reshape(results, (-1, 4)), first + 0.75), max_detections)


def test_the_table():
    lines = [" ".join(line.split()) for line in format_scores(scores_for(FOUND, 300), per_class=True).splitlines()]
    assert lines[0] == "AP 0.333 AP50 0.333 AP75 0.333 APs 0.333 APm n/a APl n/a"
    assert "AR300 0.333" in lines[1]
    assert {"1.000 1.000 1 1 1.000 1.000 _under", "0.000 0.000 1 0 n/a 0.000 猫", "n/a n/a 0 unused"} <= set(lines)
    assert lines[-1].endswith("0.500 (precision 1.000, recall 0.333) with model.score_threshold=0.375")
    assert len(format_scores(scores_for([]), per_class=False).splitlines()) == 2


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("results", [FOUND, []])
def test_curves_keep_names_as_text(monkeypatch, results):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    picture, numbers = plot_curves(scores_for(results)), curve_numbers(scores_for(results))
    assert list(numbers["precision"]) == NAMES[:3]
    assert numbers["precision"]["_under"]["iou_50"] == pytest.approx([len(results)] * 101)
    assert numbers["by_threshold"]["f1"] == [0.5] * len(results)
    legend = [text.get_text().split()[0] for text in figures[0].axes[0].get_legend().get_texts()]
    assert legend == [*NAMES[:2], "#3", "all"]
    assert picture.startswith(b"\x89PNG")


def growing_classes(count):
    """Class k has k + 1 boxes, and the first five are not found."""
    owners = np.repeat(np.arange(count), np.arange(count) + 1)
    boxes = np.array([[30.0 * i, 0, 20, 20] for i in range(len(owners))])
    columns = {"box_images": 0 * owners, "boxes": boxes, "box_categories": owners}
    categories = [Category(index, f"c{index}") for index in range(count)]
    annotations = collect(Path("val.json"), categories, image_ids=[1], paths=["a.jpg"], sizes=[[50, 50]], **columns)
    return score(annotations, Results(0 * owners, owners, boxes, owners / count).select(owners >= 5))


def test_the_curves_name_the_worst_classes_and_the_largest(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, path, **_: figures.append(self))
    plot_curves(growing_classes(30))
    legend = [text.get_text().split()[0] for text in figures[0].axes[0].get_legend().get_texts()]
    assert legend == [*(f"c{index}" for index in (*range(5), *range(25, 30))), "all"]


def test_of_many_classes_only_the_worst_are_printed():
    text = format_scores(growing_classes(101), per_class=True)
    names = [line.split()[-1] for line in text.splitlines() if line[:1].isdigit()]
    assert "The worst 20 of 101 classes" in text and len(names) == 20
    assert names[:6] == ["c0", "c1", "c2", "c3", "c4", "c100"]  # the last has more boxes than the cap
