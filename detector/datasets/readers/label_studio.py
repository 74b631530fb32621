"""Label Studio's JSON: a list of tasks, whose regions are in per cent of the image's size."""

import base64
import cmath
import math
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from detector.datasets.parsing import id_key, read_json, to_number
from detector.datasets.problems import some
from detector.datasets.readers.drawings import from_drawings, points_shape
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    box_object,
    class_name,
    ellipse_object,
    polygon_object,
    record_errors,
)
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.segmentations import patch, polygon
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES, MAX_PIXELS

Result = dict[str, Any]

_GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle", "vertices", "imageDataURL")


def read_label_studio(source: Source, reading: Reading) -> Parsed:
    tasks = []  # each with its images, and the regions on them by the key of `data` and the place in its list
    for number, task in enumerate(read_json(source.path, reading.config.encoding), 1):
        with record_errors(where := f"{source.path}: task {number}"):
            images = _images(task["data"])
            name = next(iter(images.values()))[0]
            done = [work for work in task.get("annotations") or [] if not work.get("was_cancelled")]
            if len(done) > 1:
                reading.problems.add("tasks that were labelled more than once, read from the last time", name)
            if done:
                tasks.append((where, images, _regions(done[-1]["result"], images, where, reading)))
            else:
                reading.problems.add("tasks that were skipped or never labelled, left out", name)

    # An image that never has a region is shown for reference, and is no background.
    targets, entries = {key for *_, regions in tasks for key, _ in regions}, []
    for where, images, regions in tasks:
        with record_errors(where):
            for key in [key for key in images if key in targets] or [*images][:1]:
                entries += [_entry(name, regions[key, place], reading) for place, name in enumerate(images[key])]
    _name_if_classless(entries, source.path, reading)
    return from_drawings(source, entries, reading)


def _images(data: dict[str, Any]) -> dict[str, list[str]]:
    """Return the paths of a task's images by their key. A key may hold a list of them."""
    paths = {key: [*map(_path, value if isinstance(value, list) else [value])] for key, value in data.items()}
    images = {key: own for key, own in paths.items() if own and own[0].lower().endswith(IMAGE_SUFFIXES)}
    addresses = {key: own for key, own in images.items() if "/" in own[0]}  # a bare name beside one is only a note
    return addresses or images or {"image": paths["image"]}


def _path(address: object) -> str:
    """Return the path within an address. Storages put it in the query, and a cloud's in base64."""
    if not (query := re.search(r"[?&](d|filepath|fileuri)=(.*?)(?=&\w+=|$)", str(address))):
        return str(address).partition("?")[0]
    if query[1] == "fileuri":
        with suppress(ValueError):
            return base64.b64decode(unquote(query[2]) + "=" * (-len(unquote(query[2])) % 4), "-_", True).decode()
    return re.sub("(?i)%2f", "/", query[2])


def _regions(
    results: list[Result], images: dict[str, list[str]], where: str, reading: Reading
) -> dict[tuple[str, int], list[list[Result]]]:
    """Sort the results by image and region. Each control that says something of a region repeats its id and shape."""
    regions: dict[tuple, list[Result]] = defaultdict(list)
    for number, result in enumerate(results):
        if shape := [(key, value) for key, value in sorted(result.get("value", {}).items()) if key in _GEOMETRY]:
            key, place = _target(str(result.get("to_name")), [*images], where), id_key(result.get("item_index") or 0)
            if place not in range(len(images[key])):
                raise ValueError(f"it has no image of the item_index {place}")
            regions[key, place, str(result.get("id", number)), repr(shape)].append(result)
        else:
            kind = f"'{result.get('type')}' results, which are no region, left out"
            reading.problems.add(kind, next(iter(images.values()))[0])
    by_image = defaultdict(list)
    for (key, place, *_), region in regions.items():
        by_image[key, place].append(region)
    return by_image


def _target(to_name: str, keys: list[str], where: str) -> str:
    """Return the key of `data` that an <Image> of this name shows. The export has only the two names to go by."""

    def core(name: str) -> str:
        return re.sub(r"image|img|picture|photo|url|[\W_]", "", name.lower())

    found = [key for key in keys if key == to_name or len(keys) == 1] or [k for k in keys if core(k) == core(to_name)]
    if len(found) != 1:
        raise UserError(
            f"{where} has the images {some(keys)}, and does not say which of them its regions' to_name {to_name!r} is."
            f"\nIn the tasks' data, rename that image's key to {to_name}."
        )
    return found[0]


