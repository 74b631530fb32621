import numpy as np
import pytest

from tests.datasets.test_segmentations import cvat, filled, labelme, png_text


def square(x1, y1, x2, y2):
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


def drawn(tool, *shapes):
    """A file's name and content for shapes of (kind, label, window, group), from the lowest to the topmost."""
    items = []
    for kind, label, (x1, y1, x2, y2), group in shapes:
        points = {"rectangle": [(x1, y1), (x2, y2)], "point": [(x1, y1)], "mask": [(x1, y1), (x2 - 1, y2 - 1)]}
        points = points.get(kind, square(x1, y1, x2, y2) + [(x1, y1 + 3)] * (kind == "closed"))
        kind = {"closed": "linestrip", "open": "linestrip"}.get(kind, kind)
        mask = png_text(np.ones((y2 - y1, x2 - x1), bool)) if kind == "mask" else None
        item = {"shape_type": kind, "label": label, "points": points, "group_id": group, "mask": mask}
        if tool == "CVAT":
            tag = {"rectangle": "box", "linestrip": "polyline", "point": "points"}.get(kind, kind)
            item = (
                f'<{tag} label="{label}" group_id="{group or 0}" z_order="{len(items) - 1}" xtl="{x1}" ytl="{y1}" '
                f'xbr="{x2}" ybr="{y2}" left="{x1}" top="{y1}" width="{x2 - x1}" height="{y2 - y1}" '
                f'rle="0, {(x2 - x1) * (y2 - y1)}" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
            )
        items.append(item)
    return ("set.xml", cvat("".join(items[::-1]))) if tool == "CVAT" else ("a.json", labelme(*items))


@pytest.fixture(params=["CVAT", "LabelMe"])
def draw(request, write, write_image):
    write_image("a.png")
    return lambda *shapes: write(*drawn(request.param, *shapes))


LEFT, RIGHT, HOLE, ALL = (10, 20, 50, 60), (60, 8, 90, 40), (20, 30, 40, 50), (0, 0, 100, 60)


@pytest.mark.parametrize("kinds", ["mask mask", "polygon mask", "polygon polygon", "rectangle mask"])
def test_a_group_is_one_object(draw, kinds, load_masks, whole):
    first, second = kinds.split()
    draw((first, "cat", LEFT, 1), (second, "cat", RIGHT, 1), ("polygon", "hat", HOLE, 1))
    [masks], split, _ = load_masks(".")
    assert np.array_equal(masks, [filled(LEFT, RIGHT), filled(HOLE)])
    assert split.targets(0)[0].tolist() == [[10, 8, 90, 60], list(HOLE)]
    assert whole(".")[0] == [[("cat", [10, 8, 90, 60]), ("hat", list(HOLE))]]


def test_a_rectangle_around_an_outline_is_only_its_box(draw, load_masks):
    draw(("rectangle", "cat", LEFT, 1), ("polygon", "cat", HOLE, 1))
    [masks], split, _ = load_masks(".")
    assert np.array_equal(masks, [filled(HOLE)]) and split.targets(0)[0].tolist() == [list(LEFT)]


@pytest.mark.parametrize("kinds", ["polygon polygon", "mask rectangle", "polygon mask"])
def test_background_cuts_what_lies_beneath(draw, kinds, load_masks, whole):
    (outline, hole), island, edge = kinds.split(), (25, 35, 45, 45), (80, 0, 100, 60)
    draw(
        (hole, "background", (0, 0, 15, 60), None),
        (outline, "cat", LEFT, None),
        (outline, "cat", RIGHT, None),
        (hole, "_background_", HOLE, None),
        (hole, "Background", edge, None),
        (outline, "dog", island, None),
        (hole, "background", ALL, None),
    )
    [masks], split, _ = load_masks(".")
    assert np.array_equal(masks, [filled(LEFT) & ~filled(HOLE), filled((60, 8, 80, 40)), filled(island)])
    assert split.classes == ("cat", "dog")
    assert whole(".")[0] == [[("cat", list(LEFT)), ("cat", [60, 8, 80, 40]), ("dog", list(island))]]
    assert len(whole(".", classes=("cat", "background"))[0][0]) == 4


def test_an_ignored_region_is_a_crowd(draw, load):
    draw(("polygon", "cat", LEFT, None), ("polygon", "__ignore__", RIGHT, None))
    split = load(".").train
    assert (split.classes, split.crowds.tolist()) == (("cat",), [False, True])


def test_a_closed_line_is_an_outline_and_an_open_one_no_background(draw, load_masks):
    dog = ("polygon", "dog", HOLE, None)
    draw(("closed", "cat", LEFT, None), ("open", "cat", RIGHT, None), ("open", "lane", RIGHT, None), dog)
    [masks], split, notes = load_masks(".", rename={"cat": "dog", "dog": "cat"})
    assert np.array_equal(masks, [filled(LEFT), filled(HOLE)])
    assert dict(zip(split.classes, split.unlabelled_in(0))) == {"dog": True, "cat": False}
    assert "not taken for background" in notes


def test_marks_that_are_no_objects_leave_no_gap(draw, load):
    draw(("polygon", "cat", LEFT, None), ("open", "cat", HOLE, None), ("open", "lane", RIGHT, None))
    assert not any(load(".").train.gaps)


def test_points_go_to_their_group_or_their_box(draw, load_with, whole):
    def point(name, x, y, group=None):
        return "point", name, (x, y, x, y), group

    draw(
        ("rectangle", "cat", LEFT, 1),
        ("rectangle", "cat", RIGHT, None),
        *(point("nose", 12, 22, 1), point("tail", 55, 50, 1), point("tail", 70, 10), point("nose", 1, 1)),
        *(point("tail", 60, 45, 2), point("nose", 90, 55, 2)),
    )
    split, notes = load_with("keypoints", ".")
    assert split.classes == ("cat",) and split.skeleton.names == ("nose", "tail")
    assert split.keypoints.tolist() == [
        [[12, 22, 2], [55, 50, 2]],
        [[0, 0, 0], [70, 10, 2]],
        [[90, 55, 2], [60, 45, 2]],
    ]
    assert split.targets(0)[0].tolist() == [list(LEFT), list(RIGHT), [60, 45, 90, 55]]
    assert "have no box, left out: 1" in notes
    found, notes = whole(".")
    assert len(found[0]) == 2 and "(model.keypoints=true learns them): 2" in notes


def test_a_coco_files_background_polygons_cut_holes(coco, write, write_image, load_masks):
    write_image("a.jpg"), write_image("b.jpg")
    coco["categories"][1]["name"], coco["annotations"] = "background", coco["annotations"][::2]
    for row, (x1, y1, x2, y2) in zip(coco["annotations"], (LEFT, HOLE)):
        row.update(bbox=[x1, y1, x2 - x1, y2 - y1], segmentation=[np.ravel(square(x1, y1, x2, y2)).tolist()])
    write("set.json", coco)
    masks, split, _ = load_masks("set.json")
    assert np.array_equal(masks[0], [filled(LEFT) & ~filled(HOLE)])
    assert (split.classes, split.areas.tolist()) == (("cat",), [1200])
    assert load_masks("set.json", classes=("cat", "background"))[1].classes == ("cat", "background")


def test_a_hole_may_be_drawn_first_and_then_cuts_one_outline(draw, load_masks):
    draw(("polygon", "background", HOLE, None), ("polygon", "washer", LEFT, None), ("polygon", "bolt", LEFT, None))
    assert np.array_equal(load_masks(".")[0][0], [filled(LEFT) & ~filled(HOLE), filled(LEFT)])
