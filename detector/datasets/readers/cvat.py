"""CVAT for images: one XML file for a task or a project."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from detector.datasets.parsing import read_xml, to_number
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    box_object,
    ellipse_object,
    from_entries,
    joined_pieces,
    numbers_at,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.rectangles import Box
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import BROKEN_NOTE, Segmentation, patch, polygon
from detector.errors import UserError
from detector.portable.images import MAX_PIXELS


def read_cvat(source: Source, reading: Reading) -> Parsed:
    entries = cvat_entries(source.path, reading)
    # Subsets often number their images alike, so the folder that has the subsets' folders comes first.
    folders = sorted(reading.likely_folders, key=lambda home: not any((home / e.image).is_file() for e in entries[:1]))
    return from_entries(source, entries, reading)._replace(likely_folders=folders)


def cvat_entries(path: Path, reading: Reading) -> list[Entry]:
    """Read the images of all subsets."""
    root = read_xml(path, reading.config.encoding)
    if root.find("track") is not None:
        raise UserError(f"{path} is in the format CVAT for video, which is not read.\nExport it as CVAT for images.")
    entries = []
    for number, image in enumerate(root.findall("image"), 1):
        with record_errors(f"{path}: image {number} ({image.get('name')})"):
            name, subset = image.attrib["name"], image.get("subset", "")
            size = [to_number(image.get(side) or 0) for side in ("height", "width")]
            # A project keeps each subset's images in a folder of its name.
            entry = Entry(f"{subset}/{name}" if subset else name, size, subset=subset)
            entry.objects = _objects(image, name, reading)
        entries.append(entry)
    return entries


def _objects(image: Element, name: str, reading: Reading) -> list[Instance]:
    objects: dict[object, list[Instance]] = {}
    for index, shape in enumerate(image):
        if shape.tag not in ("box", "ellipse", "polygon", "mask"):
            reading.problems.add(f"<{shape.tag}> annotations, which have no box, left out", name)
            continue
        one = _object(shape, name, reading)
        is_piece = reading.masks and shape.tag == "polygon" and shape.get("group_id", "0") != "0"
        key = (one.name, shape.get("group_id")) if is_piece else index
        if key in objects:
            reading.problems.add("polygons of one class and group, joined as the pieces of one object", name)
        objects.setdefault(key, []).append(one)
    return list(map(joined_pieces, objects.values()))


def _object(shape: Element, image: str, reading: Reading) -> Instance:
    label, degrees = shape.attrib["label"], to_number(shape.get("rotation") or 0)
    if shape.tag == "box":
        x0, y0, x1, y1 = numbers_at(shape.attrib, "xtl", "ytl", "xbr", "ybr")
        return box_object(label, (x0, y0, x1 - x0, y1 - y0), degrees, image, reading)
    reading.note_outline(image)
    if shape.tag == "polygon":
        return polygon_object(label, polygon(point.split(",") for point in shape.attrib["points"].split(";")))
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers_at(shape.attrib, "cx", "cy", "rx", "ry")
        return ellipse_object(label, x, y, rx, ry, degrees)
    box = numbers_at(shape.attrib, "left", "top", "width", "height")
    try:
        return Instance(label, box, outline=_brush_mask(shape.get("rle", ""), box) if reading.keeps_outlines else None)
    except ValueError as error:
        reading.mask_problems.add(BROKEN_NOTE, f"{image}, a {label}: {error}")
        return Instance(label, box)


def _brush_mask(rle: str, box: Box) -> Segmentation:
    """Read the lengths of the runs of background and object, which go along the rows of the box."""
    left, top, width, height = map(round, box)
    counts = [int(to_number(count)) for count in rle.split(",")]
    if sum(counts) != width * height or width * height > MAX_PIXELS:
        raise ValueError(f"its rle does not add up to {width}x{height} pixels")
    return patch((np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(height, width), left, top)
