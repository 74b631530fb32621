"""Label Studio's JSON: a list of tasks, whose regions are in per cent of the image's size."""

import cmath
import math
import re
from typing import Any

from detector.datasets.parsing import read_json, to_number
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    box_object,
    ellipse_object,
    from_entries,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import polygon
from detector.portable.images import IMAGE_SUFFIXES


def read_label_studio(source: Source, reading: Reading) -> Parsed:
    entries = []
    for number, task in enumerate(read_json(source.path, reading.config.encoding), 1):
        with record_errors(f"{source.path}: task {number}"):
            name = _image_name(task["data"])
            done = [work for work in task.get("annotations") or [] if not work.get("was_cancelled")]
            if len(done) > 1:
                reading.problems.add("tasks that were labelled more than once, read from the last time", name)
            if done:
                entries.append(_entry(name, done[-1]["result"], reading))
            else:
                reading.problems.add("tasks that were skipped or never labelled, left out", name)
    return from_entries(source, entries, reading)


def _image_name(data: dict[str, Any]) -> str:
    """Return the image's path within the task's address. Local storage writes /data/local-files/?d=PATH."""
    names = {key: str(value).rpartition("?d=")[2].partition("?")[0] for key, value in data.items()}
    return next((name for name in names.values() if name.lower().endswith(IMAGE_SUFFIXES)), None) or names["image"]


def _entry(name: str, results: list[dict], reading: Reading) -> Entry:
    # An upload gets eight hex digits before its name, which the user's own copy lacks.
    entry = Entry(name, other_name=re.sub(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)", "", name))
    for result in results:
        value = result.get("value", {})
        labels = next((labels for key, labels in value.items() if key.endswith("labels")), None)
        if labels and ("points" in value or "height" in value or "radiusX" in value):
            entry.size = [to_number(result[side]) for side in ("original_height", "original_width")]
            entry.objects.append(_object(str(labels[0]), value, entry, reading))
        else:
            reading.problems.add(f"'{result.get('type')}' results, which are no box with a class, left out", name)
    return entry


def _object(label: str, value: dict[str, Any], entry: Entry, reading: Reading) -> Instance:
    def pixels(x: object, y: object) -> tuple[float, float]:
        return to_number(x) * entry.size[1] / 100, to_number(y) * entry.size[0] / 100

    degrees = to_number(value.get("rotation") or 0)
    if "height" not in value:
        reading.note_outline(entry.image)
    if "points" in value:
        return polygon_object(label, polygon(pixels(*point) for point in value["points"]))
    x, y = pixels(value["x"], value["y"])
    if "radiusX" in value:
        rx, ry = pixels(value["radiusX"], value["radiusY"])
        return ellipse_object(label, x, y, rx, ry, degrees)
    # A rectangle turns clockwise about its top left corner.
    width, height = pixels(value["width"], value["height"])
    half = complex(width, height) / 2
    shift = half * cmath.rect(1, math.radians(degrees)) - half
    return box_object(label, (x + shift.real, y + shift.imag, width, height), degrees, entry.image, reading)