def _entry(name: str, regions: list[list[Result]], reading: Reading) -> Entry:
    # An upload gets eight hex digits before its name, which the user's own copy lacks.
    entry = Entry(name, other_name=re.sub(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)", "", name))
    parents = {str(region[0].get("parentID")) for region in regions if _is_point(region[0]["value"])} - {"None"}
    for region in regions:
        first = region[0]
        entry.size = [to_number(first[side]) for side in ("original_height", "original_width")]
        one = _shape(_class_of(region, name, reading), first["value"], entry, reading)
        group = str(first.get("parentID" if one.keypoints else "id"))
        entry.objects.append(one._replace(group=group if group in parents else None))
    return entry


def _is_point(value: dict[str, Any]) -> bool:
    return "x" in value and not value.keys() & {"height", "radiusX"}


def _class_of(region: list[Result], image: str, reading: Reading) -> str:
    """Return the value of the control that data.class_attribute names, or else of the likeliest."""
    wanted, found = reading.config.class_attribute or None, []
    for result in region:
        for key, values in result["value"].items():
            is_wanted = wanted == result.get("from_name") and key in ("choices", "text")
            if is_wanted or (key.endswith("labels") and (wanted in (None, result.get("from_name")) or "point" in key)):
                found += [(key == "labels", class_name(value)) for value in values or ()]
    if not found and not wanted:
        found = [(True, class_name(value)) for result in region for value in result["value"].get("choices") or ()]
    if len({name for _, name in found}) > 1:
        reading.problems.add("regions with several labels, given the first (data.class_attribute picks one)", image)
    return min(found, key=lambda item: item[0], default=(True, ""))[1]  # the drawing tool's own comes first


def _name_if_classless(entries: list[Entry], path: Path, reading: Reading) -> None:
    shapes = [one for entry in entries for one in entry.objects if not one.unread]
    if shapes and not any(one.name for one in shapes):
        if (wanted := reading.config.class_attribute) not in (None, "", "none"):
            raise UserError(f"data.class_attribute: no region of {path} has a value with the from_name {wanted!r}.")
        reading.problems.add("files whose regions have no labels, read as the one class 'object'", path.name)
        for entry in entries:
            entry.objects = [one if one.unread else one._replace(name="object") for one in entry.objects]


def _shape(label: str, value: dict[str, Any], entry: Entry, reading: Reading) -> Instance:
    def pixels(x: object, y: object) -> tuple[float, float]:
        return to_number(x) * entry.size[1] / 100, to_number(y) * entry.size[0] / 100

    if value.keys() & {"vertices", "imageDataURL"}:
        return Instance(label, (), unread="vectors and bitmasks, which are not read")
    if _is_point(value):
        return points_shape(label, [pixels(value["x"], value["y"])])
    if "height" not in value:
        reading.note_outline(entry.image)
    if "rle" in value:
        return _brush_object(label, value["rle"], entry, reading)
    if "points" in value:
        return polygon_object(label, polygon(pixels(*point) for point in value["points"]))
    (x, y), degrees = pixels(value["x"], value["y"]), to_number(value.get("rotation") or 0)
    if "radiusX" in value:
        rx, ry = pixels(value["radiusX"], value["radiusY"])
        return ellipse_object(label, x, y, rx, ry, degrees)
    # A rectangle turns clockwise about its top left corner.
    width, height = pixels(value["width"], value["height"])
    half = complex(width, height) / 2
    shift = half * cmath.rect(1, math.radians(degrees)) - half
    return box_object(label, (x + shift.real, y + shift.imag, width, height), degrees, entry.image, reading)


def _brush_object(label: str, rle: list[int], entry: Entry, reading: Reading) -> Instance:
    try:
        painted = _painted(bytes(int(to_number(byte)) for byte in rle), *map(round, entry.size))
    except (ValueError, TypeError):
        return Instance(label, (), unread="brush regions that are damaged, or not of their image's size")
    columns, rows = np.flatnonzero(painted.any(0)).tolist(), np.flatnonzero(painted.any(1)).tolist()
    if not rows:  # all of it was erased
        return Instance(label, (0, 0, 0, 0))
    bitmap = painted[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return Instance(label, (columns[0], rows[0], *bitmap.shape[::-1]), outline=patch(bitmap, columns[0], rows[0]))


def _painted(data: bytes, height: int, width: int) -> np.ndarray:
    """Decode a brush's RGBA pixels, and tell where alpha is not 0 [H, W].

    The bits hold the number of values, the width of one, and four widths for lengths. Then each run says whether it
    repeats one value, which width its length has, that length, and its value or values.
    """
    bits, place = f"{int.from_bytes(data, 'big'):0{8 * len(data)}b}", 0

    def read(count: int) -> int:
        nonlocal place
        place += count
        if place > len(bits):
            raise ValueError("it ends early")
        return int(bits[place - count : place], 2)

    total, depth, widths = read(32), read(5) + 1, [read(4) + 1 for _ in range(4)]
    if total != 4 * height * width or total > 4 * MAX_PIXELS:
        raise ValueError("it has another size")
    painted, start = np.zeros(height * width, bool), 0
    while start < total:
        repeats, end = read(1), start + 1 + read(widths[read(2)])
        if repeats:
            painted[start // 4 : end // 4] = read(depth) > 0
        else:
            painted[start // 4 : end // 4] = [read(depth) > 0 for _ in range(start, end)][3 - start % 4 :: 4]
        start = end
    return painted.reshape(height, width)
