"""Where exports keep their annotations, their images and their other splits."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from detector.data.formats import yolo
from detector.data.formats.locate import SPLIT_NAMES, SPLIT_WORD, files_in, folders_at, folders_in, split_of
from detector.data.formats.source import Source
from detector.data.problems import some
from detector.errors import UserError


class Layout(NamedTuple):
    holds: Literal["data.yaml", "list", "COCO", "VOC", "YOLO", "folder"]
    places: tuple[str, ...]  # folders within the export, in any letter case
    named: Literal["split", "stand-in", "any"]  # what the file or folder's name must speak of


# The first row that a folder fits decides how it is read.
LAYOUTS = (
    Layout("data.yaml", (".",), "any"),
    Layout("list", ("ImageSets/Main", "ImageSets"), "split"),
    Layout("list", ("ImageSets/Main", "ImageSets"), "stand-in"),
    Layout("COCO", (".", "annotations"), "split"),  # annotations/instances_train2017.json
    Layout("folder", (".", "annotations", "images"), "split"),  # train/, which is looked up in this table in turn
    Layout("VOC", (".", "annotations", "images"), "any"),
    Layout("COCO", (".", "annotations", "images"), "any"),
    Layout("YOLO", (".",), "any"),
    Layout("folder", (".",), "any"),  # the only folder in an unpacked archive
)
IMAGE_FOLDERS = ("{split}", "{split}/images", "images/{split}", "{split}_images", "JPEGImages/{split}")
SHARED_IMAGE_FOLDERS = ("images", "JPEGImages", "img", "imgs", "data", ".")

_STAND_INS = {"train": "trainval", "val": "test"}
_FORMATS = {".yaml": "YOLO", ".yml": "YOLO", ".xml": "VOC", ".txt": "VOC", ".json": "COCO"}
_TRAIN_WORD = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_MAX_DEPTH = 2


def find_source(path: Path, split: str, encoding: str | None) -> Source:
    """What `data.<split>=path` means."""
    if not path.exists():
        raise UserError(f"data.{split}: {path} does not exist.\nName an annotation file or an export's folder.")
    if source := _source_at(path, split, encoding):
        return source
    fault = f"holds no annotations for {split}" if path.is_dir() else "is not in a known format"
    raise UserError(
        f"data.{split}: {path} {fault}.\n"
        "Name a COCO .json file, a YOLO data.yaml, or a Pascal VOC folder of .xml files or split list (.txt)."
    )


def find_own_validation(train: Source, encoding: str | None) -> Source | None:
    """The validation split that came with a training split."""
    if train.subset:
        if yolo.has_split(train.path, "val", encoding):
            return train._replace(subset="val")
        folders = [child for home in folders_at(train.path.parent, (".", "images")) for child in folders_in(home)]
        return next(
            (Source("YOLO", path, settings=train.path) for path in folders if split_of(path.name) == "val"), None
        )
    twins = validation_twins(train.path)
    if split_of(train.path.parent.name) == "train":
        twins += validation_twins(train.path.parent)
    return next(filter(None, (_source_at(twin, "val", encoding) for twin in twins)), None)


def validation_twins(path: Path) -> list[Path]:
    """Existing paths that say val where the last one, two or three parts of `path` say train."""
    words = [spell(name) for name in SPLIT_NAMES["val"] for spell in (str.lower, str.title, str.upper)]
    twins = [
        start / _TRAIN_WORD.sub(word, str(path.relative_to(start))) for start in path.parents[:3] for word in words
    ]
    return [twin for twin in dict.fromkeys(twins) if twin != path and twin.exists()]


def image_folders(annotations: Path) -> list[Path]:
    """The folders that may hold the images of an annotation file or folder, the likeliest first."""
    annotations = Path(os.path.abspath(annotations))  # noqa: PTH100 (resolve() would follow links)
    home = annotations if annotations.is_dir() else annotations.parent
    splits = []
    for name in (annotations.stem.replace("-dev", ""), home.name):
        if word := SPLIT_WORD.search(name):
            splits += [name, word[0], *SPLIT_NAMES.get(split_of(name) or "", ())]
    places = [*(folder.format(split=split) for split in splits for folder in IMAGE_FOLDERS), *SHARED_IMAGE_FOLDERS]
    found = [folder for start in (home, *home.parents[:2]) for folder in folders_at(start, places)]
    return list(dict.fromkeys([home, *found]))


def _source_at(path: Path, split: str, encoding: str | None, depth: int = 0) -> Source | None:
    if not path.is_dir():
        format = _FORMATS.get(path.suffix.lower())
        return Source(format, path, split if format == "YOLO" else "") if format else None
    for layout in LAYOUTS:
        for place in folders_at(path, layout.places):
            if layout.holds == "VOC" and files_in(place, (".xml",)):
                return Source("VOC", place)
            if layout.holds == "YOLO" and (settings := yolo.class_file(place, encoding)):
                return Source("YOLO", place, settings=settings)
        for candidate in _candidates(path, layout, split, encoding) if depth <= _MAX_DEPTH else []:
            if source := _source_at(candidate, split, encoding, depth + candidate.is_dir()):
                return source
    return None


def _candidates(folder: Path, layout: Layout, split: str, encoding: str | None) -> list[Path]:
    """The files or folders that fit a row of the table."""
    places = folders_at(folder, layout.places)
    wanted = split if layout.named == "split" else _STAND_INS[split]

    def fits(name: str) -> bool:
        return split_of(name) != "train" if layout.named == "any" else split_of(name) == wanted

    match layout.holds:
        case "data.yaml":
            return yolo.settings_in(folder, encoding)
        case "list":
            lists = [file for place in places for file in files_in(place, (".txt",))]
            return [file for file in lists if file.stem in SPLIT_NAMES.get(wanted, (wanted,))]
        case "COCO":
            files = [file for place in places for file in files_in(place, (".json",)) if file.name != "notes.json"]
            files = [file for file in files if file.name.startswith("instances")] or files  # COCO has captions too
            files = [file for file in files if fits(file.stem)]
            if len(files) > 1:
                raise UserError(f"data.{split} could mean any of {some(files)}.\nName the one annotation file to read.")
            return files
        case "folder":
            children = [child for place in places for child in folders_in(place) if fits(child.name)]
            return children if layout.named != "any" or len(children) == 1 else []
    return []
