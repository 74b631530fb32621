import base64

import numpy as np
import pytest

from tests.datasets.readers.common import BOX, TURNED
from tests.datasets.test_segmentations import filled

pytestmark = pytest.mark.usefixtures("two_images")


def task(image, *values, **keys):
    sizes = {"original_width": 100, "original_height": 60}
    results = [{"type": list(value)[-1], "value": value} | sizes for value in values]
    return {"annotations": [{"result": results} | keys], "data": {"note": "x", "picture": image}}


def test_label_studio(write, whole):
    corner = {"x": 10, "y": 100 / 3, "width": 40, "height": 200 / 3, "rectanglelabels": ["cat"]}
    turned = {"x": 55, "y": 0, "width": 60, "height": 100 / 6, "rotation": 90, "rectanglelabels": ["cat"]}
    polygon = {"points": [[10, 100 / 3], [50, 50], [30, 100]], "polygonlabels": ["dog"]}
    keypoint = {"x": 1, "y": 1, "width": 0.5, "keypointlabels": ["nose"]}
    tasks = [
        task("/data/upload/3/0a1b2c3d-a.png", corner, turned, keypoint),
        task("/data/local-files/?d=set%201/b.png", polygon),
        task("/data/upload/3/skipped.png", was_cancelled=True),
    ]
    write("project-3.json", tasks)
    found, notes = whole(".")
    assert found == [[("cat", BOX), ("cat", TURNED[90])], [("dog", BOX)]]
    assert "have no box, left out: 1" in notes and "never labelled, left out: 1" in notes


def test_a_fault_is_named(refused):
    refused("a.json", [task("a.png", {"height": 1, "rectanglelabels": ["cat"]})], "task 1 has no 'x'")


CORNER = {"x": 10, "y": 100 / 3, "width": 40, "height": 200 / 3}
# From the encoder of Label Studio's SDK, with one pixel of colour whose alpha is 0.
BRUSH = [0, 0, 93, 192, 57, 27, 255, 15, 199, 0, 206, 255, 252, 4, 92, 3, 59, 255, 240, 17, 112, 12, 79, 255, 16, 79]
BRUSH += [74, 172, 0, 0]


def test_brush_regions(write, load_masks, whole):
    whole_region, cut_off = ({"rle": rle, "brushlabels": ["cat"]} for rle in (BRUSH, BRUSH[:-6]))
    write("project.json", [task("a.png", whole_region), task("b.png", cut_off)])
    masks, split, notes = load_masks(".")
    assert np.array_equal(masks[0], [filled((10, 10, 40, 12), (10, 12, 20, 13))])
    assert whole(".")[0] == [[("cat", [10, 10, 40, 13])], []]
    assert [split.unlabelled_in(index).tolist() for index in (0, 1)] == [[False], [True]] and "damaged" in notes


@pytest.mark.parametrize(
    "address",
    [
        "/storage-data/uploaded/?filepath=upload%2F3%2F0a1b2c3d-a.png",
        "/tasks/7/presign/?fileuri=" + base64.urlsafe_b64encode(b"s3://bucket/set/a.png").decode(),
        "/tasks/7/resolve/?fileuri=gs://bucket/a.png&token=1",
    ],
)
def test_addresses(write, whole, address):
    write("project.json", [task(address, CORNER | {"rectanglelabels": ["cat"]})])
    assert whole(".")[0] == [[("cat", BOX)]]


@pytest.mark.parametrize(
    ("data", "place", "expected"),
    [
        ({"guide": "a.png", "left": "b.png"}, {"to_name": "left"}, {"b.png": 1}),
        ({"guide": "a.png", "image_url": "b.png"}, {"to_name": "img"}, {"b.png": 1}),
        ({"file": "b.png", "captioning": "s3://set/b.png"}, {"to_name": "image"}, {"b.png": 1}),
        ({"pages": ["a.png", "b.png"]}, {"to_name": "image", "item_index": 1}, {"a.png": 0, "b.png": 1}),
    ],
)
def test_regions_go_to_the_image_that_they_name(write, load, data, place, expected):
    content = task("", CORNER | {"rectanglelabels": ["cat"]}) | {"data": data}
    content["annotations"][0]["result"][0] |= place
    write("project.json", [content])
    train = load(".", val=".").train
    assert {train.path(index).name: len(train.targets(index)[0]) for index in range(len(train))} == expected


def test_an_unclear_image_is_refused(refused):
    content = task("", CORNER | {"rectanglelabels": ["cat"]}) | {"data": {"one": "a.png", "two": "b.png"}}
    refused("a.json", [content], "has the images one, two")


def test_a_region_with_several_controls_is_one_object(write, whole):
    content = task("a.png", CORNER, CORNER | {"labels": ["cat"]}, CORNER | {"choices": ["black"]})
    for result, control in zip(content["annotations"][0]["result"], ("box", "animal", "colour")):
        result |= {"id": "x", "from_name": control}
    write("project.json", [content])
    assert whole(".")[0] == [[("cat", BOX)]]
    assert whole(".", class_attribute="colour")[0] == [[("black", BOX)]]
