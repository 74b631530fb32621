"""Where exports keep their annotations, their images and their other splits."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from detector.config.data import DataConfig
from detector.data.formats import voc, yolo
from detector.data.formats.cvat import cvat_entries
from detector.data.formats.known import LABEL_SUFFIXES, READERS, format_of
from detector.data.formats.locate import SPLIT_NAMES, SPLIT_WORD, files_in, folders_at, folders_in, split_of
from detector.data.formats.source import Reading, Source
from detector.data.formats.table import SUFFIXES, csv_entries
from detector.data.formats.yolo_settings import class_files, darknet_files_in, is_class_list, split_place, yaml_files_in
from detector.data.problems import some
from detector.errors import UserError


class Layout(NamedTuple):
    holds: str  # a format, or what `_sources` knows besides
    places: tuple[str, ...]  # folders within the export, in any letter case
    named: Literal["split", "stand-in", "any"] = "any"  # what the file or folder's name must speak of
    in_old_runs: bool = True  # False: under data.holdout=seed such a split is passed over, as those runs did


_USUAL = (".", "annotations", "images")
_IMAGE_SETS = ("ImageSets/Main", "ImageSets")

# The first row that a folder fits decides how it is read.
LAYOUTS = (
    Layout("data.yaml", (".",)),
    Layout("obj.data", (".",), in_old_runs=False),  # darknet
    Layout("VOC list", _IMAGE_SETS, "split"),
    Layout("VOC list", _IMAGE_SETS, "stand-in"),
    Layout("other VOC list", _IMAGE_SETS, "split", in_old_runs=False),  # Train.txt; cat_train.txt names every image
    Layout("COCO", (".", "annotations"), "split"),  # annotations/instances_train2017.json
    Layout("folder", _USUAL, "split"),  # train/, which is looked up in this table in turn
    Layout("list", (".",), "split", in_old_runs=False),  # train.txt, beside XML files or YOLO labels
    Layout("Pascal VOC", _USUAL),
    Layout("COCO", _USUAL),
    Layout("YOLO", (".",)),
    Layout("YOLO labels", (".",)),  # apart from the images, which a key names
    Layout("CVAT", _USUAL, "split"),
    Layout("CVAT", _USUAL),
    Layout("CSV", _USUAL, "split"),
    Layout("CSV", _USUAL),
    Layout("LabelMe", _USUAL),
    Layout("Label Studio", _USUAL, "split"),
    Layout("Label Studio", _USUAL),
    Layout("folder", _USUAL, "stand-in"),
    Layout("all folders", (".",)),  # one for each class or batch, or the only one in an unpacked archive
    Layout("unlabelled YOLO", (".",)),
)
IMAGE_FOLDERS = ("{split}", "{split}/images", "images/{split}", "{split}_images", "JPEGImages/{split}")
SHARED_IMAGE_FOLDERS = ("images", "JPEGImages", "img", "imgs", "data", ".", "images/{folder}")

_STAND_INS = {"train": "trainval", "val": "test"}
_DEFAULT_FORMATS = {".json": "COCO", ".xml": "Pascal VOC", ".csv": "CSV", ".tsv": "CSV"}  # their readers name the fault
_WITH_SUBSETS = {"CVAT": cvat_entries, "CSV": csv_entries}
_MAX_DEPTH = 3


def find_sources(path: Path, split: str, config: DataConfig) -> list[Source]:
    """Find the annotations that `data.<split>=path` means."""
    if not path.exists():
        raise UserError(f"data.{split}: {path} does not exist.\nName an annotation file or an export's folder.")
    if sources := _sources_at(path, split, config):
        return sources
    beside = Path(f"{path}.json")  # val.json for the images in val/
    if path.is_dir() and beside.is_file() and (sources := _sources_at(beside, split, config)):
        return sources
    fault = f"holds no annotations for {split}" if path.is_dir() else "is not in a known format"
    for file in files_in(path, LABEL_SUFFIXES, recursive=True) if path.is_dir() else [path]:
        if (format := format_of(file)) and format not in READERS:
            path, fault = file, f"is in the format {format}, which is not read"
            break
        if format == "YOLO" and split == "train":
            fault = f"holds YOLO labels, such as {file}, but their images are neither beside them nor in images/"
    raise UserError(f"data.{split}: {path} {fault}.\nName an unpacked export in one of {', '.join(READERS)}.")


def find_own_split(train: Source, split: str, config: DataConfig) -> list[Source]:
    """Find the val or test split that came with a training split."""
    if train.format == "YOLO" and train.subset:
        place = split_place(train.path, split, config.encoding)
        if place and split == "val":
            return [train._replace(subset=split)]
        folders = [child for home in folders_at(train.path.parent, (".", "images")) for child in folders_in(home)]
        places = [place] if place else [folder for folder in folders if split_of(folder.name) == split]
        return [Source("YOLO", place, settings=train.path) for place in places[:1]]
    if split == "val" and (read_entries := _WITH_SUBSETS.get(train.format)):
        subsets = {split_of(entry.subset) for entry in read_entries(train.path, Reading(config))}
        if "val" in subsets and subsets - {"val", "test"}:
            return [train._replace(subset=split)]
    paths = sibling_splits(train.path, split)
    if split_of(train.path.parent.name) == "train":
        paths += sibling_splits(train.path.parent, split)
    labelled = [path for path in paths if path.suffix.lower() not in SUFFIXES or format_of(path)]
    return next(filter(None, (_sources_at(path, "val", config) for path in labelled)), [])


def sibling_splits(path: Path, split: str) -> list[Path]:
    """List the existing paths that have the split's name in place of "train" in the last three parts of `path`."""
    train = "train(ing)?" if split == "val" else "train(ing|val)?"  # trainval holds val already
    train_word = re.compile(f"(?<![a-z]){train}(?![a-z])", re.IGNORECASE)
    words = [spell(name) for name in SPLIT_NAMES[split] for spell in (str.lower, str.title, str.upper)]
    paths = [start / train_word.sub(word, str(path.relative_to(start))) for start in path.parents[:3] for word in words]
    return [twin for twin in dict.fromkeys(paths) if twin != path and twin.exists()]


