import numpy as np
import pytest

from tests.datasets.readers.common import BOX
from tests.datasets.test_segmentations import filled, png_text

pytestmark = pytest.mark.usefixtures("two_images")


def shape(kind, points, label="cat", **keys):
    return {"label": label, "points": points, "shape_type": kind, "group_id": None} | keys


@pytest.mark.parametrize("path", [".", "labels/a.json"])
def test_labelme(write, whole, path):
    shapes = [
        shape("rectangle", [[50, 60], [10, 20]]),
        shape("circle", [[30, 40], [42, 56]], "dog"),
        shape("polygon", [[10, 20], [15, 20], [15, 30]], group_id=0),
        shape("polygon", [[40, 50], [50, 50], [50, 60]], group_id=0),
        shape("point", [[1, 1]], "nose"),
    ]
    write("labels/a.json", {"shapes": shapes, "imagePath": "stale.png", "imageHeight": 60, "imageWidth": 100})
    write("labels/renamed.json", {"imageData": None, "shapes": [], "imagePath": "..\\images\\b.png"}, "utf-16")
    found, notes = whole(path)
    assert found == [[("cat", BOX), ("dog", BOX), ("cat", BOX)], []]
    assert "have no box, left out: 1 (a)" in notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {"shapes": [{"label": "cat"}]}, "a.json has no 'points'"),
        ("a.json", {"shapes": [shape("rectangle", [[1, "x"]])]}, "a.json is malformed: 'x'"),
        ("a.json", {"shapes": [shape("rectangle", [[1, 2], [3, 4]], None)]}, "an object of a has an empty name"),
    ],
    ids=range(3),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)


def test_a_mask_at_a_fractional_place_goes_to_the_nearest_pixel(write, load_masks, whole):
    mask = shape("mask", [[9.7, 20.3], [48.7, 59.3]], mask=png_text(np.ones((40, 40), bool)))
    write("a.json", {"shapes": [mask, shape("oriented_rectangle", [[10, 20], [50, 20], [50, 60], [10, 60]])]})
    assert np.array_equal(load_masks(".")[0][0], [filled(BOX)] * 2)
    assert whole(".")[0] == [[("cat", BOX)] * 2]
