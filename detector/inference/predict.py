"""`detector predict`: detections, counts, pictures and labels for images and videos."""

from contextlib import ExitStack, closing
from pathlib import Path

from detector.config.inference import PredictConfig
from detector.config.layers import Resolved
from detector.errors import Interrupted, UserError
from detector.inference.onnx_detector import Detector
from detector.inference.predictor import Predictor
from detector.inference.sources.image_files import SourceFile, list_files
from detector.inference.sources.read_ahead import read_files
from detector.inference.sources.video import is_video
from detector.inference.writers.counts import CountsWriter
from detector.inference.writers.label_writer import LabelWriter
from detector.inference.writers.writer import PictureWriter, ResultsWriter, Tally, Writer
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.runtime.stop import Stop

_DRAWN_SCORE = 0.5


def predict_files(resolved: Resolved[PredictConfig], stop: Stop) -> None:
    """Run the command. Whatever ends it early, the files hold the images and frames that were finished."""
    config = resolved.config
    if not config.source:
        raise UserError(
            "source is not set. Name an image, a video, a folder, or a quoted glob like source='photos/*.jpg'."
        )
    files = list_files(Path(config.source), Path(config.output, "pictures") if config.output else None)
    predictor = Predictor.open(resolved)
    folder, tally = output_folder(config.output), Tally(predictor.model.config.max_detections)
    writers = [tally, *_writers(resolved, predictor.model, [file.name for file in files], folder)]
    source = read_files(files, predictor.model.config, config, predictor.device)

    try:
        with ExitStack() as cleanup:
            for writer in reversed(writers):
                cleanup.callback(writer.close)
            for prediction in predictor.stream(cleanup.enter_context(closing(source)), skip_too_large=True):
                stop.deferred = True  # so that all files end at the same image
                for writer in writers:
                    writer.add(prediction)
                if stop.signal:
                    raise Interrupted(stop.signal)
                stop.deferred = False
            stop.deferred = True  # the files are being closed
    except BaseException:
        log.info(f"Stopped after {_amount(tally, files, with_total=True)}. What was found is in {folder}")
        raise
    unreadable = len(files) - tally.images - tally.videos
    if unreadable == len(files):
        kind = "image or video" if any(is_video(file.path) for file in files) else "image"
        raise UserError(f"source: no {kind} in {config.source} can be used.")
    skipped = f", {unreadable:,} unreadable" if unreadable else ""
    log.info(f"{tally.detections:,} detections in {_amount(tally, files)}{skipped}. Wrote {folder}")
    if stop.signal:
        raise Interrupted(stop.signal)


def _amount(tally: Tally, files: list[SourceFile], with_total: bool = False) -> str:
    """Say how much has been predicted, as in "3 images and 250 frames of 1 video"."""
    images = sum(not is_video(file.path) for file in files)
    parts = []
    if images:
        parts.append(f"{tally.images:,} of {images:,} images" if with_total else f"{tally.images:,} images")
    if images < len(files):
        parts.append(f"{tally.frames:,} frames of {tally.videos:,} video{'s' * (tally.videos != 1)}")
    return " and ".join(parts)


def _writers(resolved: Resolved[PredictConfig], model: Detector, names: list[str], folder: Path) -> list[Writer]:
    config, threshold = resolved.config, resolved.config.draw_threshold
    if threshold is None:
        threshold = resolved.given_model_keys().get("score_threshold", _DRAWN_SCORE)
    has_videos = any(is_video(Path(name)) for name in names)
    writers: list[Writer] = [
        ResultsWriter(folder / "detections.json", model),
        CountsWriter(folder / "counts.csv", model.classes, threshold, has_videos),
    ]
    if config.labels:
        writers.append(LabelWriter(folder, config.labels, names, model, threshold))
    if config.pictures:
        writers.append(PictureWriter(folder / "pictures", names, model.classes, threshold))
    return writers
