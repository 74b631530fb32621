"""CVAT for images: one XML file for a task or a project."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from detector.datasets.annotations import clean_name
from detector.datasets.parsing import id_key, read_xml, to_number
from detector.datasets.readers.drawings import from_drawings, is_hole, line_shape, points_shape, skeleton_shape
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    Point,
    box_object,
    ellipse_object,
    numbers_at,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.rectangles import Box
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import BROKEN_NOTE, Segmentation, patch, polygon
from detector.errors import UserError
from detector.portable.images import MAX_PIXELS

_AREAS = ("box", "rectangle", "ellipse", "polygon", "mask")


def read_cvat(source: Source, reading: Reading) -> Parsed:
    root = read_xml(source.path, reading.config.encoding)
    entries = _entries(root, source.path, reading)
    # Subsets often number their images alike, so the folder that has the subsets' folders comes first.
    folders = sorted(reading.likely_folders, key=lambda home: not any((home / e.image).is_file() for e in entries[:1]))
    points = [_text(label, "name") for label in root.iterfind("meta//labels/label") if _text(label, "parent")]
    return from_drawings(source, entries, reading, _classes(root), points)._replace(likely_folders=folders)


def cvat_entries(path: Path, reading: Reading) -> list[Entry]:
    """Read the images of all subsets."""
    return _entries(read_xml(path, reading.config.encoding), path, reading)


def _classes(root: Element) -> list[str]:
    """List the declared labels that are for boxes or outlines. One for any shape is, unless it is used otherwise."""
    others = {clean_name(shape.get("label", "")) for shape in root.iterfind("image/*") if shape.tag not in _AREAS}
    labels = [label for label in root.iterfind("meta//labels/label") if not _text(label, "parent")]
    kinds = {_text(label, "name"): _text(label, "type") or "any" for label in labels}
    return [name for name, kind in kinds.items() if kind in _AREAS or (kind == "any" and name not in others)]


def _text(element: Element, tag: str) -> str:
    return clean_name(element.findtext(tag) or "")


def _entries(root: Element, path: Path, reading: Reading) -> list[Entry]:
    if root.find("track") is not None:
        raise UserError(f"{path} is in the format CVAT for video, which is not read.\nExport it as CVAT for images.")
    entries = []
    for number, image in enumerate(root.findall("image"), 1):
        with record_errors(f"{path}: image {number} ({image.get('name')})"):
            name, subset = image.attrib["name"], image.get("subset", "")
            size = [to_number(image.get(side) or 0) for side in ("height", "width")]
            # A project keeps each subset's images in a folder of its name.
            entry = Entry(f"{subset}/{name}" if subset else name, size, subset=subset)
            entry.objects = _shapes(image, name, reading)
        entries.append(entry)
    return entries


def _shapes(image: Element, name: str, reading: Reading) -> list[Instance]:
    needs_masks = reading.keeps_outlines or any(is_hole(shape.get("label", ""), reading) for shape in image)
    shapes = []
    for shape in sorted(image, key=lambda shape: to_number(shape.get("z_order") or 0)):
        if shape.tag == "tag":
            reading.problems.add("<tag> annotations, which have no box, left out", name)
            continue
        one, group = _shape(shape, needs_masks, name, reading), id_key(shape.get("group_id"))
        if shape.tag != "box" and not one.unread:
            reading.note_outline(name)
        shapes.append(one._replace(group=str(group) if group else None))
    return shapes


def _shape(shape: Element, needs_masks: bool, image: str, reading: Reading) -> Instance:
    label, degrees = shape.get("label", ""), to_number(shape.get("rotation") or 0)
    if shape.tag == "box":
        x0, y0, x1, y1 = numbers_at(shape.attrib, "xtl", "ytl", "xbr", "ybr")
        return box_object(label, (x0, y0, x1 - x0, y1 - y0), degrees, image, reading)
    if shape.tag == "polygon":
        return polygon_object(label, polygon(_places(shape)))
    if shape.tag == "polyline":
        return line_shape(label, _places(shape))
    if shape.tag == "points":
        return points_shape(label, _places(shape), 1 if shape.get("occluded") == "1" else 2)
    if shape.tag == "skeleton":
        return skeleton_shape(label, [*map(_skeleton_point, shape.iterfind("points"))])
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers_at(shape.attrib, "cx", "cy", "rx", "ry")
        return ellipse_object(label, x, y, rx, ry, degrees)
    if shape.tag != "mask":
        return Instance(label, (), unread=f"<{shape.tag}> annotations, which have no box")
    box = numbers_at(shape.attrib, "left", "top", "width", "height")
    try:
        return Instance(label, box, outline=_brush_mask(shape.get("rle", ""), box) if needs_masks else None)
    except ValueError as error:
        reading.mask_problems.add(BROKEN_NOTE, f"{image}, a {label}: {error}")
        return Instance(label, box)


def _places(shape: Element) -> list[list[str]]:
    return [point.split(",") for point in shape.attrib["points"].split(";")]


def _skeleton_point(point: Element) -> Point:
    name = clean_name(point.attrib["label"])
    if point.get("outside") == "1":
        return Point(name, 0, 0, 0)
    [(x, y)] = _places(point)
    return Point(name, to_number(x), to_number(y), 1 if point.get("occluded") == "1" else 2)


def _brush_mask(rle: str, box: Box) -> Segmentation:
    """Read the lengths of the runs of background and object, which go along the rows of the box."""
    left, top, width, height = map(round, box)
    counts = [int(to_number(count)) for count in rle.split(",")]
    if sum(counts) != width * height or width * height > MAX_PIXELS:
        raise ValueError(f"its rle does not add up to {width}x{height} pixels")
    return patch((np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(height, width), left, top)
