"""counts.csv, and the count in the last line."""

import csv
import json
import shutil
from collections import Counter

import pytest
from PIL import Image

import detector
from detector.inference.writers.counts import as_text


@pytest.fixture
def count(run, trained, shapes, tmp_path):
    """Return the last line and counts.csv's rows for two photos of shapes and an empty one, with renamed classes."""

    def count(*keys, classes=("a", "b", "c")):
        model = detector.load(trained)
        model.classes = list(classes)
        (tmp_path / "in").mkdir()
        for name, photo in {"=1+1.jpg": "00001.jpg", "007 é.jpg": "00002.jpg"}.items():
            shutil.copy(shapes / "val" / photo, tmp_path / "in" / name)
        Image.new("RGB", (90, 70), (40, 40, 40)).save(tmp_path / "in/empty.png")
        checkpoint = detector.save(model, tmp_path / "model.pt")
        printed = run("predict", f"checkpoint={checkpoint}", "source=in", "output=out", "pictures=false", *keys)
        with (tmp_path / "out/counts.csv").open(encoding="utf-8-sig", newline="") as file:
            return printed.splitlines()[-1], *csv.reader(file)

    return count


@pytest.mark.parametrize(
    "keys, threshold", [((), 0.5), (("draw_threshold=0.06",), 0.06), (("model.score_threshold=0.01",), 0.01)]
)
def test_counts_agree_with_the_detections_and_the_labels(count, tmp_path, keys, threshold):
    last_line, header, *rows = count("labels=coco", *keys)
    found = json.loads((tmp_path / "out/detections.json").read_bytes())
    expected = Counter((row["file_name"], row["category_name"]) for row in found if row["score"] >= threshold)
    assert header == ["file_name", "a", "b", "c"] and [row[0] for row in rows] == [
        "007 é.jpg",
        "'=1+1.jpg",
        "empty.png",
    ]
    for name, *counts in rows:
        assert list(map(int, counts)) == [expected[name.removeprefix("'"), key] for key in "abc"]
    labels = json.loads((tmp_path / "out/labels/annotations.json").read_bytes())
    assert len(labels["annotations"]) == expected.total() > 2
    assert last_line == f"{expected.total()} objects with a score of {threshold} or more in 3 images. Wrote out"


def test_class_names_stay_text_and_apart(count, tmp_path):
    header = count(classes=["file_name", "007", '猫; "a",\nb'])[1]
    assert header == ["file_name", "file_name (class 1)", "'007", '猫; "a",\nb']
    assert (tmp_path / "out/counts.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_what_a_spreadsheet_would_convert_gets_an_apostrophe():
    formulas = "=A1|+ve|-ve|@home| =1|\t=1|TRUE|false|#N/A|#DIV/0!|'quoted"
    numbers = "007|1|1.50|1,5|1e5|2E-3|50%|$5|(3)|1 1/2|12345678901234567890|٣"
    dates = "1-2|3/4|2024-05-01|2024-05-01T12:00Z|12:30|5 pm|MARCH1|SEPT2|1-Dec|3月1日|1. Mai|1.264"
    for name in f"{formulas}|{numbers}|{dates}".split("|"):
        assert as_text(name) == f"'{name}"
    for name in ["cat", "may", "e", "type_1", "T-shirt", "007.JPG", "2024-05-01/1.mp4", "a=b", "猫", "true cat", ""]:
        assert as_text(name) == name
