"""VGG Image Annotator 1 and 2: a project, or its export as JSON or CSV. Regions have attributes, and no class."""

import json
import math
import re
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from detector.datasets.parsing import check_json_nesting, first_bytes, read_json, to_number
from detector.datasets.problems import some
from detector.datasets.readers.drawings import from_drawings, line_shape, points_shape
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    class_name,
    ellipse_object,
    numbers_at,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.table import find_table
from detector.datasets.segmentations import polygon
from detector.errors import UserError

# Attributes that may hold the class, the likeliest first.
_CLASS_ATTRIBUTES = ("class", "classes", "label", "labels", "category", "type", "species", "object", "objects", "name")
_DEFAULTS = (["not_defined"], ["undefined"], ["unknown"])  # of the attributes in VIA's sample project
_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")


class _Region(NamedTuple):
    image: str
    shape: Instance  # as yet without a name
    attributes: dict[str, list[str]]  # the values of those that are filled in; a checkbox may have several


def read_via(source: Source, reading: Reading) -> Parsed:
    is_json = first_bytes(source.path).startswith((b"{", b"["))
    records = (_json_records if is_json else _csv_records)(source.path, reading.config.encoding)
    regions = []
    for image, where, shape, attributes in records:
        with record_errors(where):
            if shape:
                regions.append(_Region(image, _unnamed_shape(shape, image, reading), _filled_in(attributes or {})))

    attributes = _class_attributes([region for region in regions if not region.shape.unread], source.path, reading)
    entries = {record.image: Entry(record.image) for record in records}
    for image, shape, filled in regions:
        names = [name for key in attributes for name in filled.get(key, [])] if attributes else ["object"]
        name = names[0] if len(names) == 1 else ""
        points = [point._replace(name=name) for point in shape.keypoints if name]
        entries[image].objects.append(shape._replace(name=name, keypoints=points))
    if attributes and not any(one.name for entry in entries.values() for one in entry.objects):
        image, _, filled = next(region for region in regions if attributes[0] in region.attributes)
        fault = f"has the values {some(filled[attributes[0]])} for '{attributes[0]}', which is read as its class"
        raise UserError(f"{source.path}: a region of {image} {fault}.\nSet data.class_attribute to another, or none.")
    return from_drawings(source, list(entries.values()), reading)


class _Record(NamedTuple):
    """A region as the file has it. One without a shape only lists its image."""

    image: str
    where: str
    shape: Any = None
    attributes: Any = None


def _json_records(path: Path, encoding: str | None) -> list[_Record]:
    content = read_json(path, encoding)
    if isinstance(content, dict):
        content = content.get("_via_img_metadata", content)  # a project, or an export
    records = []
    for number, image in enumerate(_items(content), 1):
        where = f"{path}: image {number}"
        with record_errors(where):
            name = str(image["filename"])
            records.append(_Record(name, where))
            for region in filter(None, _items(image["regions"])):
                records.append(_Record(name, where, region["shape_attributes"], region.get("region_attributes")))
    return records


def _items(values: Any) -> list[Any]:
    """List the values of a list or a dict. VIA 1 numbers its regions in a dict."""
    return list(values.values()) if isinstance(values, dict) else list(values or [])


def _csv_records(path: Path, encoding: str | None) -> list[_Record]:
    table = find_table(path, encoding, lambda header, _: header if set(_COLUMNS) <= set(header) else None)
    if table is None:
        raise UserError(f"{path} looks like VIA's CSV, but has no columns filename and region_attributes.")
    records = []
    for number, cells in table.rows:
        where = f"{path}, line {number}"
        with record_errors(where):
            row = dict(zip(table.header, cells))
            name, shape, attributes = (row.get(column, "") for column in _COLUMNS)
            if not (name and shape):
                raise ValueError("it needs a filename and region_shape_attributes")
            records.append(_Record(name, where, _json_cell(shape, where), _json_cell(attributes, where)))
    return records


def _json_cell(cell: str, where: str) -> Any:
    check_json_nesting(cell.encode(), where)
    try:
        return json.loads(cell or "{}")
    except ValueError as error:
        raise ValueError(f"the cell {reprlib.repr(cell)} is not JSON") from error


