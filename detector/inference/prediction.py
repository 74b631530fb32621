"""`detector predict`: detections and pictures for images without annotations."""

import os
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from detector.config.inference import PredictConfig
from detector.config.layers import Resolved
from detector.data.images import Limits, Reduced, read_reduced
from detector.errors import UserError, advice_on_memory
from detector.inference.detections import coco_boxes
from detector.inference.labels import Labelled, require_room, write_labels
from detector.inference.onnx_detector import Detector
from detector.inference.predictor import Predictor
from detector.inference.sources import find_images, source_folder
from detector.reports.pictures import draw_boxes
from detector.reports.progress import track
from detector.runtime.files import atomic_write, write_json
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.runtime.prefetch import prefetch

_DRAWN_SCORE = 0.5
_SMALLEST_PICTURE = 512  # pixels; smaller images are enlarged, so that names do not cover the objects
_LARGEST_PICTURE = 65_500  # JPEG's limit
_LONGEST_NAME = 255  # bytes
_SECONDS_BETWEEN_WRITES = 60  # what `kill -9` can cost


def predict_files(resolved: Resolved[PredictConfig]) -> None:
    """Whatever ends this early, detections.json holds the images that were finished."""
    config, model_keys = resolved.config, resolved.given_model_keys()
    root, paths = _find_images(config)
    predictor = Predictor.open(resolved)
    model, folder = predictor.model, output_folder(config.output)
    names = [path.relative_to(root).as_posix() for path in paths]
    image_ids, pictures = _image_ids(paths), _picture_names(names)
    threshold = config.draw_threshold
    if threshold is None:
        threshold = model_keys.get("score_threshold", _DRAWN_SCORE)
    if config.labels:
        require_room(config.labels, names, folder / "labels")

    finished: list[list[dict[str, Any]]] = []  # each image's rows
    labelled: list[Labelled] = []
    written_at = time.monotonic()
    try:
        with closing(_detect_each(predictor, paths, config)) as results:
            for index, (image, factor), found in results:
                finished.append(_rows(found, model, image_ids[index], names[index]))
                sure = {key: tensor[found["scores"] >= threshold] for key, tensor in found.items()}
                if config.labels:
                    objects = list(zip(sure["labels"].tolist(), coco_boxes(sure["boxes"]).tolist()))
                    size = factor * image.shape[2], factor * image.shape[1]
                    labelled.append(Labelled(image_ids[index], names[index], *size, objects))
                if config.pictures:
                    _write_picture(image, sure, model.classes, folder / "pictures" / pictures[index])
                if time.monotonic() - written_at > _SECONDS_BETWEEN_WRITES:
                    _write_detections(finished, folder)
                    written_at = time.monotonic()
        _write_detections(finished, folder)
    except BaseException:
        _write_detections(finished, folder)
        log.info(f"Stopped after {len(finished):,} of {len(paths):,} images. What was found is in {folder}")
        raise
    finally:
        if config.labels and labelled:
            write_labels(config.labels, labelled, model.classes, model.category_ids, folder / "labels")
            count = sum(len(one.objects) for one in labelled)
            log.info(f"{count:,} boxes with a score of {threshold:g} or more are in {folder / 'labels'}")
    if not finished:
        raise UserError(f"source: no image in {config.source} can be used.")
    _summarise(finished, len(paths), model.config.max_detections, folder)


def _detect_each(
    predictor: Predictor, paths: list[Path], config: PredictConfig
) -> Generator[tuple[int, Reduced, dict[str, Tensor]], None, None]:
    """Each image's index, pixels and detections. One that cannot be read, or does not fit in memory, is reported."""
    workers = config.data.workers if len(paths) > 1 else 0
    read = partial(_read, config, predictor.limits, predictor.model.config.contrast)
    with prefetch(read, paths, workers, pin=predictor.device.type == "cuda") as images:
        for index, result in zip(track(range(len(paths)), "image"), images):
            if isinstance(result, str):
                log.info(f"Skipped: {result}")
                continue
            reduced, image = result
            try:
                with advice_on_memory("model.test_proposals"):
                    [found] = predictor([reduced])
            except UserError as error:
                log.info(f"Skipped: {paths[index]}: {error}")
            else:
                yield index, image, found


def _write_detections(finished: list[list[dict[str, Any]]], folder: Path) -> None:
    if finished:  # or an earlier result would be replaced by nothing
        write_json(folder / "detections.json", [row for rows in finished for row in rows], indent=None)


