import pytest

from tests.datasets.readers.common import ONE_CAT

pytestmark = pytest.mark.usefixtures("two_images")


def createml(image, *labels, keys=("image", "annotations")):
    items = [{"label": label, "coordinates": {"x": 30, "y": 40, "width": 40, "height": 40}} for label in labels]
    return dict(zip(keys, (image, items)))


@pytest.mark.parametrize("keys", [("image", "annotations"), ("imagefilename", "annotation")])
@pytest.mark.parametrize("path", [".", "set.json"])
def test_createml(write, whole, keys, path):
    write("set.json", [createml("a.png", "cat", keys=keys), createml("b.png", keys=keys)], "utf-16")
    assert whole(path)[0] == ONE_CAT


@pytest.mark.parametrize("path", [".", "images/a.json"])
def test_createml_with_a_file_for_each_image(write, whole, path):
    write("images/a.json", [createml("a.png", "cat")]), write("images/b.json", [createml("b.png")])
    found, notes = whole(path)
    assert found == ONE_CAT and "unused" not in notes


def test_createml_in_split_folders(write, write_image, load, seen):
    for split, label in (("train", "cat"), ("valid", "cat"), ("test", "dog")):
        write(f"set/{split}/_annotations.createml.json", [createml("c.png", label)]), write_image(f"set/{split}/c.png")
    splits = load("set")
    assert seen(splits.train) == seen(splits.val) == ONE_CAT[:1] and splits.val.path(0).parent.name == "valid"
    assert "test split (1 images, 1 boxes)" in splits.problems[-1]


def test_a_fault_is_named(refused):
    refused("x.json", [{"image": "a.png", "annotations": [{"coordinates": {}}]}], "x.json: image 1 has no 'x'")
