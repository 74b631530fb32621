"""Whatever the folders, files and classes are called, the labels that we write read back as they were."""

import json
import random
from contextlib import closing
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

from detector import Masks
from detector.config.data import DataConfig
from detector.config.model import ModelConfig
from detector.datasets.annotations import Wanted, clean_name
from detector.datasets.splits import load_splits, load_val
from detector.errors import UserError
from detector.inference.predictor import Prediction
from detector.inference.sources.inputs import Input
from detector.inference.writers.labels import label_writer, require_own_files
from detector.loading.decoding import DecodedImage
from detector.portable.detections import Detections
from detector.runtime.outputs import Outputs

FORMATS = ["coco", "yolo", "voc"]
FOLDERS = (
    "train|val|test|field test 2|Validation|images|labels|Annotations|ImageSets|data|a.jpg|é 猫|50%20|__MACOSX|[x]"
)
STEMS = (
    "a|A 1|a.png|a.b|train|val|labels|classes|notes|data|_darknet|01|1|é|e\u0301 2|#1| x |x\\y|%41|<&>|.hid|\udcff|a\nb"
)
CLASSES = (
    'cat|Cat|# of items|## 2|#|#3|a & <b>|猫|007|no|None|1|0 1 2 3 4|a,b|"q"|background|DontCare|x.jpg|{"images": ['
    "| two  spaces |line\nbreak|tab\tbell\a|e\u0301|\ufeffmarked|\uffff|a\u2028b| "
)


class Labelled(NamedTuple):
    id: int
    name: str
    width: int
    height: int
    objects: list  # of a label, and x, y, width and height
    masks: Masks | None = None
    columns: dict | None = None


def write_labels(format, images, classes, folder, model=None):
    with (
        Outputs(folder, "predict", ["labels/"]) as outputs,
        closing(label_writer(outputs, format, classes, range(1, len(classes) + 1), model=model)) as writer,
    ):
        for image in images:
            labels = np.array([label for label, _ in image.objects], int)
            boxes = np.reshape([box for _, box in image.objects], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
            source = Input(DecodedImage(torch.empty(3, image.height, image.width)), None, image.id, image.name)
            writer.add(
                Prediction(source, Detections(boxes, np.ones(len(labels)), labels, image.columns, masks=image.masks))
            )


def write_set(format, names, classes, folder, rng):
    """Write images and their labels. Return each image's class names and boxes."""
    require_own_files(format, names)
    images = []
    for number, name in enumerate(names, 1):
        width, height = rng.randint(20, 40), rng.randint(20, 40)
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, height)).save(folder / "photos" / name, "PNG")
        count = rng.randint(1 if number == 1 else 0, 3)
        boxes = [[round(rng.uniform(2, 10), 2) for _ in range(4)] for _ in range(count)]
        images.append(Labelled(number, name, width, height, [(rng.randint(1, len(classes)), box) for box in boxes]))
    write_labels(format, images, classes, folder)
    shown = printable(classes)
    return {
        image.name: [(shown[label - 1], pytest.approx(box, abs=1e-4)) for label, box in image.objects]
        for image in images
    }


def printable(classes):
    return tuple(clean_name(name) or str(number) for number, name in enumerate(classes, 1))


def contents(folder, *splits):
    return {
        split.path(image).relative_to(folder / "photos").as_posix(): [
            (split.categories[split.box_categories[box]].name, split.boxes[box].tolist())
            for box in range(split.starts[image], split.starts[image + 1])
        ]
        for split in splits
        for image in range(len(split))
    }


def read_back(folder):
    """As `check-data data.train=labels data.images=photos` reads them."""
    return load_splits(DataConfig(root=str(folder), train="labels", images="photos"), 0)


