"""pictures/: the photos and videos with their detections drawn."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from PIL import Image

from detector.errors import UserError
from detector.inference.predictor import Prediction
from detector.inference.sources.image_files import Skipped
from detector.inference.sources.inputs import Input
from detector.inference.sources.video import is_video
from detector.inference.tracking import TRACKS
from detector.inference.writers.growing_file import adding_file
from detector.inference.writers.track_overlay import draw_tracks
from detector.inference.writers.video_encoder import VideoEncoder
from detector.loading.decoding import to_picture
from detector.portable.images import decode_array
from detector.portable.pixels import ReadOptions, as_picture
from detector.reports.pictures import draw_detections
from detector.runtime.log import log
from detector.runtime.outputs import Outputs

_SMALLEST_PICTURE = 512  # pixels; smaller images are enlarged, so that names do not cover the objects
_LARGEST_PICTURE = 65_500  # JPEG's limit
_LONGEST_NAME = 255  # bytes


class PictureWriter:
    """`names` are as from `picture_names`. A picture that cannot be made is reported, and stops nothing."""

    def __init__(
        self,
        outputs: Outputs,
        names: Mapping[str, str],
        classes: Sequence[str],
        options: ReadOptions,
        skipped: Skipped,
        is_live: bool = False,
    ) -> None:
        self._outputs, self._names, self._skipped = outputs, names, skipped
        self._classes, self._options, self._is_live = classes, options, is_live
        self._video: Path | None = None  # the source that is being drawn
        self._encoder: VideoEncoder | None = None  # unless it has failed
        self._open_video = ExitStack()

    @contextmanager
    def drawing(self, prediction: Prediction) -> Iterator[Image.Image | None]:
        """Save a photo's picture, or yield a frame's for `add_frame`. Several threads may do this at once."""
        source, frame = prediction.input, None
        with ExitStack() as saved:
            with self._reporting(source.path):
                if source.frame:
                    frame = self._draw(prediction)
                else:
                    saved.enter_context(
                        adding_file(self._outputs, self._names[source.name], partial(self._save, prediction))
                    )
            yield frame

    def add_frame(self, source: Input, picture: Image.Image | None) -> None:
        """Take what `drawing` yielded for each image, in order."""
        if is_new_file := source.path != self._video:
            self.close()
        if picture is None or source.frame is None:
            return
        self._video = source.path
        with self._reporting(source.path):
            if is_new_file:
                path = self._open_video.enter_context(self._outputs.writing(self._names[source.name]))
                encoder = VideoEncoder(path, picture.size, source.frame.interval, self._is_live)
                self._encoder = self._open_video.enter_context(closing(encoder))
            if self._encoder:
                try:
                    self._encoder.add(picture, source.frame)
                except UserError:
                    self._encoder = None
                    with suppress(UserError):  # the same fault again
                        self._open_video.close()
                    raise

    def close(self) -> None:
        """Finish the video that is being drawn."""
        self._encoder = None
        with self._reporting(self._video):
            self._open_video.close()

    def _draw(self, prediction: Prediction) -> Image.Image:
        source, found = prediction
        if source.path and source.image.reduction > 1:  # the model saw a JPEG that was decoded smaller
            picture = as_picture(decode_array(source.path, replace(self._options, size_limits=None))[0])
        else:
            picture = to_picture(source.image.pixels)
        if (zoom := _SMALLEST_PICTURE // max(picture.size)) > 1:
            picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
            found = found.scaled(zoom)
        picture = draw_detections(picture, found, self._classes)
        if tracks := found.of_image.get(TRACKS):
            draw_tracks(picture, tracks, self._classes, max(zoom, 1))
        return picture

    def _save(self, prediction: Prediction, path: Path) -> None:
        picture = self._draw(prediction)
        if max(picture.size) > _LARGEST_PICTURE:
            picture.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
        picture.save(path, quality=90, compress_level=1)  # for a PNG, the default level takes three times as long

    @contextmanager
    def _reporting(self, path: Path | None) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError) as error:
            assert path
            log.info(f"No picture: {error if isinstance(error, UserError) else f'{path} does not fit in memory.'}")
            self._skipped.add(path, "Only the picture is missing.")


def picture_names(names: Sequence[str]) -> dict[str, str]:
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
        pictures[name] = f"pictures/{picture}"
    return pictures
