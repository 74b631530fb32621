"""What `predict` makes of the predictions. A writer gets each in turn, and is closed however the command ends."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Protocol

from PIL import Image

from detector.errors import UserError
from detector.inference.onnx_detector import Detector
from detector.inference.predictor import CAP_ADVICE, Prediction
from detector.inference.sources.video import Frame, is_video
from detector.inference.writers.growing_file import GrowingFile
from detector.inference.writers.video_encoder import VideoEncoder
from detector.reports.pictures import draw_boxes
from detector.runtime.files import atomic_write
from detector.runtime.log import log

_SMALLEST_PICTURE = 512  # pixels; smaller images are enlarged, so that names do not cover the objects
_LARGEST_PICTURE = 65_500  # JPEG's limit
_LONGEST_NAME = 255  # bytes


class Writer(Protocol):
    def add(self, prediction: Prediction) -> None: ...

    def close(self) -> None: ...


class ResultsWriter:
    """Writes detections.json, in COCO's results format."""

    def __init__(self, path: Path, model: Detector) -> None:
        self._classes, self._category_ids = model.classes, model.category_ids
        self._file, self._separator = GrowingFile(path, head="[", tail="\n]\n"), "\n"

    def add(self, prediction: Prediction) -> None:
        source, found = prediction
        place = {"frame": source.frame.number, "time": source.frame.time} if source.frame else {}
        rows = [
            {"image_id": source.id, "category_id": self._category_ids[label - 1], "bbox": box, "score": score}
            | {"file_name": source.name, **place, "category_name": self._classes[label - 1]}
            | mask
            for box, score, label, mask in zip(
                found.coco_boxes().tolist(), found.scores.tolist(), found.labels.tolist(), found.mask_fields()
            )
        ]
        lines = ",\n".join(json.dumps(row, ensure_ascii=False, allow_nan=False) for row in rows)
        self._file.append(self._separator + lines if rows else "")
        if rows:
            self._separator = ",\n"

    def close(self) -> None:
        self._file.close()


class PictureWriter:
    """Draws the detections from `threshold` up, on photos and videos. A file that cannot be written stops nothing."""

    def __init__(self, folder: Path, names: Sequence[str], classes: Sequence[str], threshold: float) -> None:
        self._folder, self._classes, self._threshold = folder, classes, threshold
        self._picture_names = _picture_names(names)
        self._last_name = ""
        self._encoder: VideoEncoder | None = None  # of the video that is being drawn, unless it has failed

    def add(self, prediction: Prediction) -> None:
        source = prediction.input
        path = self._folder / self._picture_names[source.name]
        is_new_file, self._last_name = source.name != self._last_name, source.name
        if is_new_file:
            self.close()
        try:
            if source.frame is None:
                _save_picture(self._draw(prediction), path)
            elif is_new_file or self._encoder:
                self._add_frame(self._draw(prediction), source.frame, path)
        except UserError as error:
            log.info(f"No picture: {error}")

    def close(self) -> None:
        """Finish the video that is being drawn."""
        encoder, self._encoder = self._encoder, None
        try:
            if encoder:
                encoder.close()
        except UserError as error:
            log.info(f"No picture: {error}")

    def _draw(self, prediction: Prediction) -> Image.Image:
        source, found = prediction.input, prediction.detections.at_least(self._threshold)
        image = source.image.pixels if source.full_size is None else source.full_size
        zoom = max(1, _SMALLEST_PICTURE // max(image.shape[1:]))
        enlarged = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2) if zoom > 1 else image
        return draw_boxes(enlarged, classes=self._classes, **found.scaled(zoom).columns())

    def _add_frame(self, picture: Image.Image, frame: Frame, path: Path) -> None:
        encoder = self._encoder = self._encoder or VideoEncoder(path, picture.size, frame.interval)
        try:
            encoder.add(picture, frame)
        except UserError:
            self._encoder = None
            with suppress(UserError):
                encoder.close()
            raise


class Tally:
    """Counts what has been predicted, and at the end names the images that hit the cap."""

    def __init__(self, max_detections: int) -> None:
        self.images = self.videos = self.frames = self.detections = 0
        self._last_video = ""
        self._max_detections = max_detections
        self._capped, self._first_capped = 0, ""

    def add(self, prediction: Prediction) -> None:
        source = prediction.input
        if source.frame:
            self.frames += 1
            self.videos += source.name != self._last_video
            self._last_video = source.name
        else:
            self.images += 1
        self.detections += len(prediction.detections)
        if len(prediction.detections) == self._max_detections:
            self._capped += 1
            self._first_capped = self._first_capped or source.name + source.frame_suffix

    def close(self) -> None:
        if self._capped:
            log.info(
                f"Images that hit the cap of {self._max_detections} detections, and may hold more: {self._capped:,}, "
                f"such as {self._first_capped}. {CAP_ADVICE}"
            )


def _save_picture(picture: Image.Image, path: Path) -> None:
    picture.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
    with atomic_write(path) as partial:
        picture.save(partial, quality=90)


def _picture_names(names: Sequence[str]) -> dict[str, str]:
    """Give each picture a name of its own, even where letter case does not count. JPEGs, PNGs and MP4s keep theirs."""
    keep_name = {name for name in names if name.lower().endswith((".jpg", ".jpeg", ".png", ".mp4"))}
    taken = {str(folder).casefold() for name in names for folder in PurePosixPath(name).parents}
    pictures = {}
    for name in sorted(names, key=lambda name: name not in keep_name):
        suffix = ".mp4" if is_video(Path(name)) else ".jpg"
        wanted = picture = PurePosixPath(name if name in keep_name else name + suffix)
        number = 1
        while str(picture).casefold() in taken or len(os.fsencode(picture.name)) > _LONGEST_NAME:
            number += 1
            picture = wanted.with_stem(f"{wanted.stem[:50]}-{number}")
        taken.add(str(picture).casefold())
        pictures[name] = str(picture)
    return pictures