@pytest.mark.parametrize("format", FORMATS)
def test_random_trees_and_names(format, tmp_path):
    refused = 0
    for seed in range(100):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        homes = ["/".join(rng.choices(FOLDERS.split("|"), k=rng.randint(0, 2))) for _ in range(rng.randint(1, 3))]
        files = [rng.choice(STEMS.split("|")) + rng.choice([".png", ".jpg", ".JPEG"]) for _ in range(rng.randint(1, 6))]
        names = sorted({str(PurePosixPath(rng.choice(homes), file)) for file in files})
        names = [name for name in names if not any(f"{home}/".startswith(f"{name}/") for home in homes)] or ["z.png"]
        classes = rng.sample(CLASSES.split("|"), rng.randint(1, 5))
        if len(set(printable(classes))) < len(classes):
            continue
        try:
            expected = write_set(format, names, classes, folder, rng)
        except UserError as error:
            assert format != "coco" and "would share a file" in str(error)
            refused += 1
            continue
        # A glob, or an interruption, leaves images that were never labelled. They are no background.
        Image.new("RGB", (9, 9)).save(folder / "photos/unseen.png")
        splits = read_back(folder)
        assert contents(folder, splits.train, splits.val) == expected, seed
        assert splits.train.classes == printable(classes), seed
        assert not [note for note in splits.problems if "left out" in note or "differently" in note], seed
        val, _ = load_val(DataConfig(root=str(folder), val="labels", images="photos"), printable(classes))
        assert contents(folder, val) == expected, seed
    assert refused < 30


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_random_masks(format, tmp_path):
    """Noise has holes, islands in holes, parts that touch at a corner, and overlaps. Some masks are empty or full."""
    (tmp_path / "photos").mkdir()
    rng, images = np.random.default_rng(0), []
    for number in range(40):
        height, width = rng.integers(2, 30, 2).tolist()
        Image.new("RGB", (width, height)).save(tmp_path / f"photos/{number:02}.png")
        shares = rng.choice([0, 0.05, 0.5, 0.8, 1], (rng.integers(5), 1, 1))
        masks = Masks.from_dense(rng.random((len(shares), height, width)) < shares)
        boxes = [[x1, y1, max(1, x2 - x1), max(1, y2 - y1)] for x1, y1, x2, y2 in masks.boxes().tolist()]
        images.append(Labelled(number, f"{number:02}.png", width, height, [(1, box) for box in boxes], masks))
    write_labels(format, images, ["cell"], tmp_path)
    val, notes = load_val(
        DataConfig(root=str(tmp_path), val="labels", images="photos"), ["cell"], wanted=Wanted(masks=True)
    )
    assert len(val) == 40 and all("only a box" in note or "background" in note for note in notes)
    for index, image in enumerate(images):
        expected = image.masks.numpy()
        if format == "yolo":  # an empty mask becomes its box
            expected[image.masks.areas() == 0, 0, 0] = True
        assert np.array_equal(val.target_masks(index).numpy(), expected), index
    assert np.allclose(val.boxes, [box for image in images for _, box in image.objects], atol=1e-4)


def test_masks_are_written_as_the_polygons_that_other_tools_need(tmp_path):
    masks = np.zeros((2, 10, 20), bool)
    masks[0, 2:4, 5:10] = True
    image = Labelled(1, "a.png", 20, 10, [(1, [5, 2, 5, 2]), (1, [10, 5, 5, 5])], Masks.from_dense(masks))
    write_labels("coco", [image], ["cell"], tmp_path / "coco"), write_labels("yolo", [image], ["cell"], tmp_path)
    rows = json.loads((tmp_path / "coco/labels/annotations.json").read_bytes())["annotations"]
    assert [(row["segmentation"], row["area"], row["iscrowd"]) for row in rows] == [
        ([[5, 2, 10, 2, 10, 4, 5, 4]], 10, 0),
        ([], 25, 0),
    ]
    assert np.loadtxt(tmp_path / "labels/a.txt")[1].tolist() == [0, 0.5, 0.5, 0.75, 0.5, 0.75, 1, 0.5, 1]


def with_columns(format, folder, boxes, wanted, model=None, **columns):
    """Write these objects after an image that has none, and return the split that is read back."""
    (folder / "photos").mkdir()
    for name in "ab":
        Image.new("RGB", (200, 120)).save(folder / f"photos/{name}.png")
    nothing = Labelled(1, "a.png", 200, 120, [], columns={name: column[:0] for name, column in columns.items()})
    image = Labelled(2, "b.png", 200, 120, [(1, box) for box in boxes], columns=columns)
    write_labels(format, [nothing, image], ["thing"], folder, model)
    return load_splits(DataConfig(root=str(folder), train="labels", images="photos"), 0, wanted=wanted).train