def _summarise(finished: list[list[dict[str, Any]]], images: int, cap: int, folder: Path) -> None:
    if capped := [rows[0]["file_name"] for rows in finished if len(rows) == cap]:
        log.info(
            f"Images that hit the cap of {cap} detections, and may hold more: {len(capped):,}, such as {capped[0]}. "
            "Raise model.max_detections, and for crowded images model.test_proposals and model.test_candidates."
        )
    rest = f", {images - len(finished):,} unreadable" if len(finished) < images else ""
    log.info(f"{sum(map(len, finished)):,} detections in {len(finished):,} images{rest}. Wrote {folder}")


def _rows(found: Mapping[str, Tensor], model: Detector, image_id: int, name: str) -> list[dict[str, Any]]:
    columns = coco_boxes(found["boxes"]).tolist(), found["scores"].tolist(), found["labels"].tolist()
    return [
        {"image_id": image_id, "category_id": model.category_ids[label - 1], "bbox": box, "score": score}
        | {"file_name": name, "category_name": model.classes[label - 1]}
        for box, score, label in zip(*columns)
    ]


def _write_picture(image: Tensor, found: Mapping[str, Tensor], classes: list[str], path: Path) -> None:
    zoom = max(1, _SMALLEST_PICTURE // max(image.shape[1:]))
    enlarged = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
    picture = draw_boxes(enlarged, found["boxes"] * zoom, found["labels"], classes, found["scores"])
    picture.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
    try:
        with atomic_write(path) as partial_file:
            picture.save(partial_file, quality=90)
    except UserError as error:
        log.info(f"No picture: {error}")


def _picture_names(names: list[str]) -> list[str]:
    """For each image a name of its own, even where letter case does not count. JPEGs and PNGs keep theirs."""
    keeps_name = [name.lower().endswith((".jpg", ".jpeg", ".png")) for name in names]
    pictures, taken = list(names), {str(folder).casefold() for name in names for folder in PurePosixPath(name).parents}
    for index in sorted(range(len(names)), key=lambda index: not keeps_name[index]):
        wanted = picture = PurePosixPath(names[index] if keeps_name[index] else f"{names[index]}.jpg")
        number = 1
        while str(picture).casefold() in taken or len(os.fsencode(picture.name)) > _LONGEST_NAME:
            number += 1
            picture = wanted.with_stem(f"{wanted.stem[:50]}-{number}")
        taken.add(str(picture).casefold())
        pictures[index] = str(picture)
    return pictures


def _find_images(config: PredictConfig) -> tuple[Path, list[Path]]:
    """The folder that the images' names start from, and the images."""
    if not config.source:
        raise UserError("source is not set. Name an image, a folder, or a quoted glob like source='photos/*.jpg'.")
    pictures = Path(config.output, "pictures").expanduser().resolve() if config.output else None
    # What lies where the pictures go is an earlier result, or would be overwritten.
    paths = [path for path in find_images(Path(config.source)) if pictures not in path.resolve().parents]
    if not paths:
        raise UserError(f"source: {config.source} lies in {pictures}, where the pictures go. Choose another output=.")
    folder = source_folder(Path(config.source))
    root = folder.resolve() if ".." in folder.parts else folder.absolute()
    paths = [root / path.relative_to(folder) for path in paths]
    if any(".." in path.parts for path in paths):
        # A ".." after a wildcard would lead a picture out of the output folder, and may reach one file in two ways.
        paths = list(dict.fromkeys(path.parent.resolve() / path.name for path in paths))
        root = Path(os.path.commonpath([root.resolve(), *paths]))
    return root, paths


def _image_ids(paths: list[Path]) -> list[int]:
    """The files' own numbers where they are named as COCO's are, or else their places in the list, from 1."""
    numbers = [int(path.stem) for path in paths if path.stem.isdecimal()]
    return numbers if len(set(numbers)) == len(paths) else list(range(1, len(paths) + 1))


def _read(
    config: PredictConfig, limits: Limits | None, contrast: str | None, path: Path
) -> tuple[Reduced, Reduced] | str:
    """The image for the model and the one to draw on, or why it cannot be read."""
    try:
        reduced = read_reduced(path, limits, config.data.exif, contrast)
        in_full = config.pictures and reduced.factor > 1
        return reduced, read_reduced(path, None, config.data.exif, contrast) if in_full else reduced
    except UserError as error:
        return str(error).partition("\n")[0]
