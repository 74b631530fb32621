"""Where exports keep their annotations, their images and their other splits."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from detector.config.data import DataConfig
from detector.datasets.discover.formats import READERS, refusal
from detector.datasets.locate import SPLIT_NAMES, SPLIT_WORD, files_in, folders_at, folders_in, split_of
from detector.datasets.parsing import first_bytes
from detector.datasets.problems import some
from detector.datasets.readers import createml, dota, kitti, labelme, voc, yolo
from detector.datasets.readers.cvat import cvat_entries
from detector.datasets.readers.edge_impulse import edge_impulse_entries
from detector.datasets.readers.label_index import labelled_images, read_index
from detector.datasets.readers.mask_pairs import LABEL_IMAGES, label_image_sources, split_lists
from detector.datasets.readers.sniff import TABLE_SUFFIXES, TEXT_SUFFIXES, files_holding, format_of
from detector.datasets.readers.source import Reading, Source
from detector.datasets.readers.split_lists import find_listed
from detector.datasets.readers.table import csv_entries
from detector.datasets.readers.yolo_settings import (
    class_files,
    darknet_files_in,
    is_class_list,
    split_place,
    yaml_files_in,
)
from detector.errors import UserError


class Layout(NamedTuple):
    """One way in which a dataset folder may be laid out."""

    holds: str  # a format, or one of the cases of `_match_layout`
    places: tuple[str, ...]  # folders within the export, in any letter case
    named: Literal["split", "fallback", "any"] = "any"  # the split that the file or folder's name must say
    with_seed: bool = True  # False: data.holdout=seed passes over such a split


_USUAL = (".", "annotations", "images")
_IMAGE_SETS = ("ImageSets/Main", "ImageSets")

# The first row that a folder fits decides how it is read.
LAYOUTS = (
    Layout("index", (".",)),  # labels that predict wrote
    Layout("data.yaml", (".",)),
    Layout("obj.data", (".",), with_seed=False),  # darknet
    Layout("split list", _IMAGE_SETS, "split"),
    Layout("split list", _IMAGE_SETS, "fallback"),
    Layout("other split list", _IMAGE_SETS, "split", with_seed=False),  # Train.txt; cat_train.txt names every image
    Layout("COCO", (".", "annotations"), "split"),  # annotations/instances_train2017.json
    Layout("folder", _USUAL, "split"),  # train/, which is looked up in this table in turn
    Layout("list", (".",), "split", with_seed=False),  # train.txt, beside XML files or YOLO labels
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
    Layout("folder", _USUAL, "fallback"),
    Layout("SageMaker", ("manifests/output", "output")),  # a job's folder, whose other manifests are drafts
    Layout("all folders", (".",)),  # one for each class or batch, or the only one in an unpacked archive
    Layout("KITTI", (".", *kitti.LABEL_FOLDERS)),
    Layout("DOTA", (".",)),  # labelTxt/ is found as one of all folders
    Layout("CreateML files", _USUAL),  # one for each image
    Layout("any file", _USUAL, "split"),  # the other formats of one file, and those above under another suffix
    Layout("any file", _USUAL),
    Layout("unlabelled YOLO", (".",)),
)
IMAGE_FOLDERS = ("{split}", "{split}/images", "images/{split}", "{split}_images", "JPEGImages/{split}")
SHARED_IMAGE_FOLDERS = ("images", "JPEGImages", "img", "imgs", "data", ".", "images/{folder}")
KITTI_IMAGE_FOLDERS = ("image_2", "training/image_2")

_FALLBACK_SPLITS = {"train": "trainval", "val": "test"}  # used where an export lacks the split itself
_DEFAULT_FORMATS = {".json": "COCO", ".xml": "Pascal VOC", ".csv": "CSV", ".tsv": "CSV"}  # their readers name the fault
_WITH_SUBSETS = {"CVAT": cvat_entries, "CSV": csv_entries, "Edge Impulse": edge_impulse_entries}
_FILE_PER_IMAGE = ("Pascal VOC", "YOLO", "LabelMe", "KITTI", "DOTA")
# Where subfolders hold one of these and a format that is not among them, the other is read.
_SECOND_CHOICES = ("CreateML", "VIA", "KITTI", "DOTA", "Edge Impulse", "SageMaker", "Labelbox")
# Of several files in one folder. COCO's captions lie beside its instances, and a job's input beside its output.
_MAIN_FILES = ("instances", "info.labels", "output.manifest")
_MAX_DEPTH = 3


def find_sources(path: Path, split: str, config: DataConfig) -> list[Source]:
    """Find the annotations that `data.<split>=path` means."""
    if not path.exists():
        raise UserError(f"data.{split}: {path} does not exist.\nName an annotation file or a dataset folder.")
    if sources := _sources_at(path, split, config):
        return sources
    beside = Path(f"{path}.json")  # val.json for the images in val/
    if path.is_dir() and beside.is_file() and (sources := _sources_at(beside, split, config)):
        return sources
    # Last, since sets in other formats often have pictures of their masks too.
    splits, apart = (split, _FALLBACK_SPLITS[split]), bool(config.images or config.val_images)
    if path.is_dir() and (sources := label_image_sources(path, splits, apart=apart)):
        return sources
    raise refusal(path, split)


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
    if train.format == LABEL_IMAGES:
        if train.subset and any(split_of(file.stem) == split for file in split_lists(train.path)):
            return [train._replace(subset=split)] * (split == "val")
        beside = (label_image_sources(path, (), apart=bool(config.images)) for path in paths)
        return next(filter(None, beside), []) or label_image_sources(train.path, (split,), whole=False)
    labelled = [path for path in paths if path.suffix.lower() not in TABLE_SUFFIXES or format_of(path)]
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
    places += [folder.format(folder=home.name) for folder in SHARED_IMAGE_FOLDERS + KITTI_IMAGE_FOLDERS]
    found = [folder for start in (home, *home.parents[:2]) for folder in folders_at(start, places)]
    return list(dict.fromkeys([home, *found]))


def _sources_at(
    path: Path, split: str, config: DataConfig, depth: int = 0, allow_unlabelled: bool = True
) -> list[Source]:
    """Find the annotations in a file or folder. `allow_unlabelled` accepts images that have only a class list."""
    if not path.is_dir():
        return _file_source(path, split, config)
    if depth > _MAX_DEPTH:
        return []
    if depth > 1 and path.is_symlink():
        files_in(path, (), recursive=True)  # which refuses a maze of links, before each way through it is tried
    layouts = [row for row in LAYOUTS if allow_unlabelled or row.holds != "unlabelled YOLO"]
    layouts = [row for row in layouts if row.with_seed or config.holdout != "seed"]
    return next(filter(None, (_match_layout(path, layout, split, config, depth) for layout in layouts)), [])


def _match_layout(folder: Path, layout: Layout, split: str, config: DataConfig, depth: int) -> list[Source]:
    """Find what one row of `LAYOUTS` describes in a folder."""
    places = folders_at(folder, layout.places)
    wanted = split if layout.named == "split" else _FALLBACK_SPLITS[split]

    def fits(name: str) -> bool:
        return split_of(name) != "train" if layout.named == "any" else split_of(name) == wanted

    def files(*suffixes: str) -> list[Path]:
        return [file for place in places for file in files_in(place, suffixes)]

    children = (child for place in places for child in folders_in(place) if fits(child.name))
    match layout.holds:
        case "index":
            index = read_index(folder)
            return [Source(index.format, folder)] if index and labelled_images(folder, index, Reading(config)) else []
        case "data.yaml":
            return [_yaml_source(file, split, config) for file in yaml_files_in(folder)[:1]]
        case "obj.data":
            return [Source("YOLO", file, split) for file in darknet_files_in(folder, config.encoding)[:1]]
        case "split list":
            names = SPLIT_NAMES.get(wanted, (wanted,))
            return [_split_list(file) for file in files(".txt") if file.stem in names][:1]
        case "other split list":
            return [_split_list(file) for file in files(".txt") if fits(file.stem)][:1]
        case "list":
            return next(filter(None, (_list_source(file, config) for file in files(".txt") if fits(file.stem))), [])
        case "folder":
            return next(filter(None, (_sources_at(child, split, config, depth + 1) for child in children)), [])
        case "all folders":
            folders = list(children)
            folders = [child for child in folders if not split_of(child.name) or len(folders) == 1]
            sources = [
                found
                for child in folders
                for found in _sources_at(child, split, config, depth + 1, allow_unlabelled=False)
            ]
            sources = [source for source in sources if source.format not in _SECOND_CHOICES] or sources
            return sources if len({source.format for source in sources}) == 1 else _at_most_one(sources, split)
        case "Pascal VOC" | "LabelMe":
            for place in places:
                labels = voc.xml_files(place) if layout.holds == "Pascal VOC" else labelme.label_files(place)
                if layout.holds in map(format_of, labels):
                    return [Source(layout.holds, place)]
            return []
        case "KITTI":
            return [Source("KITTI", place) for place in places if kitti.holds_labels(place)][:1]
        case "DOTA":
            return [Source("DOTA", folder)] if dota.holds_labels(folder) else []
        case "CreateML files":
            return [Source("CreateML", place) for place in places if _has_createml_per_image(place, config)][:1]
        case "YOLO":
            has_labels = yolo.holds_images(folder) and _has_yolo_labels(folder, config)
            return [Source("YOLO", folder)] if has_labels else []
        case "YOLO labels":
            apart = (config.images or config.val_images) and (folder / "classes.txt").is_file()
            is_yolo = apart and not files(".json", ".xml", *TABLE_SUFFIXES)
            return [Source("YOLO", folder)] if is_yolo and not label_image_sources(folder, (), apart=True) else []
        case "unlabelled YOLO":
            has_list = yolo.holds_images(folder) and class_files(folder)  # unless that list is of masks
            return [Source("YOLO", folder)] if has_list and not label_image_sources(folder, ()) else []
        case "any file":
            candidates, formats = files(*TEXT_SUFFIXES), set(READERS) - set(_FILE_PER_IMAGE)
        case _:
            candidates, formats = files(".json", ".xml", ".manifest", *TABLE_SUFFIXES), {layout.holds}
    candidates = [file for file in candidates if file.name != "_classes.csv"]  # of masks, where a class may be "box"
    found = [Source(format, file, split) for file in candidates if (format := format_of(file)) and format in formats]
    found = [source for source in found if source.path.name.startswith(_MAIN_FILES)] or found
    return _at_most_one([source for source in found if fits(source.path.stem)], split)


def _file_source(path: Path, split: str, config: DataConfig) -> list[Source]:
    """Find the annotations that one file holds or stands for. Its content decides, and only then its suffix."""
    suffix, format = path.suffix.lower(), format_of(path)
    if suffix in (".yaml", ".yml", ".data") and format not in READERS:
        return [_yaml_source(path, split, config)]
    # One image's labels stand for their folder.
    if format in ("LabelMe", "KITTI", "DOTA"):
        return [Source(format, path.parent)]
    if format == "CreateML" and createml.is_file_of_one_image(path, config.encoding):
        return [Source(format, path.parent)]
    if format == "YOLO" or (is_class_list(path) and not format):
        if (index := read_index(path.parent)) and index.format == "YOLO":
            return [Source("YOLO", path.parent)]
        return [Source("YOLO", yolo.images_of(path.parent), settings=None if format else path)]
    if suffix == ".txt" and not format:
        in_image_sets = any(parent.name.lower() == "imagesets" for parent in path.parents[:2])
        return _list_source(path, config) or ([_split_list(path)] if in_image_sets else [])
    format = format or _DEFAULT_FORMATS.get(suffix)
    return [Source(format, path, split)] if format in READERS else []


def _yaml_source(file: Path, split: str, config: DataConfig) -> Source:
    """Read a data.yaml as YOLO's, unless its images have only DOTA's labels, as in Roboflow's oriented export."""
    place = split_place(file, split, config.encoding)
    labels = place and place.is_dir() and dota.label_folder([place.parent, file.parent], split)
    is_dota = place and labels and not _has_yolo_labels(place, config)
    return Source("DOTA", labels) if labels and is_dota else Source("YOLO", file, split)


