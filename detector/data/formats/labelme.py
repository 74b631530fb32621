"""LabelMe: one JSON file of shapes per image."""

import math
from pathlib import Path

from detector.data.formats.entries import (
    OUTLINE_NOTE,
    Entry,
    Instance,
    box_around,
    class_name,
    from_entries,
    record_errors,
)
from detector.data.formats.locate import files_in
from detector.data.formats.parsing import read_json, to_number
from detector.data.formats.sniff import files_holding
from detector.data.formats.source import Parsed, Reading, Source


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
    outlines: dict[tuple[str, str], list] = {}
    for index, shape in enumerate(content["shapes"] or []):
        kind, points = shape.get("shape_type") or "polygon", shape["points"]
        if kind in ("point", "points", "line", "linestrip"):
            reading.problems.add("points and lines, which have no box, left out", file.name)
            continue
        if kind != "rectangle":
            reading.problems.add(OUTLINE_NOTE, file.name)
        if kind == "circle":
            (x, y), rim = ([to_number(value) for value in point] for point in points)
            radius = math.dist((x, y), rim)
            points = [(x - radius, y - radius), (x + radius, y + radius)]
        # Polygons of one class and group are the visible pieces of one object.
        is_piece = kind == "polygon" and shape.get("group_id") is not None
        owner = f"group {shape['group_id']}" if is_piece else f"shape {index}"
        outlines.setdefault((class_name(shape["label"]), owner), []).extend(points)
    size = [to_number(content.get(side) or 0) for side in ("imageHeight", "imageWidth")]
    objects = [Instance(label, box_around(points)) for (label, _), points in outlines.items()]
    return Entry(file.stem, size, objects, other_name=str(content.get("imagePath") or ""))
