"""The limits on classes and on folders. Those on a file's nesting are in test_parsing.py."""

import pytest

from detector.datasets.annotations import MAX_CLASSES
from detector.errors import UserError


def with_classes(format, count):
    """A file's name and content for a.png."""
    names = [f"c{number}" for number in range(count)]
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    box = {"id": 1, "image_id": 1, "category_id": 0, "bbox": [0, 0, 9, 9]}
    return {
        "COCO": (
            "x.json",
            {"images": [{"id": 1, "file_name": "a.png"}], "categories": categories, "annotations": [box]},
        ),
        "CSV": ("x.csv", "file,class,x1,y1,x2,y2\n" + "".join(f"a.png,{name},0,0,9,9\n" for name in names)),
        "KITTI": ("a.txt", "".join(f"{name} 0 0 0 0 0 9 9 0 0 0 0 0 0 0\n" for name in names)),
        "a class list": ("classes.txt", "\n".join(names)),
        "nc": ("data.yaml", f"train: .\nval: .\nnc: {count}"),
        "a row": ("a.txt", f"{count - 1} .5 .5 .2 .2"),
    }[format]


@pytest.mark.parametrize("format", ["COCO", "CSV", "KITTI", "a class list", "nc", "a row"])
def test_the_limit_on_classes(write, write_yolo, load, format):
    write_yolo("a")
    path = write(*with_classes(format, MAX_CLASSES))
    assert len(load(path.name, val=path.name).train.classes) == MAX_CLASSES
    write(*with_classes(format, MAX_CLASSES + 1))
    with pytest.raises(UserError, match=r"limit (is|of) 10,000"):
        load(path.name)


def test_a_stray_class_number_is_named(write, write_yolo, load):
    write_yolo("a"), write_yolo("b", 99999)
    with pytest.raises(UserError, match=r"b\.txt, line 1: class 99999 is past the limit"):
        load(".")
    write("classes.txt", "cat")
    with pytest.raises(UserError, match=r"b\.txt, line 1: class 99999 is not among the 1"):
        load(".")


def test_merged_sets_have_the_same_limit(write, write_yolo, write_voc, load):
    write_yolo("a/a", MAX_CLASSES - 1), write_voc("b/b")
    with pytest.raises(UserError, match="10,001 classes"):
        load(("a", "b"))


def test_the_limit_on_folders(write_yolo, load):
    write_yolo("labels/" + "d/" * 32 + "a", image="images/" + "d/" * 32 + "a.png")
    assert len(load(".").train) == 1
    write_yolo("images/" + "d/" * 33 + "b")
    with pytest.raises(UserError, match="more than 32 levels deep"):
        load(".")


def test_links_that_loop_are_passed_over_and_a_maze_is_refused(write_yolo, write_voc, load, tmp_path):
    write_yolo("set/labels/a", image="set/images/a.png"), write_voc("voc/a")
    for name, target in (("up", ".."), ("here", "."), ("self", "self")):
        (tmp_path / "set/images" / name).symlink_to(target)
    assert len(load("set").train) == 1
    for room in range(12):
        (tmp_path / f"maze/{room}").mkdir(parents=True)
        for other in range(12):
            (tmp_path / f"maze/{room}/{other}").symlink_to(f"../{other}")
    (tmp_path / "set/images/maze").symlink_to("../../maze"), (tmp_path / "voc/maze").symlink_to("../maze")
    for path in ("set", "maze"):
        with pytest.raises(UserError, match="in over 16 ways"):
            load(path)
    assert "in over 16 ways" in load("voc").problems[-1]  # no split needs it
