"""`predict labels=`: detections as annotations, which a labelling tool can open for correction."""

import os
import shutil
from collections import ChainMap
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from detector.config.model import ModelConfig
from detector.datasets.annotations import Id, clean_name
from detector.datasets.readers.label_index import CLASS_LIST, INDEX_NAME, label_name
from detector.datasets.readers.source import IMAGE_FOLDER
from detector.errors import UserError
from detector.inference.predictor import Prediction
from detector.inference.sources.inputs import Input
from detector.inference.sources.video import is_video
from detector.inference.writers.growing_file import GrowingList, adding_file, as_json, encode, object_up_to
from detector.inference.writers.label_shapes import WRITTEN, Fields, set_fields, yolo_boxes
from detector.loading.decoding import to_picture
from detector.runtime.files import write_text
from detector.runtime.outputs import Outputs

LABELS, IMAGES = "labels/", "images/"
_FILE_PER_IMAGE = {"yolo": "YOLO", "voc": "Pascal VOC"}


class CocoLabels:
    """Writes annotations.json, in which two lists grow: the annotations at its end, and the images into blank room.

    The room is a share of the file's length, so the copies that make more take linear time in all.
    """

    def __init__(
        self, outputs: Outputs, classes: Sequence[str], ids: Sequence[Id], saves_images: bool, model: ModelConfig | None
    ) -> None:
        self._outputs, self._classes, self._ids, self._saves_images = outputs, classes, ids, saves_images
        self._model = model
        self._count, self._separator, self._room_start, self._room_end = 0, "\n", 0, 0

    def add(self, prediction: Prediction) -> None:
        source, found = prediction
        if not self._room_start:
            self._start(prediction)
        height, width = source.image.original_size
        image = {"id": source.id, "file_name": _image_name(source), "width": width, "height": height}
        line, annotations = encode(self._separator + as_json(image)), []
        for label, box, fields in zip(found.labels.tolist(), found.coco_boxes().tolist(), _coco_fields(prediction)):
            self._count += 1
            row = {"id": self._count, "image_id": source.id, "category_id": self._ids[label - 1], "bbox": box}
            annotations.append(row | {"area": box[2] * box[3], "iscrowd": 0} | fields | row)
        if self._room_start + len(line) > self._room_end:
            self._leave_room(len(line) + max(4096, self._file.length // 4))
        # Two lists cannot change in one write. If a crash comes between, our reader leaves out the unfinished image.
        unfinished = self._separator + as_json({"id": source.id, "file_name": "?", "unfinished": True})
        try:
            self._fill_room(encode(unfinished).ljust(len(line)))
            with self._file.adding_items(annotations):
                self._fill_room(line)
        except BaseException:
            with suppress(UserError):
                self._fill_room(b" " * len(line))
            raise
        self._room_start, self._separator = self._room_start + len(line), ",\n"

    def close(self) -> None:
        if self._room_start and self._file.length:
            with suppress(UserError):  # on a full disk the room stays, and does no harm
                self._leave_room(0)

    def _start(self, first: Prediction) -> None:
        info = {"description": "Model-labelled: these boxes are a detector's."}
        info |= _image_folder(self._outputs, first.input, self._saves_images)
        shared = set_fields("coco", first.detections.extra, self._model)
        categories = [{"id": id, "name": name, **shared} for id, name in zip(self._ids, self._classes)]
        head, name = object_up_to("images", {"info": info, "categories": categories}), f"{LABELS}annotations.json"
        self._file = GrowingList(self._outputs, name, head + '\n],\n"annotations": [', "\n]\n}\n")
        self._room_start = self._room_end = len(encode(head))

    def _fill_room(self, data: bytes) -> None:
        self._file.replace(self._room_start, self._room_start + len(data), data)

    def _leave_room(self, size: int) -> None:
        self._file.replace(self._room_start, self._room_end, b" " * size)
        self._room_end = self._room_start + size


class LabelFiles:
    """Writes a YOLO or Pascal VOC file for each image, and the index that makes them one set."""

    def __init__(
        self,
        outputs: Outputs,
        format: str,
        classes: Sequence[str],
        ids: Sequence[Id],
        saves_images: bool,
        model: ModelConfig | None,
    ) -> None:
        self._outputs, self._format, self._saves_images = outputs, _FILE_PER_IMAGE[format], saves_images
        self._set_fields = partial(set_fields, format, model=model)
        # One line each, never an empty one, and only letters that XML can hold.
        self._classes = [clean_name(name) or str(id) for name, id in zip(classes, ids)]
        self._index: GrowingList | None = None

    def add(self, prediction: Prediction) -> None:
        if self._index is None:
            about = "Model-labelled. Keep this file with the labels: it tells detector that they are one set."
            fields = {"about": about, "format": self._format, "classes": self._classes}
            fields |= self._set_fields(prediction.detections.extra)
            head = object_up_to("images", fields | _image_folder(self._outputs, prediction.input, self._saves_images))
            self._index = GrowingList(self._outputs, LABELS + INDEX_NAME, head, "\n]\n}\n")
        if self._format == "YOLO" and not self._index.length:
            with self._outputs.writing(LABELS + CLASS_LIST) as path:
                write_text(path, "".join(f"{name}\n" for name in self._classes))
        self._index.create()
        name = _image_name(prediction.input)
        text = encode(_yolo(prediction) if self._format == "YOLO" else _voc(prediction, self._classes))
        file = LABELS + label_name(name, self._format)
        with adding_file(self._outputs, file, lambda path: path.write_bytes(text)), self._index.adding_items([name]):
            pass

    def close(self) -> None:
        pass


def label_writer(
    outputs: Outputs,
    format: str,
    classes: Sequence[str],
    ids: Sequence[Id],
    saves_images: bool = False,
    model: ModelConfig | None = None,
) -> CocoLabels | LabelFiles:
    """`saves_images` says that the images are those of `adding_image`, and not the source's own.

    The `model` names the keypoints.
    """
    if format in _FILE_PER_IMAGE:
        return LabelFiles(outputs, format, classes, ids, saves_images, model)
    return CocoLabels(outputs, classes, ids, saves_images, model)


def adding_image(outputs: Outputs, source: Input) -> AbstractContextManager[None]:
    """Save a frame in images/. A photo among videos is copied there, since a set has one folder of images."""
    if source.path and not source.frame:
        return adding_file(outputs, IMAGES + source.name, partial(shutil.copyfile, source.path))
    return adding_file(outputs, IMAGES + _image_name(source), partial(to_picture(source.image.pixels).save, quality=95))


def require_own_files(format: str, names: Sequence[str]) -> None:
    """Check before any work that each of these images and videos gets label files of its own."""
    if format not in _FILE_PER_IMAGE:
        return
    names = [_frame_name(name, 0) if is_video(Path(name)) else name for name in names]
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


def _image_folder(outputs: Outputs, source: Input, saves_images: bool) -> dict[str, str]:
    """Return the field that leads from the labels to the folder where the images' names start."""
    if saves_images:
        return {IMAGE_FOLDER: f"../{IMAGES}"}
    if not source.path:
        return {}
    labels, images = outputs.folder / LABELS, source.path.parents[len(PurePosixPath(source.name).parts) - 1]
    with suppress(ValueError):  # on Windows, none leads to another drive
        way = os.path.relpath(images, labels)
        if (labels / way).resolve() != images.resolve():  # ".." leaves a link by its target
            way = os.path.relpath(images.resolve(), labels.resolve())
        images = Path(way)
    return {IMAGE_FOLDER: images.as_posix()}


def _image_name(source: Input) -> str:
    return _frame_name(source.name, source.frame.number) if source.frame else source.name


def _frame_name(video: str, number: int) -> str:
    """Return a frame's path among the images. It repeats the video's name, since some tools drop the folders.

    Training knows the frames of one clip by these names, and holds them out together.
    """
    return f"{video}/{PurePosixPath(video).stem[:50]}_{number:06d}.jpg"


def _coco_fields(prediction: Prediction) -> list[Fields]:
    """Return what each annotation holds beside its box."""
    found, size = prediction.detections, prediction.input.image.original_size
    rows = found.with_columns(**dict.fromkeys(WRITTEN)).json_fields()
    for name in filter(found.extra.__contains__, reversed(WRITTEN)):
        for row, fields in zip(rows, WRITTEN[name].coco(found.extra[name], found.coco_boxes(), size)):
            row.update(fields)
    return rows


def _yolo(prediction: Prediction) -> str:
    found, size = prediction.detections, prediction.input.image.original_size
    name, boxes = next(filter(found.extra.__contains__, WRITTEN), None), found.coco_boxes()
    rows = WRITTEN[name].yolo(found.extra[name], boxes, size) if name else yolo_boxes(boxes, size)
    return "".join(
        f"{label - 1} {' '.join(f'{number:.8f}' for number in row.tolist())}\n"
        for label, row in zip(found.labels.tolist(), rows)
    )


def _voc(prediction: Prediction, classes: list[str]) -> str:
    def add(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for name, value in children.items():
            if isinstance(value, dict):
                add(element, name, **value)
            else:
                ElementTree.SubElement(element, name).text = f"{value:.10g}" if isinstance(value, float) else str(value)
        return element

    source, found = prediction
    root = add(ElementTree.Element(""), "annotation", filename=clean_name(PurePosixPath(_image_name(source)).name))
    add(root, "size", width=source.image.original_size[1], height=source.image.original_size[0], depth=3)
    shapes = [kind.voc(found.extra[name]) for name, kind in WRITTEN.items() if kind.voc and name in found.extra]
    for label, (x, y, width, height), *more in zip(found.labels.tolist(), found.coco_boxes().tolist(), *shapes):
        box = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
        add(root, "object", name=classes[label - 1], truncated=0, difficult=0, bndbox=box, **ChainMap(*more))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
