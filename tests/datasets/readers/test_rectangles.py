import math

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from detector.datasets.readers.rectangles import tightest
from tests.datasets.readers.common import TURNED
from tests.datasets.test_segmentations import cvat, label_studio, labelme


def corners_of(rotated):
    return box_convert(torch.tensor(np.array(rotated, float)), "cxcywhr", "xyxyxyxy").reshape(-1, 4, 2).numpy()


def test_the_tightest_rectangle_is_the_least_of_all_angles():
    random, angles = np.random.default_rng(0), np.linspace(0, math.pi / 2, 2000)
    for count in [1, 2, 3, 4, 5, 9, 50] * 10:
        points = random.integers(0, 12, (count, 2)) * random.choice([1, 7.3])
        rotated = tightest(points)
        around = (points @ [1, 1j])[:, None] * np.exp(1j * angles)
        assert rotated[2] * rotated[3] <= (np.ptp(around.real, axis=0) * np.ptp(around.imag, axis=0)).min() + 1e-5
        within = (points - rotated[:2]) @ [1, 1j] * np.exp(1j * math.radians(rotated[4]))
        assert [2 * abs(within.real).max(), 2 * abs(within.imag).max()] == pytest.approx(rotated[2:4], abs=1e-9)


def test_the_angle_is_that_of_torchvision():
    assert tightest(corners_of([[50, 30, 60, 10, 30]])[0]) == pytest.approx((50, 30, 60, 10, 30), abs=1e-4)


def test_rolabelimg_turns_clockwise_in_radians(write, write_image, load_with):
    turned = f"<robndbox><cx>50</cx><cy>30</cy><w>60</w><h>10</h><angle>{math.pi / 6}</angle></robndbox>"
    plain = "<bndbox><xmin>30</xmin><ymin>20</ymin><xmax>10</xmax><ymax>50</ymax></bndbox>"
    write(
        "a.xml",
        "<annotation>{}</annotation>".format("".join(f"<object><name>a</name>{b}</object>" for b in (turned, plain))),
    )
    write_image("a.png")
    split, notes = load_with("rotated", ".")
    assert split.rotated_boxes.round(6).tolist() == [[50, 30, 60, 10, -30], [20, 35, 20, 30, 0]]
    assert "model.rotated" not in notes
    assert split.target_objects(0).keys() == {"boxes", "labels", "rotated_boxes"}


def test_cocos_attributes_polygons_and_masks(coco, write, write_image, load_with):
    write_image("a.jpg"), write_image("b.jpg")
    coco["annotations"][0]["attributes"] = {"rotation": 200}
    coco["annotations"][1]["segmentation"] = [corners_of([[50, 30, 60, 10, 30]]).ravel().tolist()]
    coco["annotations"][2]["segmentation"] = {"size": [60, 100], "counts": [65, 10, 50, 10, 5865]}
    write("set.json", coco)
    found = load_with("rotated", "set.json")[0].rotated_boxes
    assert found.round(3).tolist() == [[25, 20, 30, 20, -20], [2, 10, 2, 10, 0], [50, 30, 60, 10, 30]]


# 60 x 10 about (50, 30), with its right end lower.
CORNERS = corners_of([[50, 30, 60, 10, -30]])[0].astype(float)
TURNED_FILES = {
    "DOTA": ("a.txt", " ".join(map(str, CORNERS.ravel())) + " cat 0"),
    "YOLO": ("a.txt", "0 " + " ".join(map(str, (CORNERS / (100, 60)).ravel()))),
    "LabelMe": ("a.json", labelme({"shape_type": "oriented_rectangle", "points": CORNERS.tolist()})),
    "CVAT": ("set.xml", cvat('<box label="cat" xtl="20" ytl="25" xbr="80" ybr="35" rotation="30"/>')),
    "CVAT's VOC": (
        "a.xml",
        "<annotation><object><name>cat</name><bndbox><xmin>20</xmin><ymin>25</ymin><xmax>80</xmax><ymax>35</ymax>"
        "</bndbox><attributes><attribute><name>rotation</name><value>210</value></attribute></attributes></object>"
        "</annotation>",
    ),
    "Label Studio": (
        "set.json",
        label_studio(x=CORNERS[0, 0], y=CORNERS[0, 1] / 0.6, width=60, height=10 / 0.6, rotation=30),
    ),
}


@pytest.mark.parametrize("format", TURNED_FILES)
def test_each_format_gives_the_same_rotated_box(format, write, write_image, load_with, whole):
    write(*TURNED_FILES[format]), write_image("a.png")
    assert load_with("rotated", ".")[0].rotated_boxes[0] == pytest.approx([50, 30, 60, 10, -30], abs=0.01)
    [[(_, box)]], notes = whole(".")
    assert box == pytest.approx(TURNED[30], abs=0.01) and "(model.rotated=true learns them): 1" in notes
