"""The index that `predict` leaves among its YOLO and VOC labels.

Neither format records that a tree of label files is one set, or which images were labelled. Without the index a
subfolder named test/ would be taken for a split, and an image that `predict` never saw for background.
"""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from detector.datasets.locate import files_in
from detector.datasets.parsing import read_json
from detector.datasets.readers.entries import record_errors
from detector.datasets.readers.source import IMAGE_FOLDER, Reading

INDEX_NAME = "detector.index"
CLASS_LIST = "classes.txt"
SUFFIXES = {"YOLO": ".txt", "Pascal VOC": ".xml"}


class LabelIndex(NamedTuple):
    format: str
    classes: Sequence[str]
    images: Sequence[str]  # their paths within the image folder
    image_folder: object
    settings: dict[str, Any]  # those of a data.yaml that describe keypoints


def label_name(image: str, format: str) -> str:
    """Return the path of an image's label file within the label folder."""
    return str(PurePosixPath(image).with_suffix(SUFFIXES[format]))


def read_index(folder: Path) -> LabelIndex | None:
    """Read the folder's index, if it has one."""
    path = folder / INDEX_NAME
    if not path.is_file():
        return None
    content = read_json(path, None)
    with record_errors(path):
        if content["format"] not in SUFFIXES:
            raise ValueError(f"its format is {content['format']!r}")
        classes, images = (list(map(str, content[key])) for key in ("classes", "images"))
        settings = {key: value for key, value in content.items() if key.startswith(("kpt_", "flip_"))}
        return LabelIndex(content["format"], classes, images, content.get(IMAGE_FOLDER), settings)


def labelled_images(folder: Path, index: LabelIndex, reading: Reading) -> dict[Path, str]:
    """Map each label file under the folder to its image's name. One that was added later names it by its own."""
    images = {}
    for image in index.images:
        if (file := folder / label_name(image, index.format)).is_file():
            images[file] = image
        else:
            reading.problems.add("images whose label file was removed, left out", image)
    for file in files_in(folder, (SUFFIXES[index.format],), recursive=True):
        if file.name != CLASS_LIST:  # labelImg saves one in every folder
            images.setdefault(file, file.relative_to(folder).with_suffix("").as_posix())
    return images