def image_folders(annotations: Path) -> list[Path]:
    """List the folders that may hold the images of an annotation file or folder, the likeliest first."""
    annotations = Path(os.path.abspath(annotations))  # noqa: PTH100 (resolve() would follow links)
    home = annotations if annotations.is_dir() else annotations.parent
    splits = []
    for name in (annotations.stem.replace("-dev", ""), home.name):
        if word := SPLIT_WORD.search(name):
            splits += [name, word[0], *SPLIT_NAMES.get(split_of(name) or "", ())]
    places = [folder.format(split=split) for split in splits for folder in IMAGE_FOLDERS]
    places += [folder.format(folder=home.name) for folder in SHARED_IMAGE_FOLDERS]
    found = [folder for start in (home, *home.parents[:2]) for folder in folders_at(start, places)]
    return list(dict.fromkeys([home, *found]))


def _sources_at(path: Path, split: str, config: DataConfig, depth: int = 0, bare: bool = True) -> list[Source]:
    """`bare` allows a folder of images without any label."""
    if not path.is_dir():
        return _file_source(path, split, config)
    if depth > _MAX_DEPTH:
        return []
    layouts = [row for row in LAYOUTS if bare or row.holds != "unlabelled YOLO"]
    layouts = [row for row in layouts if row.in_old_runs or config.holdout != "seed"]
    return next(filter(None, (_sources(path, layout, split, config, depth) for layout in layouts)), [])


