"""LabelMe: one JSON file of shapes per image."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from detector.datasets.locate import files_in
from detector.datasets.parsing import id_key, read_json, to_number
from detector.datasets.readers.drawings import from_drawings, is_hole, line_shape, points_shape
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    box_around,
    class_name,
    ellipse_object,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.sniff import files_holding
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import BROKEN_NOTE, patch, polygon

_ROTATED = ("oriented_rectangle", "rotation")  # four corners. The latter is X-AnyLabeling's name


def read_labelme(source: Source, reading: Reading) -> Parsed:
    entries = []
    for file in label_files(source.path):
        content = read_json(file, reading.config.encoding)
        if isinstance(content, dict) and "shapes" in content:
            reading.files_read.add(file)
            with record_errors(file):
                entries.append(_entry(file, content, reading))
    return from_drawings(source, entries, reading)


def label_files(folder: Path) -> list[Path]:
    """List the folder's JSON files, or else the LabelMe files that were saved with another suffix."""
    return files_in(folder, (".json",)) or files_holding(folder, "LabelMe")


def _entry(file: Path, content: dict, reading: Reading) -> Entry:
    size = [to_number(content.get(side) or 0) for side in ("imageHeight", "imageWidth")]
    entry, shapes = Entry(file.stem, size, other_name=str(content.get("imagePath") or "")), content["shapes"] or []
    needs_masks = reading.keeps_outlines or any(is_hole(class_name(shape["label"]), reading) for shape in shapes)
    for shape in shapes:
        one, group = _shape(shape, needs_masks, file, reading), class_name(shape.get("group_id"))
        if shape.get("shape_type") in _ROTATED:
            reading.note_rotated(file.name)
        elif not one.unread and shape.get("shape_type") != "rectangle":
            reading.note_outline(file.name)
        entry.objects.append(one._replace(group=str(id_key(group)) if group.strip() else None))
    return entry


def _shape(shape: dict, needs_masks: bool, file: Path, reading: Reading) -> Instance:
    kind, label, points = shape.get("shape_type") or "polygon", class_name(shape["label"]), shape["points"]
    if kind in ("polygon", *_ROTATED):
        return polygon_object(label, polygon(points))
    if kind in ("point", "points"):
        return points_shape(label, points)
    if kind in ("line", "linestrip"):
        return line_shape(label, points)
    if kind == "circle":
        (x, y), rim = ([to_number(value) for value in point] for point in points)
        radius = math.dist((x, y), rim)
        return ellipse_object(label, x, y, radius, radius)
    box = box_around(points)
    if kind != "mask":
        return Instance(label, box)
    left, top = round(box[0]), round(box[1])
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape.get("mask") or "")), formats=["PNG"]) as picture:
            outline = patch(np.asarray(picture.convert("L")) > 0, left, top) if needs_masks else None
            return Instance(label, (left, top, *picture.size), outline=outline)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        reading.mask_problems.add(BROKEN_NOTE, f"{file.name}, a {label}: its mask is no PNG in base64")
        return Instance(label, box)
