"""VGG Image Annotator 1 and 2: a project, or its export as JSON or CSV. Regions have attributes, and no class."""

import json
import math
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from detector.datasets.parsing import check_json_nesting, first_bytes, read_json, to_number
from detector.datasets.problems import Problems, some
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    class_name,
    ellipse_object,
    from_entries,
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
            if shape and (one := _unnamed_object(shape, image, reading)):
                regions.append(_Region(image, one, _filled_in(attributes or {})))

    attribute = _class_attribute(regions, source.path, reading.problems)
    entries = {record.image: Entry(record.image) for record in records}
    for region in regions:
        names = region.attributes.get(attribute, []) if attribute is not None else ["object"]
        if len(names) != 1:
            fault = f"the values {some(names)}" if names else "no value"
            raise UserError(
                f"{source.path}: a region of {region.image} has {fault} for '{attribute}', which is read as its class."
            )
        entries[region.image].objects.append(region.shape._replace(name=names[0]))
    return from_entries(source, list(entries.values()), reading)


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


def _unnamed_object(shape: dict[str, Any], image: str, reading: Reading) -> Instance | None:
    kind = shape["name"]
    if kind == "rect":
        return Instance("", numbers_at(shape, "x", "y", "width", "height"))
    if kind in ("point", "polyline"):
        reading.problems.add("points and lines, which have no box, left out", image)
        return None
    reading.note_outline(image)
    if kind == "polygon":
        if len(shape["all_points_x"]) != len(shape["all_points_y"]):
            raise ValueError("a polygon's all_points_x and all_points_y differ in length")
        return polygon_object("", polygon(zip(shape["all_points_x"], shape["all_points_y"])))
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


def _class_attribute(regions: list[_Region], path: Path, problems: Problems) -> str | None:
    """Choose the attribute that names the class: of those that most regions have, one with a usual name."""
    counts = Counter(key for region in regions for key in region.attributes)
    if not counts:
        if regions:
            problems.add("files whose regions have no attributes, read as the one class 'object'", path.name)
        return None
    common = [key for key, count in counts.items() if 2 * count > len(regions)] or list(counts)
    usual = [key for name in _CLASS_ATTRIBUTES for key in common if key.strip().lower() == name]
    chosen = usual[0] if usual else max(sorted(common), key=counts.__getitem__)
    if others := sorted(set(counts) - {chosen}):
        problems.add(
            f"files with several attributes, of which '{chosen}' is the class and not {some(others)}", path.name
        )
    return chosen
