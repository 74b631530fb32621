"""`detector predict`: detections and pictures for images without annotations."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from detector.config.inference import PredictConfig
from detector.data.images import read_image
from detector.errors import UserError, advice_on_memory
from detector.inference.detections import coco_boxes
from detector.inference.predictor import Predictor
from detector.inference.sources import find_images
from detector.model.faster_rcnn import FasterRCNN
from detector.reports.pictures import draw_boxes
from detector.reports.progress import track
from detector.runtime.files import atomic_write, write_json
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.runtime.prefetch import prefetch

_DRAWN_SCORE = 0.5
_SMALLEST_PICTURE = 512  # pixels; smaller images are enlarged, so that names do not cover the objects


@advice_on_memory("model.test_proposals")
def predict_files(config: PredictConfig, model_keys: Mapping[str, Any]) -> None:
    paths = _find_images(config)
    predictor = Predictor.open(config, model_keys)
    folder, common = output_folder(config.output), os.path.commonpath([path.absolute().parent for path in paths])
    threshold = config.draw_threshold
    if threshold is None:
        threshold = model_keys.get("score_threshold", _DRAWN_SCORE)

    rows, failures = [], 0
    workers = config.data.workers if len(paths) > 1 else 0
    read = partial(_read, config.data.exif, predictor.model.config.contrast)
    with prefetch(read, paths, workers, pin=predictor.device.type == "cuda") as images:
        for path, image_id, image in zip(track(paths, "image"), _image_ids(paths), images):
            if isinstance(image, str):
                log.info(f"Skipped: {image}")
                failures += 1
                continue
            [found] = predictor([image])
            name = path.absolute().relative_to(common).as_posix()
            rows += _rows(found, predictor.model, image_id, name)
            if config.pictures:
                _write_picture(image, found, predictor.model.classes, threshold, folder / "pictures" / name)
    if failures == len(paths):
        raise UserError(f"source: no image in {config.source} can be read.")
    write_json(folder / "detections.json", rows, indent=None)
    unread = f", {failures} unreadable" if failures else ""
    log.info(f"{len(rows):,} detections in {len(paths) - failures:,} images{unread}. Wrote {folder}")


def _rows(found: Mapping[str, Tensor], model: FasterRCNN, image_id: int, name: str) -> list[dict[str, Any]]:
    columns = coco_boxes(found["boxes"]).tolist(), found["scores"].tolist(), found["labels"].tolist()
    return [
        {"image_id": image_id, "category_id": model.category_ids[label - 1], "bbox": box, "score": score}
        | {"file_name": name, "category_name": model.classes[label - 1]}
        for box, score, label in zip(*columns)
    ]


def _write_picture(
    image: Tensor, found: Mapping[str, Tensor], classes: list[str], threshold: float, path: Path
) -> None:
    drawn, zoom = found["scores"] >= threshold, max(1, _SMALLEST_PICTURE // max(image.shape[1:]))
    enlarged = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
    boxes, labels, scores = (found[key][drawn] for key in ("boxes", "labels", "scores"))
    picture = draw_boxes(enlarged, boxes * zoom, labels, classes, scores)
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        path = path.with_name(f"{path.name}.jpg")
    with atomic_write(path) as partial_file:
        picture.save(partial_file, quality=90)


def _find_images(config: PredictConfig) -> list[Path]:
    if not config.source:
        raise UserError("source is not set. Name an image, a folder, or a quoted glob like source='photos/*.jpg'.")
    pictures = Path(config.output, "pictures").expanduser().resolve() if config.output else None
    # What lies where the pictures go is an earlier result, or would be overwritten.
    paths = [path for path in find_images(Path(config.source)) if pictures not in path.resolve().parents]
    if not paths:
        raise UserError(f"source: {config.source} lies in {pictures}, where the pictures go. Choose another output=.")
    return paths


def _image_ids(paths: list[Path]) -> list[int]:
    """The files' own numbers where they are named as COCO's are, or else their places in the list, from 1."""
    numbers = [int(path.stem) for path in paths if path.stem.isdecimal()]
    return numbers if len(set(numbers)) == len(paths) else list(range(1, len(paths) + 1))


def _read(exif: str, contrast: str | None, path: Path) -> Tensor | str:
    """The image, or why it cannot be read."""
    try:
        return read_image(path, exif, contrast)
    except UserError as error:
        return str(error).partition("\n")[0]