@pytest.mark.parametrize("format", ["coco", "yolo"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_keypoints(format, count, tmp_path):
    names, flips = ("b", "a", "#猫")[:count], [(0,), (1, 0), (1, 0, 2)][count - 1]
    model = ModelConfig(keypoints=True, keypoint_names=names, keypoint_flips=flips, keypoint_sigmas=(0.1,) * count)
    points = np.float32([[[20.5, 30, 0.9], [201, -1, 0.3], [9, 9, 0.1]], [[5, 6, 0.1], [7, 8, 1], [np.nan, 1, np.nan]]])
    boxes = [[10, 0, 190, 40], [1, 2, 30, 40]]
    split = with_columns(format, tmp_path, boxes, Wanted(keypoints=True), model, keypoints=points[:, :count])
    expected = np.array([[[20.5, 30, 2], [200, 0, 2], [0, 0, 0]], [[0, 0, 0], [7, 8, 2], [0, 0, 0]]])[:, :count]
    assert np.allclose(split.keypoints, expected, atol=1e-4) and np.allclose(split.boxes, boxes, atol=1e-4)
    assert (split.skeleton.names, split.skeleton.flips, split.skeleton.sigmas) == (names, flips, (0.1,) * count)


@pytest.mark.parametrize("format", FORMATS)
def test_rotated_boxes(format, tmp_path):
    """Some are upright or square, and some pass the image's edge."""
    rotated = np.random.default_rng(0).uniform((5, 5, 4, 4, -180), (195, 115, 60, 60, 180), (30, 5))
    rotated[:4, 4], rotated[4:8, 2:4] = (0, 90, -90, 45), 20
    corners = box_convert(torch.tensor(rotated), "cxcywhr", "xyxyxyxy").reshape(-1, 4, 2).numpy()
    low, high = corners.min(1).clip(0), corners.max(1).clip(max=(200, 120))
    boxes = np.hstack([low, high - low]).tolist()
    split = with_columns(format, tmp_path, boxes, Wanted(rotated=True), rotated_boxes=rotated.astype(np.float32))
    back = box_convert(torch.tensor(split.rotated_boxes), "cxcywhr", "xyxyxyxy").reshape(-1, 4, 2).numpy()
    assert np.abs(corners[:, None] - back[:, :, None]).max(3).min(2).max() < 0.02  # in any order
    assert np.allclose(split.targets(1)[0], np.hstack([low, high]), atol=0.01)


def test_a_polygon_along_the_edges_is_not_taken_for_keypoints(tmp_path):
    (tmp_path / "photos").mkdir(), Image.new("RGB", (4, 4)).save(tmp_path / "photos/a.png")
    write_labels("yolo", [Labelled(1, "a.png", 4, 4, [])], ["cell"], tmp_path)
    (tmp_path / "labels/a.txt").write_text("0 0 0 0.5 0 1 0 1 1 0 1")
    assert read_back(tmp_path).train.boxes.tolist() == [[0, 0, 4, 4]]


@pytest.mark.parametrize(("format", "suffix"), [("yolo", ".txt"), ("voc", ".xml")])
def test_label_files_may_be_added_and_removed(format, suffix, tmp_path):
    expected = write_set(format, ["test/a.png", "test/b.png"], ["# of items", "dog"], tmp_path, random.Random(0))
    (tmp_path / "photos/val").mkdir(), (tmp_path / "labels/val").mkdir()
    (tmp_path / "photos/val/c.jpg").write_bytes((tmp_path / "photos/test/a.png").read_bytes())
    (tmp_path / f"labels/val/c{suffix}").write_bytes((tmp_path / f"labels/test/a{suffix}").read_bytes())
    (tmp_path / f"labels/test/b{suffix}").unlink()
    splits = read_back(tmp_path)
    assert contents(tmp_path, splits.train, splits.val) == dict.fromkeys(
        ["test/a.png", "val/c.jpg"], expected["test/a.png"]
    )
    assert "label file was removed, left out: 1 (test/b.png)" in splits.problems[0]


@pytest.mark.parametrize("names", [["a.png", "a.txt/b.png"], ["classes.txt/a.png"], ["detector.index/a.png"]])
def test_a_folder_with_the_name_of_a_label_file_is_refused(names):
    with pytest.raises(UserError, match="labels=coco"):
        require_own_files("yolo", names)
