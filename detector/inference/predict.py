"""`detector predict`: detections, counts, pictures and labels for images, videos and live sources."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from detector.config.inference import PredictConfig
from detector.config.layers import Resolved
from detector.errors import Interrupted, UserError
from detector.inference.predictor import Prediction, Predictor
from detector.inference.sources.image_files import Skipped, SourceFile, list_files
from detector.inference.sources.inputs import Input
from detector.inference.sources.live import LiveSource
from detector.inference.sources.read_ahead import read_files
from detector.inference.sources.video import PARTLY_READ, is_video
from detector.inference.tracking import Tracking
from detector.inference.writers.result_files import Results
from detector.inference.writers.track_tables import describe
from detector.portable.images import read_options
from detector.runtime.log import log
from detector.runtime.stop import Stop
from detector.runtime.threads import Threads


def predict_files(resolved: Resolved[PredictConfig], stop: Stop) -> None:
    """Run the command. Whatever ends it early, the files hold the images and frames that were finished.

    If anything was skipped, it raises a `UserError` once the rest is written.
    """
    config, skipped = resolved.config, Skipped()
    if config.source in (None, ""):
        raise UserError(
            "source is not set. Name an image, a video, a folder, or a quoted glob like source='photos/*.jpg'."
        )
    live = LiveSource.of(str(config.source))
    files = [] if live else list_files(Path(str(config.source)), skipped)
    if config.is_tracking and not (live or any(is_video(file.path) for file in files)):
        key = "line" if config.line else "track"
        raise UserError(f"{key} has no effect on photos, and {config.source} holds no video.")
    predictor = Predictor.open(resolved)
    tracking = Tracking(predictor, config.line) if config.is_tracking else None
    if live:  # a frame would grow old while it waited for a full batch, or for its turn to be written
        predictor.batch_size = config.batch_size or 1
    threads = Threads.beside(predictor.device, predictor.batch_size, config.data.workers)
    if live and threads.in_turns:
        threads = replace(threads, count=0)
    options = read_options(predictor.model.config, config.data.exif)

    def skip(source: Input, reason: str) -> None:
        assert source.path
        skipped.report(source.path, f"{source.path}{source.frame_suffix}: {reason}")

    step = config.frame_step
    inputs = live.inputs(options, step) if live else read_files(files, options, step, threads, skipped)
    with Results(config, files, predictor, skipped, live.name if live else "") as results:
        folder = results.outputs.folder
        try:
            with closing(inputs):
                predictions = predictor.stream(predictor.batches(inputs), skip)
                results.write(_interruptible(tracking.follow(predictions) if tracking else predictions, stop), threads)
        except BaseException:
            if files or results.frames:
                amount = _amount(results, files, with_total=True)
                log.info(f"Stopped after {amount}. {_tracked(results, config)}What was found is in {folder}")
            raise
    if live and not live.is_whole:
        skipped.add(Path(live.name), PARTLY_READ)
    if not results.images + results.frames:
        kind = "image or video" if any(is_video(file.path) for file in files) else "image"
        raise UserError(
            "\n".join([f"source: no {kind} in {live.shown if live else config.source} can be used.", *skipped.lines()])
        )
    for line in skipped.lines():
        log.info(line)
    if tracking:
        log.info(f"Read {_amount(results, files)}. {_tracked(results, config)}Wrote {folder}")
    else:
        log.info(
            f"{_several(results.objects, 'object')} with a score of {predictor.counted_score:.3g} or more "
            f"in {_amount(results, files)}. Wrote {folder}"
        )
    if stop.signal:
        raise Interrupted(stop.signal)
    if skipped:
        raise UserError(f"skipped {_several(len(skipped), 'file')}, wholly or in part. The rest is written.")


def _interruptible(predictions: Iterable[Prediction], stop: Stop) -> Iterator[Prediction]:
    """Let a signal end the reading and the model at once, but never the writing."""
    try:
        for prediction in predictions:
            stop.deferred = True
            yield prediction
            stop.deferred = False
            if stop.signal:
                raise Interrupted(stop.signal)
    finally:
        stop.deferred = True


def _amount(results: Results, files: list[SourceFile], with_total: bool = False) -> str:
    """Say how much has been written, as in "3 images and 250 frames of 1 video"."""
    images = sum(not is_video(file.path) for file in files)
    parts = []
    if images:
        parts.append(f"{results.images:,} of {images:,} images" if with_total else _several(results.images, "image"))
    if images < len(files) or not files:
        parts.append(f"{_several(results.frames, 'frame')} of {_several(len(results.videos), 'video')}")
    return " and ".join(parts)


def _tracked(results: Results, config: PredictConfig) -> str:
    """Give the totals by class, as in "Tracked 4 car. Crossed the line: car 2 down, 2 up. "."""
    if not results.tracks:
        return ""
    totals = results.tracks.totals()
    crossed = f"Crossed the line: {'; '.join(describe(totals, of_crossings=True)) or 'none'}. " if config.line else ""
    return f"Tracked {', '.join(describe(totals, of_crossings=False)) or 'no object'}. {crossed}"


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
