"""Labelbox's NDJSON: a line for each image, with the labels that each project gave it."""

from typing import Any

from detector.datasets.parsing import read_json_lines, to_number
from detector.datasets.readers.drawings import from_drawings, line_shape, points_shape
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    class_name,
    numbers_at,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import polygon
from detector.errors import UserError


def read_labelbox(source: Source, reading: Reading) -> Parsed:
    entries = []
    for number, record in read_json_lines(source.path, reading.config.encoding):
        where = f"{source.path}, line {number}"
        with record_errors(where):
            entry, labels = _bare_entry(record), _submitted_labels(record)
            if not labels:
                reading.problems.add("images that were skipped or never labelled, left out", entry.image)
                continue
            if len(labels) > 1:
                reading.problems.add("images that were labelled more than once, read from the last time", entry.image)
            if labels[-1]["annotations"].get("frames"):
                raise UserError(f"{where} holds Labelbox's labels of a video, which are not read.")
            entry.objects = _objects(labels[-1]["annotations"]["objects"] or [], entry.image, reading)
        entries.append(entry)
    if not entries:
        raise UserError(f"{source.path} is a Labelbox export without labels.\nExport the project with its labels.")
    return from_drawings(source, entries, reading)


def _bare_entry(record: dict[str, Any]) -> Entry:
    """Read the image's names and size. An upload's external_id is its file's name."""
    row, media = record["data_row"], record.get("media_attributes") or {}
    address = str(row.get("row_data") or "").partition("?")[0]
    name = row.get("external_id") or row.get("global_key") or address or row["id"]
    size = [to_number(media.get(side) or 0) for side in ("height", "width")]
    return Entry(str(name), size, other_name=address)


def _submitted_labels(record: dict[str, Any]) -> list[dict[str, Any]]:
    """List the labels that were not skipped, the oldest first. A label is one person's work on the image."""
    labels = [label for project in (record.get("projects") or {}).values() for label in project.get("labels") or []]
    labels = [label for label in labels if not (label.get("performance_details") or {}).get("skipped")]
    return sorted(labels, key=lambda label: str((label.get("label_details") or {}).get("created_at", "")))


def _objects(items: list[dict[str, Any]], image: str, reading: Reading) -> list[Instance]:
    objects = []
    for item in items:
        if "bounding_box" in item or item.get("annotation_kind") == "ImageBoundingBox":
            box = numbers_at(item["bounding_box"], "left", "top", "width", "height")
            objects.append(Instance(class_name(item["name"]), box))
        elif "polygon" in item:
            reading.note_outline(image)
            parts = polygon((point["x"], point["y"]) for point in item["polygon"])
            objects.append(polygon_object(class_name(item["name"]), parts))
        elif "line" in item:
            objects.append(line_shape(class_name(item["name"]), [(point["x"], point["y"]) for point in item["line"]]))
        elif "point" in item:
            objects.append(points_shape(class_name(item["name"]), [numbers_at(item["point"], "x", "y")]))
        else:
            kind = "masks, which the export only links to" if "mask" in item else "shapes that have no box"
            objects.append(Instance(class_name(item.get("name")), (), unread=kind))
    return objects