def _unnamed_shape(shape: dict[str, Any], image: str, reading: Reading) -> Instance:
    kind = shape["name"]
    if kind == "rect":
        return Instance("", numbers_at(shape, "x", "y", "width", "height"))
    if kind == "point":
        return points_shape("", [numbers_at(shape, "cx", "cy")])
    if kind in ("polygon", "polyline"):
        if len(shape["all_points_x"]) != len(shape["all_points_y"]):
            raise ValueError(f"a {kind}'s all_points_x and all_points_y differ in length")
        points = list(zip(shape["all_points_x"], shape["all_points_y"]))
        one = polygon_object("", polygon(points)) if kind == "polygon" else line_shape("", points)
        if one.outline:
            reading.note_outline(image)
        return one
    reading.note_outline(image)
    if kind not in ("circle", "ellipse"):
        raise ValueError(f"{kind!r} is not a known shape")
    x, y, rx, ry = numbers_at(shape, "cx", "cy", *(("r", "r") if kind == "circle" else ("rx", "ry")))
    degrees = math.degrees(to_number(shape.get("theta") or 0))
    return ellipse_object("", x, y, rx, ry, degrees)


def _filled_in(attributes: dict[str, Any]) -> dict[str, list[str]]:
    filled = {}
    for key, value in attributes.items():
        chosen = [option for option, ticked in value.items() if ticked] if isinstance(value, dict) else [value]
        if names := [name for name in map(class_name, chosen) if name.strip()]:
            filled[key] = names
    return filled


def _class_attributes(regions: list[_Region], path: Path, reading: Reading) -> list[str]:
    """Choose the attribute that names the class, or several if no region has two. None means one class."""
    values: dict[str, list[list[str]]] = {}
    for region in regions:
        for key, own in region.attributes.items():
            values.setdefault(key, []).append(own)
    if wanted := reading.config.class_attribute:
        if wanted not in (*values, "none"):
            raise UserError(
                f"data.class_attribute: the regions of {path} have {some([*values]) or 'none'}, not {wanted}."
            )
        return [wanted] if wanted in values else []
    if wanted == "" and values:  # a run of format 3 or earlier took a usual name, or else the most often filled in
        common = [key for key in values if 2 * len(values[key]) > len(regions)] or [*values]
        usual = [key for name in _CLASS_ATTRIBUTES for key in common if key.strip().lower() == name]
        return usual[:1] or [max(sorted(common), key=lambda key: len(values[key]))]

    values = {key: own for key, own in values.items() if not all(one in _DEFAULTS for one in own)}
    ranks = {key: _rank(key) for key in values}
    likely = [key for key in values if ranks[key] < _CLASS_ATTRIBUTES.index("name") or _may_be_classes(values[key])]
    common = [key for key in likely if 2 * len(values[key]) > len(regions)]
    usual = sorted((key for key in common or likely if ranks[key] < len(_CLASS_ATTRIBUTES)), key=ranks.__getitem__)
    filled = Counter(len(region.attributes.keys() & likely) for region in regions)
    if filled[1] > filled[0] and max(filled) == 1 and len(usual) != 1:
        chosen = likely
    elif usual or len(common) == 1:
        chosen = (usual or common)[:1]
    elif common or 2 * filled[0] < len(regions):
        raise UserError(
            f"{path}: the class of its regions could be any of the attributes {some(common or likely)}.\n"
            "Set data.class_attribute to one of them, or to none for a single class."
        )
    else:
        chosen = []
    if regions and not chosen:
        kind = "files whose regions have no attribute like a class, read as the one class 'object'"
        reading.problems.add(kind + " (data.class_attribute names one)" * bool(values), path.name)
    elif others := sorted(values.keys() - chosen):
        kind = f"of which '{some(chosen)}' is the class and not {some(others)} (data.class_attribute chooses)"
        reading.problems.add(f"files with several attributes, {kind}", path.name)
    return chosen


def _rank(key: str) -> int:
    """Return how usual a name for the class this is, from 0. `class_name` is as usual as `class`."""
    words = re.sub(r"[ _-]?name$|^(object|region)[ _-]?(?=[ctl])", "", key.strip().lower()) or "name"
    return _CLASS_ATTRIBUTES.index(words) if words in _CLASS_ATTRIBUTES else len(_CLASS_ATTRIBUTES)


def _may_be_classes(values: list[list[str]]) -> bool:
    """Tell an attribute's values from flags, from ticks of several boxes, and from ids or free text."""
    distinct = {own[0].strip().lower() for own in values}
    is_text = len(values) >= 8 and len(distinct) > 0.75 * len(values)
    return not (
        distinct <= {"yes", "no", "true", "false"} or is_text or 2 * sum(len(own) > 1 for own in values) > len(values)
    )
