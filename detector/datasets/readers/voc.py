"""Pascal VOC: one XML file per image. Corners are taken as written, so a box is xmax - xmin wide."""

import math
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from detector.datasets.locate import FileFinder, files_in, folders_at, split_of
from detector.datasets.objects import best_overlaps
from detector.datasets.parsing import read_xml, to_number
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    box_object,
    from_entries,
    rotation_degrees,
)
from detector.datasets.readers.label_index import labelled_images, read_index
from detector.datasets.readers.mask_background import object_masks
from detector.datasets.readers.mask_files import read_mask_file
from detector.datasets.readers.rectangles import Box
from detector.datasets.readers.sniff import files_holding, format_of
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.split_lists import listed_files
from detector.errors import UserError

_MIN_IOU = 0.25  # of a region's box with its object's. Boxes often include hidden parts


def read_voc(source: Source, reading: Reading) -> Parsed:
    """Read a folder of XML, one XML file or a split list."""
    path = source.path
    if path.is_dir() and (index := read_index(path)):
        images = labelled_images(path, index, reading)
        reading.files_read.update(images)
        # The image's own name is known, so <filename> need not be tried.
        entries = [replace(_entry(file, path, reading), image=image, other_name="") for file, image in images.items()]
        folders = reading.with_recorded(path, index.image_folder)
        return from_entries(source, entries, reading, index.classes)._replace(likely_folders=folders)
    if path.is_dir():
        folder, files = path, xml_files(path)
    elif path.suffix.lower() == ".xml" or format_of(path):
        folder, files = path.parent, [path]
    else:
        folder = label_folder(path)
        files = listed_files(path, folder, ".xml", reading)
    reading.files_read.update(files)
    entries = [_entry(file, folder, reading) for file in files]
    if reading.keeps_outlines:
        _add_segmentation_objects(entries, folder, reading)
    return from_entries(source, entries, reading)


def xml_files(folder: Path) -> list[Path]:
    """List a folder's XML files. Annotations/ and labels/ may keep them in subfolders that are no other splits."""
    files = files_in(folder, (".xml",), recursive=folder.name.lower() in ("annotations", "labels"))
    files = [file for file in files if file.parent == folder or not split_of(str(file.parent.relative_to(folder)))]
    return files or files_holding(folder, "Pascal VOC")


def label_folder(split_list: Path) -> Path:
    """Find the folder of XML files that a split list picks from."""
    folders = (home for parent in split_list.parents[:3] for home in folders_at(parent, ["Annotations"]))
    return next(folders, split_list.parent)


def _entry(file: Path, folder: Path, reading: Reading) -> Entry:
    root = read_xml(file, reading.config.encoding)
    if root.tag != "annotation":
        raise UserError(f"{file} is not a Pascal VOC annotation: it starts with <{root.tag}>, not <annotation>.")
    name = str(file.relative_to(folder).with_suffix("")) if folder in file.parents else file.stem
    size = [_number(root, f"size/{side}", str(file), default="0") for side in ("height", "width")]
    entry = Entry(name, size, other_name=_text(root, "filename"))
    # Direct children only: a person's <part> has a name and a box too.
    for number, item in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        where = f"{file}: object {number}"
        if not _text(item, "name"):
            raise UserError(f"{where} has no <name>, so its class is unknown.")
        if _text(item, "difficult").lower() in ("1", "true"):
            reading.problems.add("objects marked difficult, trained on and scored like the rest", file.name)
        entry.objects.append(_object(item, where, reading))
    return entry


def _object(item: Element, where: str, reading: Reading) -> Instance:
    name, has_upright = _text(item, "name"), item.find("bndbox") is not None
    if item.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, angle = (
            _number(item, f"robndbox/{tag}", where) for tag in ("cx", "cy", "w", "h", "angle")
        )
        one = box_object(name, (x - width / 2, y - height / 2, width, height), math.degrees(angle), where, reading)
        return one._replace(box=_box(item, where)) if has_upright else one
    angles = [_text(entry, "value") for entry in item.iter("attribute") if _text(entry, "name") == "rotation"]
    degrees = rotation_degrees(angles[0], where, reading.problems) if angles else 0
    return box_object(name, _box(item, where), degrees, where, reading)


def _box(item: Element, where: str) -> Box:
    x0, y0, x1, y1 = (_number(item, f"bndbox/{tag}", where) for tag in ("xmin", "ymin", "xmax", "ymax"))
    return x0, y0, x1 - x0, y1 - y0


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: Element, tag: str, where: str, default: str = "") -> float:
    text = _text(element, tag) or default
    if not text:
        raise UserError(f"{where} has no <{tag}>.")
    try:
        return to_number(text)
    except ValueError as error:
        raise UserError(f"{where} has a bad <{tag}>: {error}.") from error


def _add_segmentation_objects(entries: list[Entry], label_folder: Path, reading: Reading) -> None:
    """Give the objects their masks, if SegmentationObject/ has a PNG with a value for each."""
    homes = (label_folder, label_folder.parent)
    folder = next((found for home in homes for found in folders_at(home, ["SegmentationObject"])), None)
    finder = FileFinder((".png",))
    for entry in entries:
        if folder and (file := finder.find(folder, f"{entry.image}.png")):
            reading.files_read.add(Path(file))
            try:
                _add_masks(entry, Path(file), reading)
            except UserError as error:
                reading.mask_problems.add("mask files that cannot be read, whose objects keep only their box", error)


def _add_masks(entry: Entry, file: Path, reading: Reading) -> None:
    """Pair regions with objects by their boxes, the best first, since tools do not all keep the objects' order."""
    masks = object_masks(read_mask_file(file, reading))
    regions, boxes = masks.boxes().astype(np.float64), np.array([one.box for one in entry.objects]).reshape(-1, 4)
    regions[:, 2:] -= regions[:, :2]
    unpaired, rows, free = dict(enumerate(masks.rle())), np.arange(len(regions)), np.arange(len(boxes))
    while len(rows):  # each round pairs those that are each other's best
        best = best_overlaps(regions[rows], boxes[free], _MIN_IOU)
        rows, wanted = rows[best >= 0], free[best[best >= 0]]
        mutual = best_overlaps(boxes[wanted], regions[rows], _MIN_IOU) == np.arange(len(rows))
        for region, index in zip(rows[mutual], wanted[mutual]):
            entry.objects[index] = entry.objects[index]._replace(outline=unpaired.pop(region))
        rows, free = rows[~mutual & mutual.any()], np.setdiff1d(free, wanted[mutual])
    if unpaired:
        kind = "regions in SegmentationObject that fit no object's box, left out"
        reading.mask_problems.add(kind, "{} of {}x{}".format(file, *masks.size[::-1]), len(unpaired))
