"""The sources that are read ahead of the model: a list of files, and a labelled split."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count

import torch

from detector.config.data import DataConfig
from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations
from detector.errors import UserError
from detector.inference.sources.image_files import Skipped, SourceFile
from detector.inference.sources.inputs import Input, frames_of
from detector.inference.sources.video import PARTLY_READ, VideoReader, is_video
from detector.loading.decoding import DecodedImage, decode_image
from detector.loading.loader import same_shape_groups
from detector.portable.images import opened_raster, read_options
from detector.portable.pixels import ReadOptions
from detector.reports.progress import track
from detector.runtime import ranks
from detector.runtime.log import ANY_RANK, log
from detector.runtime.prefetch import Prefetcher
from detector.runtime.threads import Threads


def read_files(
    files: Sequence[SourceFile], options: ReadOptions, frame_step: int, threads: Threads, skipped: Skipped
) -> Generator[Input, None, None]:
    """Yield each image and frame. A file that cannot be read is reported and skipped."""
    images = [file for file in files if not is_video(file.path)]
    frame_ids = count(max(file.id for file in files) + 1)
    with closing(threads.map(partial(_read_image, options), images, _pixel_count)) as results:
        for file in track(files, "image" if len(images) == len(files) else "file", visible=len(files) > 1):
            if is_video(file.path):
                try:
                    yield from _read_video(file, options, frame_step, frame_ids, threads, skipped)
                except UserError as error:
                    skipped.report(file.path, error)
            elif isinstance(result := next(results), Input):
                yield result
            else:
                skipped.report(file.path, result)


class SplitSource:
    """This rank's share of a split. It can be read many times, and keeps its workers until `close`."""

    def __init__(self, split: Annotations, model: ModelConfig, data: DataConfig, device: torch.device) -> None:
        self.split, self.options = split, read_options(model)
        groups = same_shape_groups(split, model.min_size, model.max_size, 1 if model.tile else data.val_batch_size)
        self._groups = groups[ranks.index() :: ranks.count()]  # an image is in the same batch on any number of ranks
        read = partial(_read_group, split, self.options, data.skip_unreadable)
        self._prefetcher = Prefetcher(read, self._groups, data.workers, pin=device.type == "cuda")

    def __iter__(self) -> Iterator[list[Input]]:
        progress = track(self._groups, "val", visible=ranks.index() == 0)
        for _, (inputs, faults) in zip(progress, self._prefetcher):
            for fault in faults:
                log.warning(f"val: left out, since {fault}", extra=ANY_RANK)
            if inputs:
                yield inputs

    def close(self) -> None:
        self._prefetcher.close()


def _read_image(options: ReadOptions, file: SourceFile) -> Input | str:
    """Return the input, or why it cannot be read."""
    try:
        return Input(decode_image(file.path, options), file.path, file.id, file.name)
    except UserError as error:
        return str(error)


def _pixel_count(file: SourceFile) -> int:
    with suppress(UserError), opened_raster(file.path) as image:
        return image.width * image.height * max(3, image.bands) // 3  # as of RGB, for the memory that they take
    return 0


def _read_video(
    file: SourceFile, options: ReadOptions, frame_step: int, ids: Iterator[int], threads: Threads, skipped: Skipped
) -> Iterator[Input]:
    with closing(VideoReader(file.path)) as video:
        progress = track(range(math.ceil(video.estimated_frames() / frame_step)), f"{file.path.name[-40:]}: frame")
        frames, one_thread = frames_of(video, options, frame_step), replace(threads, count=min(1, threads.count))
        with closing(one_thread.map(lambda _: next(frames, None), count(), lambda _: video.pixel_count)) as ahead:
            while frame := next(ahead):
                next(progress, None)  # the estimate may be too low
                yield frame._replace(id=next(ids), name=file.name)
        if not video.is_whole:
            skipped.add(file.path, PARTLY_READ)


def _read_group(
    split: Annotations, options: ReadOptions, skip_unreadable: bool, indices: list[int]
) -> tuple[list[Input], list[str]]:
    """Return the inputs, and for each image that is skipped the reason."""
    inputs, faults = [], []
    for index in indices:
        try:
            inputs.append(Input(DecodedImage.of(*split.decode(index, options)), split.path(index), index))
        except UserError as error:
            if not skip_unreadable:
                raise UserError(f"{error}\ndata.skip_unreadable=true leaves out such images.") from error
            faults.append(str(error))
    return inputs, faults
