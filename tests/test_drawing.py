import numpy as np
import pytest
import torch

from detector.reports.pictures import class_colour, draw_boxes, printable


@pytest.mark.parametrize(("side", "line"), [(128, 1), (2400, 10)])
def test_outlines_lie_on_the_box_and_grow_with_the_image(side, line):
    image = torch.zeros(3, side, side, dtype=torch.uint8)
    box = torch.tensor([[1, 1, 3, 3]]) * side / 4
    pixels = np.asarray(draw_boxes(image, box, torch.tensor([2]), ["cat", "dog"], torch.tensor([0.9]).bfloat16()))
    start = side // 4
    drawn = np.flatnonzero(pixels[side // 2, : side // 2].any(1))
    assert drawn.tolist() == list(range(start, start + line))
    assert tuple(pixels[side // 2, start]) == class_colour(2)
    assert pixels[:start].any() and not image.any()


def test_awkward_boxes_and_names_are_survived():
    image = torch.zeros(3, 40, 40, dtype=torch.uint8)
    boxes = [[-1e9, -5, 1e9, 90], [5, 5, 5, 5], [9, 9, 2, 2], [float("nan")] * 4, [0, 0, 39, 3]]
    assert np.asarray(draw_boxes(image, boxes, [1, 2, 3, 1, 9], ["猫\n🐈", "x" * 5000, "\ud800"])).any()
    assert not np.asarray(draw_boxes(image, [], [], [], [])).any()


def test_names_that_the_font_lacks_stay_apart():
    names = ["кошка", "$a_b$", "猫", "犬", "red 狐"]
    assert [printable(name, i) for i, name in enumerate(names, 1)] == ["кошка", "$a_b$", "#3", "#4", "red #5"]


def test_colours_differ_and_carry_black_text():
    colours = np.array([class_colour(label) for label in range(1, 92)])
    assert len(np.unique(colours, axis=0)) == 91
    assert (colours @ [0.3, 0.59, 0.11] > 150).all()


def test_names_cover_no_small_object_in_a_large_picture():
    image = torch.zeros(3, 2000, 3000, dtype=torch.uint8)
    corners = np.random.default_rng(0).permutation(np.mgrid[300:900:40, 300:900:40].reshape(2, -1).T)[:60]
    boxes = np.concatenate(
        [np.concatenate([corners, corners + 32], 1), [[250, 330, 1500, 1500], [2000, 900, 2032, 932]]]
    )
    pixels = np.asarray(draw_boxes(image, boxes, [1] * 60 + [2, 3], ["a long name"] * 3, np.linspace(0.5, 1, 62)))
    for left, top in corners[np.abs(corners[:, 1] - 320) > 30]:  # the large box's outline crosses the others
        assert not pixels[top + 11 : top + 22, left + 11 : left + 22].any()
    assert (pixels[870:900, 2000:2080] == class_colour(3)).all(2).sum() > 500  # one that stands alone has its name


def test_in_a_crowd_the_best_keep_their_names_and_none_is_hidden():
    image = torch.zeros(3, 600, 600, dtype=torch.uint8)
    boxes, names = [[200, 200, 400, 400]] * 12, ["a name"] * 12
    crowd = np.asarray(draw_boxes(image, boxes, range(1, 13), names, np.linspace(0.9, 0.6, 12)))
    areas = [(crowd == class_colour(label)).all(2).sum() for label in range(1, 13)]
    assert min(areas[:7]) > 500 and not any(areas[7:])  # there are seven places around a box
