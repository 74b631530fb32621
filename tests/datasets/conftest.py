import json

import numpy as np
import pytest
from PIL import Image

from detector.config.data import DataConfig
from detector.datasets.annotations import Wanted
from detector.datasets.splits import load_splits


@pytest.fixture
def write_image(tmp_path):
    """Write noise, 100 wide and 60 high unless told otherwise, under tmp_path. The name is its seed."""

    def write(name, size=(100, 60), orientation=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        if orientation:
            exif[0x0112] = orientation
        random = np.random.default_rng(list(str(name).encode(errors="surrogateescape")))
        Image.fromarray(random.integers(0, 256, (*size[::-1], 3), np.uint8)).save(path, exif=exif)
        return path

    return write


@pytest.fixture
def write(tmp_path):
    """Write text, or anything else as JSON, under tmp_path."""

    def write(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def coco():
    """A clean file's content: a.jpg has a cat and a dog, and b.jpg a dog."""
    rows = [(1, 1, [10, 10, 30, 20]), (2, 2, [0, 0, 100, 60]), (1, 2, [50.5, 5, 20, 40])]
    return {
        "images": [{"id": i, "file_name": f"{name}.jpg", "width": 100, "height": 60} for i, name in enumerate("ab", 1)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"id": i, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for i, (image, label, box) in enumerate(rows, 1)
        ],
    }


@pytest.fixture
def clean():
    """What `seen` gives for that content, in any format."""
    return [[("cat", [10, 10, 40, 30]), ("dog", [50.5, 5, 70.5, 45])], [("dog", [0, 0, 100, 60])]]


@pytest.fixture
def seen():
    """Per image, the class names and boxes that training gets."""

    def seen(split):
        return [
            [(split.classes[label - 1], box) for box, label in zip(boxes.astype(float).round(3).tolist(), labels)]
            for boxes, labels in map(split.targets, range(len(split)))
        ]

    return seen


@pytest.fixture
def write_voc(write, write_image):
    """Write STEM.xml with one object at 10,20,50,60, and its image beside it unless another place is named."""

    def write_voc(stem, name="cat", image=None, box="10 20 50 60", extra=""):
        corners = "".join(
            f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box.split())
        )
        write(
            f"{stem}.xml",
            f"<annotation><object><name>{name}</name><bndbox>{corners}</bndbox>{extra}</object></annotation>",
        )
        write_image(image or f"{stem}.png")

    return write_voc


@pytest.fixture
def write_yolo(write, write_image):
    """The same for STEM.txt."""

    def write_yolo(stem, label=0, image=None, row=f"0.3 {2 / 3} 0.4 {2 / 3}"):
        write(f"{stem}.txt", f"{label} {row}\n"), write_image(image or f"{stem}.png")

    return write_yolo


@pytest.fixture
def whole(load, seen):
    """All that a path holds, as `seen` gives it, and the notes."""

    def whole(path, **keys):
        splits = load(path, val=path, **keys)
        return seen(splits.train), "\n".join(splits.problems)

    return whole


@pytest.fixture
def load(tmp_path):
    """The splits for keys that are relative to tmp_path."""
    return lambda train, seed=0, **keys: load_splits(DataConfig(root=str(tmp_path), train=train, **keys), seed)


@pytest.fixture
def load_coco(write, write_image, load):
    """The training split and its problems for a COCO file's content, beside a.jpg and b.jpg."""
    write_image("a.jpg"), write_image("b.jpg")

    def load_coco(content, encoding="utf-8", **keys):
        write("set.json", content, encoding)
        splits = load("set.json", val="set.json", **keys)
        return splits.train, "\n".join(line for line in splits.problems if line.startswith("train"))

    return load_coco


@pytest.fixture
def load_masks(tmp_path):
    """All that a path holds for a model with masks: each image's masks [N, H, W], the split, and its notes."""

    def load_masks(path, **keys):
        splits = load_splits(
            DataConfig(root=str(tmp_path), train=path, **{"val": path, **keys}), 0, wanted=Wanted(masks=True)
        )
        dense = [splits.train.target_masks(index).numpy() for index in range(len(splits.train))]
        return dense, splits.train, "\n".join(line for line in splits.problems if not line.startswith("val"))

    return load_masks


@pytest.fixture
def load_with(tmp_path):
    """All that a path holds for a model with `keypoints` or `rotated`, and its notes."""

    def load_with(key, path, **keys):
        config = DataConfig(root=str(tmp_path), train=path, **{"val": path, **keys})
        splits = load_splits(config, 0, wanted=Wanted(**{key: True}))
        return splits.train, "\n".join(splits.problems)

    return load_with
