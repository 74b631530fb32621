"""All the files that `predict` writes, kept in step: however the command ends, they end at the same image."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, nullcontext
from typing import Any

from detector.config.inference import PredictConfig
from detector.inference.predictor import Prediction, Predictor
from detector.inference.sources.image_files import Skipped, SourceFile
from detector.inference.sources.video import is_video
from detector.inference.writers.counts import COUNTS, CountsWriter
from detector.inference.writers.growing_file import GrowingList
from detector.inference.writers.labels import IMAGES, LABELS, adding_image, label_writer, require_own_files
from detector.inference.writers.picture_writer import PictureWriter, picture_names
from detector.inference.writers.track_tables import CROSSINGS_CSV, TRACKS_CSV, TrackTables
from detector.portable.images import read_options
from detector.runtime.outputs import Outputs
from detector.runtime.threads import Threads

_DETECTIONS = "detections.json"


class Results:
    """Entering takes the output folder. detections.json gets every detection, and the other files those that count.

    `live` is the name of a camera or a stream, which stands in the place of `files`.
    """

    def __init__(
        self, config: PredictConfig, files: Sequence[SourceFile], predictor: Predictor, skipped: Skipped, live: str = ""
    ) -> None:
        model, names = predictor.model, [file.name for file in files]
        has_videos = bool(live) or any(is_video(file.path) for file in files)
        self._renumbered, self._counted_score = predictor.renumbered, predictor.counted_score
        self._classes, self._ids = model.classes, model.category_ids
        if choice := predictor.choice:
            self._classes, self._ids = choice.names, [model.category_ids[label - 1] for label in choice.model_labels]
        self._saves_images = bool(config.labels and has_videos)
        pictures = {live: f"pictures/{live}.mp4"} if live else picture_names(names)
        pictures = pictures if config.pictures else {}
        claimed = [_DETECTIONS, COUNTS, *pictures.values(), *[IMAGES] * self._saves_images]
        claimed += [TRACKS_CSV] * config.is_tracking + [CROSSINGS_CSV] * bool(config.line)
        if config.labels:
            require_own_files(config.labels, names)
            claimed.append(LABELS)
        inputs = [config.checkpoint, *(file.path for file in files)]
        self.outputs = outputs = Outputs(config.output, "predict", claimed, inputs)
        self._detections = GrowingList(outputs, _DETECTIONS, "[", "\n]\n")
        self._counts = CountsWriter(outputs, self._classes, has_videos)
        self._labels = (
            label_writer(outputs, config.labels, self._classes, self._ids, self._saves_images, model.config)
            if config.labels
            else None
        )
        self.tracks = TrackTables(outputs, bool(config.line)) if config.is_tracking else None
        options = read_options(model.config, config.data.exif)
        self._pictures = (
            PictureWriter(outputs, pictures, self._classes, options, skipped, bool(live)) if pictures else None
        )
        self.objects = self.images = self.frames = 0  # that are written
        self.videos: set[str] = set()
        self._order, self._end = threading.Condition(), math.inf  # no image from this number on is written

    def __enter__(self) -> "Results":
        self._cleanup = ExitStack()
        self._cleanup.enter_context(self.outputs)
        for writer in filter(None, (self._pictures, self._labels, self.tracks)):
            self._cleanup.callback(writer.close)
        self._cleanup.callback(self._end_at, 0)  # a second Ctrl-C does not wait for the threads
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def write(self, predictions: Iterable[Prediction], threads: Threads) -> None:
        """Write each as it comes. If `predictions` raises, those before that are still written."""

        def numbered() -> Iterator[tuple[int, Prediction]]:
            for number, (source, found) in enumerate(predictions):
                self._detections.create()  # the first removes an earlier result, before any thread writes
                yield number, Prediction(source, self._renumbered(found))

        for _ in threads.map(self._write_one, numbered(), lambda item: math.prod(item[1].input.image.original_size)):
            pass

    def _write_one(self, item: tuple[int, Prediction]) -> None:
        """Do the slow work beside other threads, and then add to the growing files in order."""
        number, prediction = item
        try:
            source, found = prediction
            counted = drawn = Prediction(source, found.at_least(self._counted_score).with_columns(track_ids=None))
            if self.tracks and source.frame:
                drawn = Prediction(source, found.select(found.extra["track_ids"] >= 0))
            with ExitStack() as undone_on_error:
                frame = undone_on_error.enter_context(self._pictures.drawing(drawn)) if self._pictures else None
                if self._saves_images:
                    undone_on_error.enter_context(adding_image(self.outputs, source))
                with self._order:
                    self._order.wait_for(lambda: number == self.images + self.frames or number >= self._end)
                    if number >= self._end:
                        raise CancelledError
                    with (
                        self._detections.adding_items(self._rows(prediction)),
                        self._counts.adding(counted),
                        self.tracks.adding(prediction) if self.tracks else nullcontext(),
                    ):
                        if self._labels:
                            self._labels.add(counted)
                    if self._pictures:
                        self._pictures.add_frame(source, frame)
                    self._tally(counted)
                    self._order.notify_all()
        except BaseException:
            self._end_at(number)
            raise

    def _end_at(self, number: int) -> None:
        with self._order:
            self._end = min(self._end, number)
            self._order.notify_all()

    def _rows(self, prediction: Prediction) -> Iterator[dict[str, Any]]:
        """Yield the rows of detections.json, in COCO's results format."""
        source, found = prediction
        place = {"frame": source.frame.number, "time": source.frame.time} if source.frame else {}
        columns = found.coco_boxes().tolist(), found.scores.tolist(), found.labels.tolist(), found.json_fields()
        for box, score, label, fields in zip(*columns):
            row = {"image_id": source.id, "category_id": self._ids[label - 1], "bbox": box}
            row |= {"score": score, "file_name": source.name, **place, "category_name": self._classes[label - 1]}
            if "track_ids" in fields:
                row["track_id"] = fields.pop("track_ids")
            yield row | fields | row  # a column of the user's comes last, and replaces none of these

    def _tally(self, counted: Prediction) -> None:
        self.objects += len(counted.detections)
        if counted.input.frame:
            self.frames += 1
            self.videos.add(counted.input.name)
        else:
            self.images += 1
