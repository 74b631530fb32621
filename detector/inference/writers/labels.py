"""Detections as annotations, which a labelling tool can open for correction."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

from detector.datasets.annotations import Id, clean_name
from detector.datasets.readers.label_index import CLASS_LIST, INDEX_NAME, LabelIndex, label_name, write_index
from detector.errors import UserError
from detector.portable.contours import joined
from detector.portable.masks import Masks
from detector.runtime.files import write_json_lazily, write_text

_FILE_PER_IMAGE = {"yolo": "YOLO", "voc": "Pascal VOC"}


class Labelled(NamedTuple):
    id: int
    name: str  # the image's path within the source
    width: int
    height: int
    objects: list[tuple[int, list[float]]]  # a label from 1, and x, y, width and height
    masks: Masks | None = None  # one for each object


def require_room(format: str, names: Sequence[str], folder: Path) -> None:
    """Check before any work that no label file would replace another, which someone may have corrected."""
    if folder.is_dir() and any(folder.iterdir()):
        raise UserError(f"{folder} already holds labels, which would be lost. Choose another output=.")
    if format not in _FILE_PER_IMAGE:
        return
    subfolders = {str(parent).casefold(): f"{parent}/" for name in names for parent in PurePosixPath(name).parents}
    own_files = {INDEX_NAME: "the index"} | ({CLASS_LIST: "the list of classes"} if format == "yolo" else {})
    if taken := own_files.keys() & subfolders.keys():
        raise UserError(
            f"labels={format}: the folder {min(taken)} has a label file's name. Rename it, or set labels=coco."
        )
    owners = subfolders | own_files
    for name in names:
        owner = owners.setdefault(label_name(name, _FILE_PER_IMAGE[format]).casefold(), name)
        if owner != name:
            raise UserError(f"labels={format}: {name} and {owner} would share a file. Rename one, or set labels=coco.")


def write_labels(format: str, images: Iterable[Labelled], classes: list[str], ids: list[Id], folder: Path) -> None:
    """Write the label files. `images` is read twice, an image at a time, since a video's may not fit in memory."""
    if format == "coco":
        write_json_lazily(folder / "annotations.json", _coco(images, classes, ids))
        return
    # One line each, never an empty one, and only letters that XML can hold.
    names = [clean_name(name) or str(id) for name, id in zip(classes, ids)]
    index = LabelIndex(_FILE_PER_IMAGE[format], names, (image.name for image in images))
    write_index(folder, index)
    if format == "yolo":
        write_text(folder / CLASS_LIST, "".join(f"{name}\n" for name in names))
    for image in images:
        text = _yolo(image) if format == "yolo" else _voc(image, names)
        write_text(folder / label_name(image.name, index.format), text)


def _coco(images: Iterable[Labelled], classes: list[str], ids: list[Id]) -> dict[str, Any]:
    boxes = (box for image in images for box in _coco_annotations(image, ids))
    return {
        "info": {"description": "Model-labelled: these boxes are a detector's."},
        "images": ({"id": one.id, "file_name": one.name, "width": one.width, "height": one.height} for one in images),
        "categories": [{"id": id, "name": name} for id, name in zip(ids, classes)],
        "annotations": ({"id": number, **box} for number, box in enumerate(boxes, 1)),
    }


def _coco_annotations(image: Labelled, ids: list[Id]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"image_id": image.id, "category_id": ids[label - 1], "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for label, box in image.objects
    ]
    if image.masks is not None:
        for row, rle, area in zip(rows, image.masks.rle(), image.masks.areas().tolist(), strict=True):
            row.update({"segmentation": rle, "area": area} if area else {"segmentation": []})
    return rows


def _yolo(image: Labelled) -> str:
    """Return a row for each object: the polygon of its mask, or its box if the mask is missing or empty."""
    polygons = [[]] * len(image.objects) if image.masks is None else image.masks.polygons()
    lines = []
    for (label, (x, y, width, height)), parts in zip(image.objects, polygons, strict=True):
        pairs = joined(parts).tolist() if parts else [(x + width / 2, y + height / 2), (width, height)]
        fractions = (f"{across / image.width:.8f} {down / image.height:.8f}" for across, down in pairs)
        lines.append(f"{label - 1} {' '.join(fractions)}\n")
    return "".join(lines)


def _voc(image: Labelled, classes: list[str]) -> str:
    def add(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for name, value in children.items():
            ElementTree.SubElement(element, name).text = f"{value:.10g}" if isinstance(value, float) else str(value)
        return element

    root = add(ElementTree.Element(""), "annotation", filename=clean_name(PurePosixPath(image.name).name))
    add(root, "size", width=image.width, height=image.height, depth=3)
    for label, (x, y, width, height) in image.objects:
        item = add(root, "object", name=classes[label - 1], truncated=0, difficult=0)
        add(item, "bndbox", xmin=x, ymin=y, xmax=x + width, ymax=y + height)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
