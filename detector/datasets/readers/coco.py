"""COCO JSON."""

import reprlib
from collections import Counter
from dataclasses import replace
from typing import Any, TypedDict

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from detector.config.data import DataConfig
from detector.datasets.annotations import Category, check_class_count, clean_name, collect
from detector.datasets.objects import box_areas
from detector.datasets.parsing import Id, id_key, id_order, paused_collector, read_json, to_number
from detector.datasets.problems import Problems
from detector.datasets.readers.coco_keypoints import read_keypoints
from detector.datasets.readers.coco_records import Records
from detector.datasets.readers.drawings import HOLE_NOTE, cut_holes, is_hole
from detector.datasets.readers.entries import Entry, Instance, box_object, rotation_degrees
from detector.datasets.readers.source import IMAGE_FOLDER, Parsed, Reading, Source
from detector.datasets.segmentations import Segmentations
from detector.errors import UserError

_FLAGS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_OUTLINED_BEFORE_A_CROWD = 5


class _Annotation(TypedDict, total=False):
    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    area: Any
    iscrowd: Any
    ignore: Any
    attributes: Any
    segmentation: msgspec.Raw  # polygons are most of a file, so they stay unparsed until they are needed
    keypoints: msgspec.Raw


class _File(TypedDict, total=False):
    info: Any
    images: Any
    categories: Any
    annotations: list[_Annotation]


@paused_collector()
def read_coco(source: Source, reading: Reading) -> Parsed:
    path, config, problems = source.path, reading.config, reading.problems
    content = read_json(path, config.encoding, _File)
    if not isinstance(content, dict) or "images" not in content:
        raise UserError(
            f"{path} is not a COCO annotation file: it has no 'images' list.\n"
            "Nor is it in another format of docs/data.md. A list of results goes in detections=."
        )
    images, rows, categories = (
        Records(path, name, content.get(name) or [], problems) for name in ("images", "annotations", "categories")
    )
    if images.rows and images.rows[-1].get("unfinished") is True:  # `predict` was killed while it wrote this one
        last = images.rows.pop().get("id")
        rows.rows = [row for row in rows.rows if row.get("image_id") != last]
    positions: dict[Id, int] = {}
    for index, key in enumerate(images.ids()):
        if positions.setdefault(key, index) != index:
            raise images.error(index, f"has the same id as {images.describe(positions[key])}. Give each its own.")
    _cut_holes(categories, rows, reading)
    box_images = rows.lookup("image_id", positions, "the images")
    classes, box_categories = _classes(categories, rows)
    keypoints, skeleton = read_keypoints(categories, rows, reading)
    boxes, rotated = _turned(rows.boxes(), rows, reading)
    areas, crowds = rows.numbers("area"), rows.numbers("iscrowd", _flag)
    sizes = np.nan_to_num(np.stack([images.numbers("height"), images.numbers("width")], axis=1))
    problems.add_where("annotations without an area, given their box's", np.isnan(areas), rows.describe)
    problems.add_where("annotations without iscrowd, taken as single objects", np.isnan(crowds), rows.describe)
    problems.add_where(
        "boxes whose area is given as 0, so scored as small", (areas == 0) & (box_areas(boxes) >= 32**2), rows.describe
    )
    _note_annotation_ids(rows)
    _note_other_rules(images, rows)
    annotations = collect(
        path,
        classes,
        image_ids=images.column("id"),
        paths=[_file_name(images, index) for index in range(len(images.rows))],
        sizes=sizes,
        box_images=box_images,
        boxes=boxes,
        box_categories=box_categories,
        areas=np.where(np.isnan(areas), box_areas(boxes), areas),
        crowds=_crowds(crowds > 0, rows, np.stack([box_images, box_categories], 1), config),
        segmentations=Segmentations.pack(rows.column("segmentation")) if reading.keeps_outlines else None,
        rotated_boxes=rotated if reading.rotated else None,
        keypoints=keypoints,
        skeleton=skeleton,
    )
    recorded = content["info"].get(IMAGE_FOLDER) if isinstance(content.get("info"), dict) else None
    return Parsed(annotations, likely_folders=reading.with_recorded(path.parent, recorded))


