"""Recognising the format of a file or an export's folder, and finding the export's splits."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from detector.data.formats.locate import SPLIT_NAMES, TRAIN_WORD, FileFinder, files_in, folders_in, split_of
from detector.data.formats.parsing import read_text
from detector.data.formats.yolo import CLASS_LISTS, has_split
from detector.data.images import IMAGE_SUFFIXES
from detector.data.problems import some
from detector.errors import UserError

_YAML = (".yaml", ".yml")


class Source(NamedTuple):
    format: Literal["coco", "voc", "yolo"]
    path: Path
    folder: Path | None = None  # a YOLO split that was named by its folder, in place of the YAML file's entry


def find_source(path: Path, split: str) -> Source:
    """What `data.<split>=path` means."""
    if not path.exists():
        raise UserError(f"data.{split}: {path} does not exist.\nName an annotation file or an export's folder.")
    source = _in_folder(path, split) if path.is_dir() else _by_suffix(path)
    if source is None:
        fault = f"holds no annotations for {split}" if path.is_dir() else "is not in a known format"
        raise UserError(
            f"data.{split}: {path} {fault}.\n"
            "Name a COCO .json file, a YOLO data.yaml, or a Pascal VOC folder of .xml files or split list (.txt)."
        )
    return source


def find_own_validation(train: Source) -> Source | None:
    """The validation split that came with a training split."""
    if train.format == "yolo" and train.folder is None:
        if has_split(train.path, "val"):
            return train
        homes = (train.path.parent, train.path.parent / "images")
        folders = [child for home in homes for child in folders_in(home) if split_of(child.name) == "val"]
        return train._replace(folder=folders[0]) if folders else None
    path = train.folder or train.path
    for twin in validation_twins(path) + (
        validation_twins(path.parent) if split_of(path.parent.name) == "train" else []
    ):
        if source := _in_folder(twin, "val") if twin.is_dir() else _by_suffix(twin):
            return source
    return None


def validation_twins(path: Path) -> list[Path]:
    """Existing paths that say val where the last few parts of `path` say train."""
    parts = path.parts
    twins = []
    for depth in range(1, min(4, len(parts))):
        for name in SPLIT_NAMES["val"]:
            for spelling in (name, name.title(), name.upper()):
                ending = tuple(TRAIN_WORD.sub(spelling, part) for part in parts[-depth:])
                if ending != parts[-depth:] and (twin := Path(*parts[:-depth], *ending)).exists():
                    twins.append(twin)
    return twins


def _by_suffix(path: Path) -> Source | None:
    suffix = path.suffix.lower()
    if suffix in _YAML:
        return Source("yolo", path)
    if suffix in (".xml", ".txt"):
        return Source("voc", path)
    return Source("coco", path) if suffix == ".json" else None


def _in_folder(folder: Path, split: str, depth: int = 0) -> Source | None:
    finder = FileFinder(())
    if settings := _yolo_settings(folder):
        return Source("yolo", settings)
    for home in (finder.folder(folder, "ImageSets/Main"), finder.folder(folder, "ImageSets")):
        for name in (*SPLIT_NAMES[split], "trainval" if split == "train" else "test"):
            if home and (home / f"{name}.txt").is_file():
                return Source("voc", home / f"{name}.txt")

    homes = [folder, *filter(None, [finder.folder(folder, "annotations")])]
    jsons = [file for home in homes for file in files_in(home, (".json",))]
    jsons = [file for file in jsons if file.name.startswith("instances")] or jsons  # COCO's captions lie beside them
    if named := [file for file in jsons if split_of(file.stem) == split]:
        return _only(named, split)
    homes += filter(None, [finder.folder(folder, "images")])
    for child in (child for home in homes for child in folders_in(home) if split_of(child.name) == split):
        if depth < 2 and (source := _in_folder(child, split, depth + 1)):
            return source

    # The folder is not divided into splits, so it is one.
    for home in homes:
        if files_in(home, (".xml",)):
            return Source("voc", home)
    if source := _yolo_folder(folder):
        return source
    if jsons := [file for file in jsons if split_of(file.stem) != "train"]:
        return _only(jsons, split)
    children = [child for child in folders_in(folder) if split_of(child.name) != "train"]
    return _in_folder(children[0], split, depth + 1) if len(children) == 1 and depth < 2 else None


def _yolo_settings(folder: Path) -> Path | None:
    files = sorted(files_in(folder, _YAML), key=lambda file: file.stem not in ("data", "dataset"))
    for file in files:
        if file.stem in ("data", "dataset") or re.search(r"^names\s*:", read_text(file), re.MULTILINE):
            return file
    return None


def _yolo_folder(folder: Path) -> Source | None:
    """Images with YOLO labels, whose class names lie among them or up to two folders above."""
    homes = [folder, folder / "labels", *folder.absolute().parents[:2]]
    if (folder / "images").is_dir() or files_in(folder, IMAGE_SUFFIXES):
        own_json = any(file.name != "notes.json" for file in files_in(folder, (".json",)))  # Label Studio adds notes
        for home in [] if own_json or (folder / "annotations").is_dir() else homes:
            for file in (_yolo_settings(home), *(home / name for name in CLASS_LISTS)):
                if file and file.is_file():
                    return Source("yolo", file, folder)
    return None


def _only(files: list[Path], split: str) -> Source:
    if len(files) > 1:
        raise UserError(f"data.{split} could mean any of {some(files)}.\nName the one COCO annotation file to read.")
    return Source("coco", files[0])
