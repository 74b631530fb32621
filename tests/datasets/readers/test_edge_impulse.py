import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from tests.datasets.readers.common import ONE_CAT

pytestmark = pytest.mark.usefixtures("two_images")


EDGE_BOXES = [{"label": "cat", "x": 10, "y": 20, "width": 40, "height": 40}]


def edge_info(*samples):
    return {"version": 1, "files": [{"path": p, "category": c, "boundingBoxes": EDGE_BOXES} for p, c in samples]}


@pytest.mark.parametrize("path", [".", "images/bounding_boxes.labels"])
def test_edge_impulse(write, whole, path):
    content = {"version": 1, "type": "bounding-box-labels", "boundingBoxes": {"a.png": EDGE_BOXES, "b.png": []}}
    write("images/bounding_boxes.labels", content)
    assert whole(path)[0] == ONE_CAT


@pytest.mark.parametrize("path", ["set", "set/info.labels"])
def test_an_edge_impulse_export_holds_its_labels_three_times(write, write_image, load, seen, tmp_path, path):
    for split in ("training", "testing"):
        write_image(f"set/{split}/c.png"), write(f"set/{split}/info.labels", edge_info(("c.png", split)))
        write(f"set/{split}/bounding_boxes.labels", {"boundingBoxes": {"c.png": EDGE_BOXES}})
    write("set/info.labels", edge_info(("testing/c.png", "testing"), ("training/c.png", "training")))
    splits = load(path)
    assert seen(splits.train) == ONE_CAT[:1] and splits.train.path(0).parent.name == "training"
    notes = "\n".join(splits.problems)
    assert "data.val=" in notes and "unused" not in notes
    assert load_val(DataConfig(val=str(tmp_path / path)), ["cat"])[0].path(0).parent.name == "testing"


def test_a_fault_is_named(refused):
    refused("info.labels", {"files": [{"path": "a.png", "label": {}}]}, "not of object detection")
