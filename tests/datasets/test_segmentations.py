"""Polygons and masks in the annotation formats."""

import base64
import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from detector.config.data import DataConfig
from detector.datasets.annotations import Wanted
from detector.datasets.splits import load_splits, load_val
from detector.errors import UserError

CORNER = [(10, 10), (40, 10), (40, 20), (20, 20), (20, 30), (10, 30)]  # an L
FLAT = [value for point in CORNER for value in point]
ISLAND = [(60, 40), (70, 40), (70, 50), (60, 50)]
DATA = Path(os.environ.get("DETECTOR_TEST_DATA", "../shared/data"))


def filled(*windows):
    mask = np.zeros((60, 100), bool)
    for x1, y1, x2, y2 in windows:
        mask[y1:y2, x1:x2] = True
    return mask


L_MASK, NOTHING = filled((10, 10, 40, 20), (10, 10, 20, 30)), filled()
L_COUNTS = [610, *[20, 40] * 10, *[10, 50] * 19, 10, 3640]
L_TEXT = coco_mask.encode(np.asfortranarray(L_MASK, np.uint8))["counts"].decode()


def cvat(shapes):
    return f'<annotations><image name="a.png" width="100" height="60">{shapes}</image></annotations>'


def cvat_polygon(points, more=""):
    return f'<polygon label="cat" {more} points="{";".join(f"{x},{y}" for x, y in points)}"/>'


def labelme(*shapes):
    return {"shapes": [{"label": "cat", **shape} for shape in shapes], "imagePath": "a.png"}


def label_studio(**value):
    result = {"original_width": 100, "original_height": 60, "value": {**value, "labels": ["cat"]}}
    return [{"data": {"image": "a.png"}, "annotations": [{"result": [result]}]}]


def via(**shape):
    return {"a": {"filename": "a.png", "regions": [{"shape_attributes": shape, "region_attributes": {}}]}}


def labelbox(points):
    label = {"annotations": {"objects": [{"name": "cat", "polygon": [{"x": x, "y": y} for x, y in points]}]}}
    return {"data_row": {"external_id": "a.png"}, "projects": {"p": {"labels": [label]}}}


def png_text(bitmap):
    Image.fromarray(bitmap).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


BRUSH = '<mask label="cat" left="10" top="10" width="30" height="20" rle="{}"/>'
L_FILES = {
    "YOLO": ("a.txt", "0 " + " ".join(f"{x / 100:.6f} {y / 60:.6f}" for x, y in CORNER)),
    "LabelMe": ("a.json", labelme({"points": CORNER})),
    "LabelMe mask": (
        "a.json",
        labelme({"shape_type": "mask", "points": [[10, 10], [39, 29]], "mask": png_text(L_MASK[10:30, 10:40])}),
    ),
    "CVAT": ("set.xml", cvat(cvat_polygon(CORNER))),
    "CVAT brush": ("set.xml", cvat(BRUSH.format("0, 310, " + "20, 10, " * 9 + "20"))),
    "Label Studio": ("set.json", label_studio(points=[[x, y / 0.6] for x, y in CORNER])),
    "VIA": ("set.json", via(name="polygon", all_points_x=FLAT[::2], all_points_y=FLAT[1::2])),
    "Labelbox": ("set.ndjson", labelbox(CORNER)),
}


@pytest.mark.parametrize("format", L_FILES)
def test_each_format_gives_the_mask_and_its_box(format, write, write_image, load_masks, load, seen):
    write_image("a.png"), write(*L_FILES[format])
    [masks], split, notes = load_masks(".")
    assert np.array_equal(masks, [L_MASK]) and seen(split)[0][0][1] == [10, 10, 40, 30]
    assert "box" not in notes
    boxes = load(".")
    assert boxes.train.segmentations is None and "given the box around them" in "".join(boxes.problems)


