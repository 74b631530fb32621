"""`predict labels=`: collects the labels, and saves the frames that they belong to."""

import pickle
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from PIL import Image

from detector.errors import UserError
from detector.inference.onnx_detector import Detector
from detector.inference.predictor import Prediction
from detector.inference.sources.inputs import Input
from detector.inference.sources.video import is_video
from detector.inference.writers.labels import Labelled, require_room, write_labels
from detector.runtime.files import atomic_write, write_error
from detector.runtime.log import log


class LabelWriter:
    """Writes the detections from `threshold` up as annotations, in labels/ under `output`.

    If there are videos, their frames go to images/, and so do copies of the photos: a set has one folder of images.
    """

    def __init__(self, output: Path, format: str, names: Sequence[str], model: Detector, threshold: float) -> None:
        self._folder, self._format, self._model, self._threshold = output / "labels", format, model, threshold
        require_room(format, [_frame_name(name, 0) if is_video(Path(name)) else name for name in names], self._folder)
        self._image_folder = output / "images" if any(is_video(Path(name)) for name in names) else None
        if self._image_folder and self._image_folder.is_dir() and any(self._image_folder.iterdir()):
            raise UserError(f"{self._image_folder} is not empty, and the frames go there. Choose another output=.")
        self._images, self._boxes = _Spool(output), 0

    def add(self, prediction: Prediction) -> None:
        source, found = prediction.input, prediction.detections.at_least(self._threshold)
        name = _frame_name(source.name, source.frame.number) if source.frame else source.name
        if self._image_folder:
            _save_image(source, self._image_folder / name)
        height, width = source.image.original_size
        objects = list(zip(found.labels.tolist(), found.coco_boxes().tolist()))
        self._images.append(Labelled(source.id, name, width, height, objects, found.masks))
        self._boxes += len(objects)

    def close(self) -> None:
        try:
            if self._images:
                write_labels(self._format, self._images, self._model.classes, self._model.category_ids, self._folder)
                images = f", and their images in {self._image_folder}" if self._image_folder else ""
                log.info(
                    f"{self._boxes:,} boxes with a score of {self._threshold:g} or more are in {self._folder}{images}"
                )
        finally:
            self._images.close()


class _Spool:
    """A list in a temporary file, so that a long video's labels take no memory. Fill it first, and then read it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` does)
        except OSError as error:
            raise write_error(folder, error) from error

    def append(self, image: Labelled) -> None:
        try:
            pickle.dump(image, self._file)
        except OSError as error:
            raise write_error(self._folder, error) from error
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Labelled]:
        try:
            self._file.seek(0)  # which also writes what is still buffered
        except OSError as error:
            raise write_error(self._folder, error) from error
        for _ in range(self._count):
            yield pickle.load(self._file)

    def close(self) -> None:
        with suppress(OSError):  # a full disk, which has been reported
            self._file.close()


def _frame_name(video: str, number: int) -> str:
    """Return a frame's path among the images. It repeats the video's name, since some tools drop the folders."""
    return f"{video}/{PurePosixPath(video).stem[:50]}_{number:06d}.jpg"


def _save_image(source: Input, path: Path) -> None:
    with atomic_write(path) as partial:
        if source.path and not source.frame:
            shutil.copyfile(source.path, partial)
        else:
            Image.fromarray(source.image.pixels.permute(1, 2, 0).numpy()).save(partial, quality=95)
