"""`detector predict`: detections, pictures and labels for images without annotations."""

from contextlib import ExitStack, closing
from pathlib import Path

from detector.config.inference import PredictConfig
from detector.config.layers import Resolved
from detector.errors import UserError
from detector.inference.image_files import list_files
from detector.inference.onnx_detector import Detector
from detector.inference.predictor import Predictor
from detector.inference.sources import read_files
from detector.inference.writers import LabelWriter, PictureWriter, ResultsWriter, Tally, Writer
from detector.runtime.log import log
from detector.runtime.paths import output_folder

_DRAWN_SCORE = 0.5


def predict_files(resolved: Resolved[PredictConfig]) -> None:
    """Run the command. Whatever ends it early, the files hold the images that were finished."""
    config = resolved.config
    if not config.source:
        raise UserError("source is not set. Name an image, a folder, or a quoted glob like source='photos/*.jpg'.")
    files = list_files(Path(config.source), Path(config.output, "pictures") if config.output else None)
    predictor = Predictor.open(resolved)
    folder, tally = output_folder(config.output), Tally(predictor.model.config.max_detections)
    writers = [tally, *_writers(resolved, predictor.model, [file.name for file in files], folder)]
    source = read_files(files, predictor.model.config, config.data, predictor.device, config.pictures)

    try:
        with ExitStack() as cleanup:
            for writer in reversed(writers):
                cleanup.callback(writer.close)
            for prediction in predictor.stream(cleanup.enter_context(closing(source)), skip_too_large=True):
                for writer in writers:
                    writer.add(prediction)
    except BaseException:
        log.info(f"Stopped after {tally.images:,} of {len(files):,} images. What was found is in {folder}")
        raise
    if not tally.images:
        raise UserError(f"source: no image in {config.source} can be used.")
    skipped = f", {len(files) - tally.images:,} unreadable" if tally.images < len(files) else ""
    log.info(f"{tally.detections:,} detections in {tally.images:,} images{skipped}. Wrote {folder}")


def _writers(resolved: Resolved[PredictConfig], model: Detector, names: list[str], folder: Path) -> list[Writer]:
    config, threshold = resolved.config, resolved.config.draw_threshold
    if threshold is None:
        threshold = resolved.given_model_keys().get("score_threshold", _DRAWN_SCORE)
    writers: list[Writer] = [ResultsWriter(folder / "detections.json", model)]
    if config.labels:
        writers.append(LabelWriter(folder / "labels", config.labels, names, model, threshold))
    if config.pictures:
        writers.append(PictureWriter(folder / "pictures", names, model.classes, threshold))
    return writers
