"""From the `data.*` keys to a training and a validation split that are ready to use."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from detector.config.data import DataConfig
from detector.data.annotations import Annotations, Category, clean_name
from detector.data.formats.coco import read_coco
from detector.data.formats.layouts import find_own_validation, find_source, image_folders, validation_twins
from detector.data.formats.parsing import naming_unreadable_paths
from detector.data.formats.source import Reading, Source
from detector.data.formats.voc import read_voc
from detector.data.formats.yolo import read_yolo
from detector.data.problems import some
from detector.errors import UserError

_READERS = {"COCO": read_coco, "VOC": read_voc, "YOLO": read_yolo}


@dataclass(frozen=True)
class Splits:
    train: Annotations
    val: Annotations
    problems: list[str]


@naming_unreadable_paths()
def load_splits(config: DataConfig, seed: int, decode: bool = False) -> Splits:
    """Read and check both splits. `decode` reads every pixel, and not only each image's header and end."""
    images: Literal["probed", "decoded"] = "decoded" if decode else "probed"
    train_source = _source(config, "train")
    val_source = _source(config, "val") if config.val else find_own_validation(train_source, config.encoding)
    train, problems = _read(train_source, "train", config, images)
    if not train.all_targets()[2].any():
        fix = "Check that the labels belong to these images, and are laid out as docs/data.md shows."
        raise UserError("\n".join([f"data.train: {train.source} has no boxes to train on.", *problems, fix]))
    if val_source is None:
        train, val, note = _hold_out(train, seed)
        return Splits(train, val, [*problems, note])

    if val_source == train_source:
        config = replace(config, val_images=config.val_images or config.images)
    val, val_problems = _read(val_source, "val", config, images)
    if not val.labelled:
        raise UserError(f"data.val: {val.source} has no boxes to score against.\nName a labelled split.")
    problems += val_problems
    if not config.val and val_source.path != train_source.path:
        problems.append(f"val: data.val is not set, so the export's own split is used: {val_source.path}")
    if shared := len(set(map(os.path.normpath, train.paths)) & set(map(os.path.normpath, val.paths))):
        problems.append(f"val: images that are in train too, which flatters the score: {shared:,}")
    return Splits(train, _match_classes(val, train.classes, problems), problems)


@naming_unreadable_paths()
def load_val(config: DataConfig, classes: Sequence[str] | None) -> tuple[Annotations, list[str]]:
    """Read `data.val` for a model with these classes. None means a results file is scored, which needs no images."""
    config = replace(config, val_images=config.val_images or config.images)
    val, problems = _read(_source(config, "val"), "val", config, "unused" if classes is None else "probed")
    return val if classes is None else _match_classes(val, classes, problems), problems


def _read(
    source: Source, split: str, config: DataConfig, images: Literal["unused", "probed", "decoded"]
) -> tuple[Annotations, list[str]]:
    train_folder, likely = _folder(config, "images"), image_folders(source.path)
    if split == "train":
        reading = Reading(config, images, "data.images", train_folder, likely)
    else:
        likely = [*validation_twins(train_folder), train_folder, *likely] if train_folder else likely
        reading = Reading(config, images, "data.val_images (or data.images)", _folder(config, "val_images"), likely)
    annotations, problems = _READERS[source.format](source, reading), reading.problems
    spellings = Counter(name.casefold() for name in annotations.classes)
    for name in annotations.classes:
        if spellings[name.casefold()] > 1:
            problems.add("classes that differ only in letter case, kept apart", name)
    return annotations, problems.lines(split)


def _source(config: DataConfig, split: str) -> Source:
    value = getattr(config, split)
    if not value:
        demo = "\nexperiment=demo trains on a generated set." if split == "train" else ""
        raise UserError(
            f"No data: set data.{split} to an annotation file or an export's folder (COCO, Pascal VOC or YOLO).{demo}"
        )
    return find_source(_resolve(config, value), split, config.encoding)


def _folder(config: DataConfig, key: str) -> Path | None:
    value = getattr(config, key)
    if value and not _resolve(config, value).is_dir():
        raise UserError(f"data.{key}: {_resolve(config, value)} is not a folder.\nName the folder of the images.")
    return _resolve(config, value) if value else None


def _resolve(config: DataConfig, value: str) -> Path:
    return Path(*map(os.path.expanduser, (config.root or "", value))).absolute()


def _hold_out(annotations: Annotations, seed: int) -> tuple[Annotations, Annotations, str]:
    """A seeded tenth. Roboflow's augmented copies of a picture, NAME.rf.HASH.jpg, stay on one side."""
    boxed_images = annotations.box_images()[annotations.all_targets()[2]]
    groups = np.unique(np.char.partition(annotations.paths, b".rf.")[:, 0], return_inverse=True)[1]
    if len(set(groups[boxed_images])) < 2:  # such as frames that were all uploaded under one name
        groups = np.arange(len(annotations))
    with_boxes = np.unique(groups[boxed_images])
    if len(with_boxes) < 2:
        return annotations, annotations, "val: too few images to hold any out, so the score is of the training images"
    order = np.random.default_rng(seed % 2**64).permutation(groups.max() + 1)
    # Each side needs boxes: of the pictures that have some, val gets the first and train the last.
    first, *_, last = order[np.isin(order, with_boxes)]
    candidates = [first, *order[(order != first) & (order != last)]]
    held = np.isin(groups, candidates[: max(1, round(len(order) / 10))])
    note = f"val: no validation split was found, so a tenth of train is held out by seed {seed}: {held.sum():,} images"
    return annotations.select(~held), annotations.select(held), note


def _match_classes(val: Annotations, classes: Sequence[str], problems: list[str]) -> Annotations:
    if not val.categories:  # a bare list of images: its results carry the model's labels
        problems.append("val: the file names no categories, so results carry the model's labels, from 1")
        val = replace(val, categories=tuple(Category(label, clean_name(name)) for label, name in enumerate(classes, 1)))
    own_names = val.classes
    val = replace(val, classes=tuple(classes))
    if not val.category_labels.any():
        raise UserError(
            f"data.val: no class of {val.source} ({some(own_names)}) is among the model's ({some(classes)}).\n"
            "Classes are matched by name: rename them, or name another file."
        )
    counts = np.bincount(val.box_categories, minlength=len(val.categories))
    unknown = [
        f"{category.name} ({count:,} boxes)"
        for category, label, count in zip(val.categories, val.category_labels, counts)
        if label == 0
    ]
    if unknown:
        problems.append(f"val: classes that the model does not have, whose boxes count as missed: {some(unknown)}")
    return val
