"""`detector predict`: detections and pictures for images without annotations."""

import glob
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from detector.config.inference import PredictConfig
from detector.data.images import IMAGE_SUFFIXES, read_image
from detector.errors import UserError
from detector.inference.predictor import detect_images, open_detector
from detector.reports.pictures import draw_boxes
from detector.reports.progress import track
from detector.runtime.files import atomic_write, write_json
from detector.runtime.paths import output_folder
from detector.runtime.prefetch import prefetch

_DRAWN_SCORE = 0.5
_SMALLEST_PICTURE = 512  # pixels; smaller images are enlarged, so that names do not cover the objects


def predict(config: PredictConfig, model_overrides: Mapping[str, Any]) -> None:
    paths = _find_images(config)
    model, device, precision = open_detector(config, model_overrides)
    folder, common = output_folder(config.output), os.path.commonpath([path.absolute().parent for path in paths])
    threshold = config.draw_threshold
    if threshold is None:
        threshold = model_overrides.get("score_threshold", _DRAWN_SCORE)

    rows, failures = [], 0
    workers = config.data.workers if len(paths) > 1 else 0
    with prefetch(partial(_read, config.data.exif), paths, workers, pin=device.type == "cuda") as images:
        for path, image_id, image in zip(track(paths, "image"), _image_ids(paths), images):
            if isinstance(image, str):
                tqdm.write(f"Skipped: {image}")
                failures += 1
                continue
            boxes, scores, labels = detect_images(model, [image], device, precision)[0]
            name = path.absolute().relative_to(common).as_posix()
            xywh = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1).astype(float).round(3)
            rows += [
                {"image_id": image_id, "category_id": model.category_ids[label - 1], "bbox": box, "score": score}
                | {"file_name": name, "category_name": model.classes[label - 1]}
                for box, score, label in zip(xywh.tolist(), scores.tolist(), labels.tolist())
            ]
            if config.pictures:
                drawn, zoom = scores >= threshold, max(1, _SMALLEST_PICTURE // max(image.shape[1:]))
                enlarged = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
                picture = draw_boxes(enlarged, boxes[drawn] * zoom, labels[drawn], model.classes, scores[drawn])
                suffix = "" if path.suffix.lower() in (".jpg", ".jpeg", ".png") else ".jpg"
                with atomic_write(folder / "pictures" / (name + suffix)) as partial_file:
                    picture.save(partial_file, quality=90)
    if failures == len(paths):
        raise UserError(f"source: no image in {config.source} can be read.")
    write_json(folder / "detections.json", rows, indent=None)
    unread = f", {failures} unreadable" if failures else ""
    print(f"{len(rows):,} detections in {len(paths) - failures:,} images{unread}. Wrote {folder}")


def _find_images(config: PredictConfig) -> list[Path]:
    if not config.source:
        raise UserError("source is not set. Name an image, a folder, or a quoted glob like source='photos/*.jpg'.")
    source = Path(config.source).expanduser()
    pictures = Path(config.output, "pictures").expanduser().resolve() if config.output else None
    if source.is_file():
        found = [source]
    else:
        pattern = f"{glob.escape(str(source))}/**" if source.is_dir() else str(source)
        matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
        found = sorted(path for path in matches if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir())
    # What lies where the pictures go is an earlier result, or would be overwritten.
    paths = [path for path in found if pictures not in path.resolve().parents]
    if found and not paths:
        raise UserError(f"source: {source} lies in {pictures}, where the pictures go. Set output= to another folder.")
    if not paths:
        raise UserError(f"source: there is no image at {source}.")
    return paths


def _image_ids(paths: list[Path]) -> list[int]:
    """The files' own numbers where they are named as COCO's are, or else their places in the list, from 1."""
    numbers = [int(path.stem) for path in paths if path.stem.isdecimal()]
    return numbers if len(set(numbers)) == len(paths) else list(range(1, len(paths) + 1))


def _read(exif: str, path: Path) -> Tensor | str:
    """The image, or why it cannot be read."""
    try:
        return read_image(path, exif)
    except UserError as error:
        return str(error).partition("\n")[0]