def _split_list(path: Path) -> Source:
    """Read a list in ImageSets/ as Pascal VOC's, unless the set has KITTI labels in place of XML files."""
    is_kitti = not files_in(voc.label_folder(path), (".xml",), recursive=True) and kitti.label_folder(path)
    return Source("KITTI" if is_kitti else "Pascal VOC", path)


def _list_source(path: Path, config: DataConfig) -> list[Source]:
    """Take a text file as a list of images, if they have labels, in the format of those labels."""
    if format_of(path) or first_bytes(path).startswith((b"{", b"<")):
        return []

    def names_labels(folder: Path | None, suffix: str) -> bool:
        return bool(folder and any(file for *_, file in find_listed(path, folder, suffix, config.encoding)))

    if names_labels(voc.label_folder(path), ".xml"):
        return [Source("Pascal VOC", path)]
    if _has_yolo_labels(path, config):
        return [Source("YOLO", path)]
    return [Source("KITTI", path)] if names_labels(kitti.label_folder(path), ".txt") else []


def _has_createml_per_image(folder: Path, config: DataConfig) -> bool:
    files = files_holding(folder, "CreateML")
    return bool(files) and any(createml.is_file_of_one_image(file, config.encoding) for file in files[:10])


def _has_yolo_labels(place: Path, config: DataConfig) -> bool:
    labels = yolo.label_files(yolo.images_at(place, [], config.encoding))
    return "YOLO" in map(format_of, filter(None, labels))


def _at_most_one(sources: list[Source], split: str) -> list[Source]:
    if len(sources) > 1:
        paths = some([source.path for source in sources])
        raise UserError(f"data.{split} could mean any of {paths}.\nName one, or several as data.{split}=[A,B].")
    return sources
