"""What `predict` makes of the predictions. A writer gets each in turn, and is closed however the command ends."""

import os
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from detector.errors import UserError
from detector.inference.labels import Labelled, require_room, write_labels
from detector.inference.onnx_detector import Detector
from detector.inference.predictor import CAP_ADVICE, Prediction
from detector.reports.pictures import draw_boxes
from detector.runtime.files import atomic_write, write_json
from detector.runtime.log import log

_SECONDS_BETWEEN_WRITES = 60  # what `kill -9` can cost
_SMALLEST_PICTURE = 512  # pixels; smaller images are enlarged, so that names do not cover the objects
_LARGEST_PICTURE = 65_500  # JPEG's limit
_LONGEST_NAME = 255  # bytes


class Writer(Protocol):
    def add(self, prediction: Prediction) -> None: ...

    def close(self) -> None: ...


class ResultsWriter:
    """Writes detections.json, in COCO's results format."""

    def __init__(self, path: Path, model: Detector) -> None:
        self._path, self._classes, self._category_ids = path, model.classes, model.category_ids
        self._rows: list[dict[str, Any]] = []
        self._has_images, self._written_at = False, time.monotonic()

    def add(self, prediction: Prediction) -> None:
        source, found = prediction
        self._rows += [
            {"image_id": source.id, "category_id": self._category_ids[label - 1], "bbox": box, "score": score}
            | {"file_name": source.name, "category_name": self._classes[label - 1]}
            | mask
            for box, score, label, mask in zip(
                found.coco_boxes().tolist(), found.scores.tolist(), found.labels.tolist(), found.mask_fields()
            )
        ]
        self._has_images = True
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write()

    def close(self) -> None:
        if self._has_images:  # or an earlier result would be replaced by nothing
            self._write()

    def _write(self) -> None:
        write_json(self._path, self._rows, indent=None)
        self._written_at = time.monotonic()


class LabelWriter:
    """Writes the detections from `threshold` up as annotations."""

    def __init__(self, folder: Path, format: str, names: Sequence[str], model: Detector, threshold: float) -> None:
        require_room(format, names, folder)
        self._folder, self._format, self._model, self._threshold = folder, format, model, threshold
        self._images: list[Labelled] = []

    def add(self, prediction: Prediction) -> None:
        source, found = prediction.input, prediction.detections.at_least(self._threshold)
        height, width = source.image.original_size
        objects = list(zip(found.labels.tolist(), found.coco_boxes().tolist()))
        self._images.append(Labelled(source.id, source.name, width, height, objects, found.masks))

    def close(self) -> None:
        if self._images:
            write_labels(self._format, self._images, self._model.classes, self._model.category_ids, self._folder)
            count = sum(len(image.objects) for image in self._images)
            log.info(f"{count:,} boxes with a score of {self._threshold:g} or more are in {self._folder}")


class PictureWriter:
    """Draws the detections from `threshold` up. A picture that cannot be written stops nothing."""

    def __init__(self, folder: Path, names: Sequence[str], classes: Sequence[str], threshold: float) -> None:
        self._folder, self._classes, self._threshold = folder, classes, threshold
        self._picture_names = _picture_names(names)

    def add(self, prediction: Prediction) -> None:
        source, found = prediction.input, prediction.detections.at_least(self._threshold)
        image = source.image.pixels if source.full_size is None else source.full_size
        zoom = max(1, _SMALLEST_PICTURE // max(image.shape[1:]))
        enlarged = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
        picture = draw_boxes(enlarged, classes=self._classes, **found.scaled(zoom).columns())
        picture.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
        try:
            with atomic_write(self._folder / self._picture_names[source.name]) as partial:
                picture.save(partial, quality=90)
        except UserError as error:
            log.info(f"No picture: {error}")

    def close(self) -> None:
        pass


class Tally:
    """Counts the images and detections, and at the end names the images that hit the cap."""

    def __init__(self, max_detections: int) -> None:
        self.images = self.detections = 0
        self._max_detections = max_detections
        self._capped, self._first_capped = 0, ""

    def add(self, prediction: Prediction) -> None:
        self.images += 1
        self.detections += len(prediction.detections)
        if len(prediction.detections) == self._max_detections:
            self._capped += 1
            self._first_capped = self._first_capped or prediction.input.name

    def close(self) -> None:
        if self._capped:
            log.info(
                f"Images that hit the cap of {self._max_detections} detections, and may hold more: {self._capped:,}, "
                f"such as {self._first_capped}. {CAP_ADVICE}"
            )


def _picture_names(names: Sequence[str]) -> dict[str, str]:
    """Give each picture a name of its own, even where letter case does not count. JPEGs and PNGs keep theirs."""
    keep_name = {name for name in names if name.lower().endswith((".jpg", ".jpeg", ".png"))}
    taken = {str(folder).casefold() for name in names for folder in PurePosixPath(name).parents}
    pictures = {}
    for name in sorted(names, key=lambda name: name not in keep_name):
        wanted = picture = PurePosixPath(name if name in keep_name else f"{name}.jpg")
        number = 1
        while str(picture).casefold() in taken or len(os.fsencode(picture.name)) > _LONGEST_NAME:
            number += 1
            picture = wanted.with_stem(f"{wanted.stem[:50]}-{number}")
        taken.add(str(picture).casefold())
        pictures[name] = str(picture)
    return pictures
