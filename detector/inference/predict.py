"""`detector predict`: detections, counts, pictures and labels for images and videos."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from detector.config.inference import PredictConfig
from detector.config.layers import Resolved
from detector.errors import Interrupted, UserError
from detector.inference.predictor import Prediction, Predictor
from detector.inference.sources.image_files import Skipped, SourceFile, list_files
from detector.inference.sources.inputs import Input
from detector.inference.sources.read_ahead import read_files
from detector.inference.sources.video import is_video
from detector.inference.writers.result_files import Results
from detector.portable.images import read_options
from detector.runtime.log import log
from detector.runtime.stop import Stop
from detector.runtime.threads import Threads


def predict_files(resolved: Resolved[PredictConfig], stop: Stop) -> None:
    """Run the command. Whatever ends it early, the files hold the images and frames that were finished.

    If anything was skipped, it raises a `UserError` once the rest is written.
    """
    config, skipped = resolved.config, Skipped()
    if not config.source:
        raise UserError(
            "source is not set. Name an image, a video, a folder, or a quoted glob like source='photos/*.jpg'."
        )
    files = list_files(Path(config.source), skipped)
    predictor = Predictor.open(resolved)
    threads = Threads.beside(predictor.device, predictor.batch_size, config.data.workers)
    options = read_options(predictor.model.config, config.data.exif)

    def skip(source: Input, reason: str) -> None:
        assert source.path
        skipped.report(source.path, f"{source.path}{source.frame_suffix}: {reason}")

    with Results(config, files, predictor, skipped) as results:
        folder = results.outputs.folder
        try:
            with closing(read_files(files, options, config.frame_step, threads, skipped)) as inputs:
                results.write(_interruptible(predictor.stream(predictor.batches(inputs), skip), stop), threads)
        except BaseException:
            log.info(f"Stopped after {_amount(results, files, with_total=True)}. What was found is in {folder}")
            raise
    if not results.images + results.frames:
        kind = "image or video" if any(is_video(file.path) for file in files) else "image"
        raise UserError("\n".join([f"source: no {kind} in {config.source} can be used.", *skipped.lines()]))
    for line in skipped.lines():
        log.info(line)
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
    if images < len(files):
        parts.append(f"{_several(results.frames, 'frame')} of {_several(len(results.videos), 'video')}")
    return " and ".join(parts)


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