@pytest.mark.parametrize(
    ("name", "content", "rx", "ry"),
    [
        ("a.json", labelme({"shape_type": "circle", "points": [[50, 30], [62, 46]]}), 20, 20),
        ("set.xml", cvat('<ellipse label="cat" cx="50" cy="30" rx="25" ry="10" rotation="30"/>'), 25, 10),
        ("set.json", label_studio(x=50, y=50, radiusX=25, radiusY=10 / 0.6, rotation=30), 25, 10),
        ("set.json", via(name="ellipse", cx=50, cy=30, rx=25, ry=10, theta=np.pi / 6), 25, 10),
    ],
)
def test_ellipses_turn_clockwise(name, content, rx, ry, write, write_image, load_masks):
    write_image("a.png"), write(name, content)
    y, x = np.mgrid[:60, :100] + 0.5
    turned = (x - 50 + 1j * (y - 30)) * np.exp(-1j * np.pi / 6)
    expected = (turned.real / rx) ** 2 + (turned.imag / ry) ** 2 < 1
    assert (load_masks(".")[0][0][0] != expected).sum() < 0.03 * expected.sum()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", labelme(*({"points": points, "group_id": 3} for points in (CORNER, ISLAND)))),
        ("set.xml", cvat("".join(cvat_polygon(points, 'group_id="3"') for points in (CORNER, ISLAND)))),
    ],
)
def test_a_groups_polygons_are_one_object(name, content, write, write_image, load_masks):
    write_image("a.png"), write(name, content)
    [masks], split, _ = load_masks(".")
    assert np.array_equal(masks, [L_MASK | filled((60, 40, 70, 50))]) and split.boxes.tolist() == [[10, 10, 60, 40]]


def test_a_broken_brush_mask_is_named(write, write_image, load_masks):
    write_image("a.png"), write("set.xml", cvat(BRUSH.format("0, 310") + cvat_polygon(CORNER)))
    [masks], _, notes = load_masks(".")
    assert np.array_equal(masks, [NOTHING, L_MASK]) and "a.png, a cat: its rle does not add up to 30x20" in notes


@pytest.fixture
def with_outline(coco, write, write_image, load_masks):
    """The masks of a.jpg and the notes, if its cat has this segmentation. Its dog has none, and b.jpg's has one."""
    write_image("a.jpg"), write_image("b.jpg")

    def with_outline(segmentation, crowd=0, **keys):
        coco["annotations"][0].update(segmentation=segmentation, iscrowd=crowd)
        coco["annotations"][1]["segmentation"] = [[0, 0, 100, 0, 0, 60]]
        write("set.json", coco)
        masks, _, notes = load_masks("set.json", **keys)
        return masks[0], notes

    return with_outline


@pytest.mark.parametrize(
    "segmentation",
    [
        [FLAT],
        FLAT,
        CORNER,
        [CORNER],
        [list(map(str, FLAT))],
        [[10, 10, 40, 10, 40, 20, 10, 20], [10, 10, 20, 10, 20, 30, 10, 30]],
        {"size": [60, 100], "counts": L_COUNTS},
        {"size": ["60", 100.0], "counts": L_TEXT},
    ],
)
def test_cocos_forms(segmentation, with_outline):
    masks, notes = with_outline(segmentation)
    assert np.array_equal(masks, [L_MASK, NOTHING])
    assert notes == "train: objects with only a box, which train and score no mask: 1 (a.jpg, object 2)"


@pytest.mark.parametrize(
    ("segmentation", "cause"),
    [
        ([FLAT[:-1]], "an odd count"),
        ([FLAT[:4]], "under three points"),
        ([[*FLAT, float("nan"), 1]], "not a usable number"),
        ([[*FLAT, 1e12, 1]], "far outside"),
        ([[10, 10, 40, 10, 20, 10]], "cover no pixel"),
        ("mask.png", "neither polygons nor RLE"),
        ({"counts": L_TEXT}, "needs a size"),
        ({"size": [100, 60], "counts": L_TEXT}, "it is 60x100, and the image 100x60"),
        ({"size": [60, 100], "counts": L_COUNTS[:-2]}, "do not add up"),
        ({"size": [60, 100], "counts": f"b'{L_TEXT}'"}, "not COCO's compressed text"),
        ({"size": [60, 100], "counts": [6000]}, "cover no pixel"),
    ],
)
def test_a_broken_outline_is_named_and_its_box_stays(segmentation, cause, with_outline, load):
    masks, notes = with_outline(segmentation)
    assert np.array_equal(masks, [NOTHING, NOTHING])
    assert any(cause in line and "a.jpg, object 1" in line for line in notes.splitlines())
    assert not any("mask" in note for note in load("set.json", val="set.json").problems)


