import pytest

from tests.datasets.readers.common import BOX, TURNED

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
    assert "'keypointlabels' results" in notes and "never labelled, left out: 1" in notes


def test_a_fault_is_named(refused):
    refused("a.json", [task("a.png", {"height": 1, "rectanglelabels": ["cat"]})], "task 1 has no 'x'")