def _cut_holes(categories: Records, rows: Records, reading: Reading) -> None:
    """Cut the outlines of a category called background out of those before them, and drop them with their category."""
    keys = {key for key, name in zip(categories.ids(), categories.column("name")) if is_hole(str(name), reading)}
    holes = [row for row in rows.rows if id_key(row.get("category_id")) in keys] if keys else []
    if not holes:
        return
    entries = {id_key(row.get("image_id")): Entry(f"image {row.get('image_id')}") for row in holes}
    try:
        for index, row in enumerate(rows.rows):
            if entry := entries.get(id_key(row.get("image_id"))):
                outline = msgspec.json.decode(msgspec.json.encode(row.get("segmentation"))) or None
                outline = outline | {"corner": [0, 0]} if isinstance(outline, dict) else outline
                name = "background" if id_key(row.get("category_id")) in keys else ""
                entry.objects.append(Instance(name, [*map(to_number, row["bbox"])], outline=outline, group=str(index)))
        drawn = {one.group: one for entry in entries.values() for one in entry.objects}
        if not any(one.name and one.outline for one in drawn.values()):
            return  # boxes of background are a class like any other
        for entry in entries.values():
            cut_holes(entry, replace(reading, problems=Problems()))
    except (ValueError, TypeError, LookupError, OverflowError):
        reading.problems.add("files with broken outlines, whose background shapes cut no holes", rows.path.name)
        return
    reading.problems.add(HOLE_NOTE, next(iter(entries.values())).image, len(holes))
    for one in (one for entry in entries.values() for one in entry.objects if one is not drawn[one.group]):
        area = int(coco_mask.area(one.outline))
        rows.rows[int(str(one.group))].update(segmentation=one.outline, bbox=[*map(float, one.box)], area=area)
    rows.rows = [row for row in rows.rows if id_key(row.get("category_id")) not in keys]
    categories.rows = [row for row in categories.rows if id_key(row["id"]) not in keys]


def _classes(categories: Records, rows: Records) -> tuple[list[Category], np.ndarray]:
    """Return the classes in the order of their ids, and each annotation's index among them."""
    entries: dict[Id, Category] = {}
    for index, (key, row) in enumerate(zip(categories.ids(), categories.rows)):
        name = clean_name(str(row["name"])) if isinstance(row.get("name"), str | int | float) else ""
        if not name:
            name = str(key)
            categories.problems.add("categories without a name, named by their id", categories.describe(index))
        if key in entries and entries[key].name != name:
            raise categories.error(index, f"is called {name!r}, but that id is also {entries[key].name!r}.")
        if key in entries:
            categories.problems.add("repeated category entries, read once", name)
        entries.setdefault(key, Category(row["id"], name))
    check_class_count(len(entries), categories.path)
    keys = sorted(entries, key=id_order)
    box_entries = rows.lookup("category_id", {key: index for index, key in enumerate(keys)}, "the categories")
    counts = np.bincount(box_entries, minlength=len(keys))

    children: dict[str, set[Id]] = {}
    for key, parent in zip(categories.ids(), categories.column("supercategory")):
        if parent is not None:
            children.setdefault(clean_name(str(parent)), set()).add(key)
    classes: dict[str, Category] = {}
    for key, count in zip(keys, counts):
        entry = entries[key]
        # Only the first of a name can be the parent: Roboflow often gives a real class its parent's name.
        is_parent = bool(children.pop(entry.name, set()) - {key})
        if is_parent and count == 0:
            categories.problems.add("categories that are only the others' parent, left out", entry.name)
        elif first := classes.get(entry.name):
            classes[entry.name] = first._replace(merged_ids=(*first.merged_ids, entry.id))
            categories.problems.add("categories with another's name, merged into it", entry.name)
        else:
            classes[entry.name] = entry
    positions = {name: index for index, name in enumerate(classes)}
    entry_classes = np.array([positions.get(entries[key].name, -1) for key in keys], int)
    return list(classes.values()), entry_classes[box_entries]


