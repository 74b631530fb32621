"""LabelMe: one JSON file of shapes per image."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from detector.datasets.locate import files_in
from detector.datasets.parsing import read_json, to_number
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    box_around,
    class_name,
    ellipse_object,
    from_entries,
    joined_pieces,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.sniff import files_holding
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import BROKEN_NOTE, patch, polygon


def read_labelme(source: Source, reading: Reading) -> Parsed:
    entries = []
    for file in label_files(source.path):
        content = read_json(file, reading.config.encoding)
        if isinstance(content, dict) and "shapes" in content:
            reading.files_read.add(file)
            with record_errors(file):
                entries.append(_entry(file, content, reading))
    return from_entries(source, entries, reading)


def label_files(folder: Path) -> list[Path]:
    """List the folder's JSON files, or else the LabelMe files that were saved with another suffix."""
    return files_in(folder, (".json",)) or files_holding(folder, "LabelMe")


def _entry(file: Path, content: dict, reading: Reading) -> Entry:
    objects: dict[object, list[Instance]] = {}
    for index, shape in enumerate(content["shapes"] or []):
        kind = shape.get("shape_type") or "polygon"
        if kind in ("point", "points", "line", "linestrip"):
            reading.problems.add("points and lines, which have no box, left out", file.name)
            continue
        if kind != "rectangle":
            reading.note_outline(file.name)
        one = _object(kind, shape, file, reading)
        # Polygons of one class and group are the visible pieces of one object.
        is_piece = kind == "polygon" and shape.get("group_id") is not None
        key = (one.name, str(shape["group_id"])) if is_piece else index
        objects.setdefault(key, []).append(one)
    size = [to_number(content.get(side) or 0) for side in ("imageHeight", "imageWidth")]
    joined = list(map(joined_pieces, objects.values()))
    return Entry(file.stem, size, joined, other_name=str(content.get("imagePath") or ""))


def _object(kind: str, shape: dict, file: Path, reading: Reading) -> Instance:
    label, points = class_name(shape["label"]), shape["points"]
    if kind == "polygon":
        return polygon_object(label, polygon(points))
    if kind == "circle":
        (x, y), rim = ([to_number(value) for value in point] for point in points)
        radius = math.dist((x, y), rim)
        return ellipse_object(label, x, y, radius, radius)
    box = box_around(points)
    if kind != "mask" or not reading.keeps_outlines:
        return Instance(label, box)
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape.get("mask") or "")), formats=["PNG"]) as picture:
            bitmap = np.asarray(picture.convert("L")) > 0
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        reading.mask_problems.add(BROKEN_NOTE, f"{file.name}, a {label}: its mask is no PNG in base64")
        return Instance(label, box)
    # The points are the mask's first and last pixel, so their box is one pixel short of it.
    left, top = int(box[0]), int(box[1])
    return Instance(label, (left, top, *bitmap.shape[::-1]) if reading.masks else box, outline=patch(bitmap, left, top))
