"""Detections as annotations, which a labelling tool can open for correction."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

from detector.data.annotations import Id, clean_name
from detector.errors import UserError
from detector.runtime.files import write_json, write_text


class Labelled(NamedTuple):
    id: int
    name: str  # the image's path within the source
    width: int
    height: int
    objects: list[tuple[int, list[float]]]  # a label from 1, and x, y, width and height


def require_room(format: str, names: Sequence[str], folder: Path) -> None:
    """Before any work: no label file may replace another, which someone may have corrected."""
    if folder.is_dir() and any(folder.iterdir()):
        raise UserError(f"{folder} already holds labels, which would be lost. Choose another output=.")
    owners = {"classes": "the list of classes"} if format == "yolo" else {}
    for name in names if format != "coco" else []:
        owner = owners.setdefault(str(PurePosixPath(name).with_suffix("")).casefold(), name)
        if owner != name:
            raise UserError(f"labels={format}: {name} and {owner} would share a file. Rename one, or set labels=coco.")


def write_labels(format: str, images: Sequence[Labelled], classes: list[str], ids: list[Id], folder: Path) -> None:
    if format == "coco":
        write_json(folder / "annotations.json", _coco(images, classes, ids))
        return
    names = list(map(clean_name, classes))  # one line each, and only letters that XML can hold
    if format == "yolo":
        write_text(folder / "classes.txt", "".join(f"{name}\n" for name in names))
    for image in images:
        suffix, text = (".txt", _yolo(image)) if format == "yolo" else (".xml", _voc(image, names))
        write_text((folder / image.name).with_suffix(suffix), text)


def _coco(images: Sequence[Labelled], classes: list[str], ids: list[Id]) -> dict[str, Any]:
    boxes = [
        {"image_id": image.id, "category_id": ids[label - 1], "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for image in images
        for label, box in image.objects
    ]
    return {
        "info": {"description": "Model-labelled: these boxes are a detector's."},
        "images": [{"id": one.id, "file_name": one.name, "width": one.width, "height": one.height} for one in images],
        "categories": [{"id": id, "name": name} for id, name in zip(ids, classes)],
        "annotations": [{"id": number, **box} for number, box in enumerate(boxes, 1)],
    }


def _yolo(image: Labelled) -> str:
    lines = []
    for label, (x, y, width, height) in image.objects:
        centre = (x + width / 2) / image.width, (y + height / 2) / image.height
        fractions = (f"{value:.8f}" for value in (*centre, width / image.width, height / image.height))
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