def _turned(boxes: np.ndarray, rows: Records, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """Return the upright boxes and the rotated. CVAT writes the box before turning, and the angle as an attribute."""
    rotated = np.full((len(boxes), 5), np.nan)
    for index, attributes in enumerate(rows.column("attributes")):
        if isinstance(attributes, dict) and attributes.get("rotation"):
            where = rows.describe(index)
            degrees = rotation_degrees(attributes["rotation"], where, rows.problems)
            one = box_object("", boxes[index].tolist(), degrees, where, reading)
            boxes[index], rotated[index] = one.box, one.rotated
    return boxes, rotated


def _crowds(marked: np.ndarray, rows: Records, owners: np.ndarray, config: DataConfig) -> np.ndarray:
    """Tell which of the annotations with iscrowd=1 are crowds. `owners` [B, 2] are their images and classes."""
    if config.crowds == "objects" or not marked.any():
        return np.zeros_like(marked)
    if config.crowds == "auto":
        single = _single_objects(marked, rows, owners)
        kind = (
            "masks with iscrowd=1 that are plainly single objects, used as such (data.crowds=ignore keeps them crowds)"
        )
        rows.problems.add_where(kind, single, rows.describe)
        marked = marked & ~single
    kind = (
        "crowds (iscrowd=1), neither trained on nor scored; if they are single objects, data.crowds=objects uses them"
    )
    rows.problems.add_where(kind, marked, lambda index: f"{rows.describe(index)}, of {len(marked):,} annotations")
    return marked


def _single_objects(marked: np.ndarray, rows: Records, owners: np.ndarray) -> np.ndarray:
    """Find the masks that are marked only because they are RLE, as CVAT's all are.

    A real crowd is the rest of a class in an image where many of it were outlined one by one.
    """
    is_mask, from_cvat, classes = np.zeros_like(marked), np.zeros_like(marked), owners[:, 1]
    for index in np.flatnonzero(marked):
        attributes = rows.rows[index].get("attributes")
        from_cvat[index] = isinstance(attributes, dict) and "occluded" in attributes
        is_mask[index] = msgspec.json.encode(rows.rows[index].get("segmentation")).startswith(b"{")
        is_mask[index] &= not (from_cvat[index] and _FLAGS.get(str(attributes.get("is_crowd")).lower()))
    groups = np.unique(owners @ [classes.max() + 1, 1], return_inverse=True)[1]
    is_rest = (np.bincount(groups, marked) == 1) & (np.bincount(groups, ~marked) >= _OUTLINED_BEFORE_A_CROWD)
    if not is_mask.any() or is_rest[groups[is_mask]].mean() > 0.5:
        return np.zeros_like(marked)
    masks = np.bincount(classes, is_mask)
    are_most = (masks >= 2) & (masks > np.bincount(classes) / 2)
    are_most |= are_most.any() and is_mask.mean() > 0.5  # then a rare class's one mask is no crowd either
    return is_mask & (from_cvat | are_most[classes])


def _note_other_rules(images: Records, rows: Records) -> None:
    """Note the flags of other benchmarks, which COCO's scoring ignores."""
    ignored = np.array([flag in (1, "1") for flag in rows.column("ignore")], bool)
    kind = "annotations with ignore=1, used like the rest, since COCO's rules heed only iscrowd=1"
    rows.problems.add_where(kind, ignored, rows.describe)
    if any("neg_category_ids" in image for image in images.rows):
        kind = "LVIS-style files, read by COCO's rules, where every image counts for every class, so not LVIS's AP"
        images.problems.add(kind, images.path.name)


def _note_annotation_ids(rows: Records) -> None:
    """Note ids that are 0 or repeat. Nothing here reads them, but pycocotools scores such a file wrongly."""
    ids = rows.column("id")
    if not set(map(type, ids)) <= {int}:
        ids = list(map(id_key, ids))
    if faulty := len(ids) - len(set(ids) - {0, None}):
        counts = Counter(ids)
        first = next(index for index, key in enumerate(ids) if not key or counts[key] > 1)
        rows.problems.add("annotation ids that are 0, missing or repeated, renumbered", rows.describe(first), faulty)


def _file_name(images: Records, index: int) -> str:
    row = images.rows[index]
    name = row.get("file_name") or row.get("filename") or row.get("coco_url") or row["id"]
    if not isinstance(name, str | int | float):
        raise images.error(index, f"needs a file_name that is text, not {reprlib.repr(name)}.")
    return str(name)


def _flag(value: object) -> float:
    return to_number(_FLAGS.get(str(value).strip().lower(), value))