def _sources(folder: Path, layout: Layout, split: str, config: DataConfig, depth: int) -> list[Source]:
    """What one row of the table finds in a folder."""
    places = folders_at(folder, layout.places)
    wanted = split if layout.named == "split" else _STAND_INS[split]

    def fits(name: str) -> bool:
        return split_of(name) != "train" if layout.named == "any" else split_of(name) == wanted

    def files(*suffixes: str) -> list[Path]:
        return [file for place in places for file in files_in(place, suffixes)]

    children = (child for place in places for child in folders_in(place) if fits(child.name))
    match layout.holds:
        case "data.yaml":
            return [Source("YOLO", file, split) for file in yaml_files_in(folder, config.encoding)[:1]]
        case "obj.data":
            return [Source("YOLO", file, split) for file in darknet_files_in(folder, config.encoding)[:1]]
        case "VOC list":
            names = SPLIT_NAMES.get(wanted, (wanted,))
            return [Source("Pascal VOC", file) for file in files(".txt") if file.stem in names][:1]
        case "other VOC list":
            return [Source("Pascal VOC", file) for file in files(".txt") if fits(file.stem)][:1]
        case "list":
            return next(filter(None, (_list_source(file, config) for file in files(".txt") if fits(file.stem))), [])
        case "folder":
            return next(filter(None, (_sources_at(child, split, config, depth + 1) for child in children)), [])
        case "all folders":
            folders = list(children)
            folders = [child for child in folders if not split_of(child.name) or len(folders) == 1]
            sources = [found for child in folders for found in _sources_at(child, split, config, depth + 1, bare=False)]
            return sources if len({source.format for source in sources}) == 1 else _at_most_one(sources, split)
        case "Pascal VOC" | "LabelMe":
            for place in places:
                labels = voc.xml_files(place) if layout.holds == "Pascal VOC" else files_in(place, (".json",))
                if layout.holds in map(format_of, labels):
                    return [Source(layout.holds, place)]
            return []
        case "YOLO":
            has_labels = yolo.holds_images(folder) and _has_yolo_labels(folder, config)
            return [Source("YOLO", folder)] if has_labels else []
        case "YOLO labels":
            apart = (config.images or config.val_images) and (folder / "classes.txt").is_file()
            return [Source("YOLO", folder)] if apart and not files(".json", ".xml", *SUFFIXES) else []
        case "unlabelled YOLO":
            return (
                [Source("YOLO", folder)] if yolo.holds_images(folder) and class_files(folder, config.encoding) else []
            )
    found = [file for file in files(".json", ".xml", *SUFFIXES) if format_of(file) == layout.holds]
    found = [file for file in found if file.name.startswith("instances")] or found  # COCO's captions lie beside them
    return _at_most_one([Source(layout.holds, file, split) for file in found if fits(file.stem)], split)


def _file_source(path: Path, split: str, config: DataConfig) -> list[Source]:
    suffix = path.suffix.lower()
    format = format_of(path) or _DEFAULT_FORMATS.get(suffix)
    if suffix in (".yaml", ".yml", ".data"):
        return [Source("YOLO", path, split)]
    if format == "LabelMe":  # one image's labels stand for their folder
        return [Source(format, path.parent)]
    if format == "YOLO" or (is_class_list(path) and not format):
        return [Source("YOLO", yolo.images_of(path.parent), settings=None if format else path)]
    if suffix == ".txt" and not format:
        return _list_source(path, config) or [Source("Pascal VOC", path)]
    return [Source(format, path, split)] if format in READERS else []


def _list_source(path: Path, config: DataConfig) -> list[Source]:
    """A list of images, in the format of the labels that they have."""
    if format_of(path):
        return []
    if any(file for *_, file in voc.find_listed(path, config.encoding)[1]):
        return [Source("Pascal VOC", path)]
    return [Source("YOLO", path)] if _has_yolo_labels(path, config) else []


def _has_yolo_labels(place: Path, config: DataConfig) -> bool:
    labels = yolo.label_files(yolo.images_at(place, [], config.encoding))
    return "YOLO" in map(format_of, filter(None, labels))


def _at_most_one(sources: list[Source], split: str) -> list[Source]:
    if len(sources) > 1:
        several = ", or several as data.train=[A,B]" if split == "train" else ""
        raise UserError(
            f"data.{split} could mean any of {some([source.path for source in sources])}.\nName one{several}."
        )
    return sources