def test_stray_parts_and_misplaced_masks_are_named(with_outline):
    masks, notes = with_outline([[1, 2, 3, 4], FLAT])
    assert np.array_equal(masks[0], L_MASK) and "under three points, left out: 1 (a.jpg, object 1)" in notes
    assert "do not fit their box, trained on only inside it: 1 (a.jpg, object 1)" in with_outline([ISLAND])[1]


def test_a_crowd_is_trained_on_only_as_an_object(with_outline):
    rle = {"size": [60, 100], "counts": L_COUNTS}
    assert np.array_equal(with_outline(rle, crowd=1)[0], [NOTHING])
    assert np.array_equal(with_outline(rle, crowd=1, crowds="objects")[0], [L_MASK, NOTHING])


def test_masks_follow_their_objects_through_merging_and_choosing(with_outline, write, write_image, load_masks):
    with_outline([FLAT])
    write_image("more/a.png"), write("more/a.json", labelme({"points": ISLAND}))
    masks, _, _ = load_masks(("set.json", "more"), val="set.json", classes=("cat",))
    assert [one.tolist() for one in masks] == [[L_MASK.tolist()], [], [filled((60, 40, 70, 50)).tolist()]]


def test_a_set_without_masks_is_refused(write_voc, load_masks):
    write_voc("a")
    with pytest.raises(UserError, match=r"(?s)has no masks to train on.*model\.masks=false"):
        load_masks(".")


def test_scoring_a_file_without_sizes_measures_the_images(coco, with_outline, tmp_path):
    for image in coco["images"]:
        del image["width"], image["height"]
    with_outline([FLAT])
    val, _ = load_val(DataConfig(val=str(tmp_path / "set.json")), None, wanted=Wanted(masks=True))
    assert val.rle(0) == {"size": [60, 100], "counts": L_TEXT} and val.rle(1) is None


def test_vocs_segmentation_objects(write, write_image, load_masks, tmp_path):
    box = (
        "<object><name>cat</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    objects = box.format(61, 41, 70, 50) + box.format(80, 5, 90, 15) + box.format(11, 11, 40, 30)
    for name in "ab":
        write(f"Annotations/{name}.xml", f"<annotation>{objects}</annotation>"), write_image(f"JPEGImages/{name}.jpg")
    island, void = filled((60, 40, 70, 50)), filled((9, 9, 41, 31)) & ~L_MASK
    labels = Image.fromarray((L_MASK + 2 * island + 3 * filled((0, 50, 5, 55)) + 255 * void).astype(np.uint8))
    labels.putpalette(list(range(256)) * 3)
    (tmp_path / "SegmentationObject").mkdir(), labels.save(tmp_path / "SegmentationObject/a.png")
    masks, _, notes = load_masks(".")
    assert np.array_equal(masks, [[island, NOTHING, L_MASK], [NOTHING] * 3])
    assert "fit no object's box, left out: 1" in notes and "train and score no mask: 4" in notes


@pytest.mark.parametrize("file", ["coco_sample/annotations/instances_val2017.json", "nuclei/val.json"])
def test_real_masks_are_those_of_pycocotools(file):
    if not (DATA / file).exists():
        pytest.skip("no real data")
    val = load_splits(DataConfig(train=str(DATA / file), val=str(DATA / file)), 0, wanted=Wanted(masks=True)).val
    reference = COCO(DATA / file)
    rows = [row for index in range(len(val)) for row in reference.imgToAnns[val.image_id(index)]]
    assert len(rows) == len(val.boxes) > 300
    for box, row in enumerate(rows):
        counts = reference.annToRLE(row)["counts"]
        assert val.rle(box)["counts"] == (counts if isinstance(counts, str) else counts.decode())
