"""Masks as image files: a label image with a value for each object, a binary mask, or one file an object."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from detector.datasets.locate import files_in, folders_at, folders_in, split_of
from detector.datasets.problems import Problems, some
from detector.datasets.readers.entries import Entry, Instance, from_entries
from detector.datasets.readers.mask_files import MaskFile, read_mask_file
from detector.datasets.readers.mask_pairs import Pair, find_pairs, is_named_masks
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES, probe_image
from detector.portable.masks import Masks

LABEL_IMAGES = "label images"
_CLASS = "object"


def label_image_sources(folder: Path, splits: tuple[str, ...], whole: bool = True) -> list[Source]:
    """Find the subfolder of the first of these splits that has masks, or else the `whole` folder if it has any."""
    children = [child for home in folders_at(folder, (".", "images")) for child in folders_in(home)]
    named = [child for split in splits for child in children if split_of(child.name) == split]
    for place in named + [folder] * whole:
        if find_pairs(place):
            return [Source(LABEL_IMAGES, place)]
    holds_only_masks = whole and is_named_masks(folder) and files_in(folder, IMAGE_SUFFIXES)
    return [Source(LABEL_IMAGES, folder)] if holds_only_masks else []


def read_label_images(source: Source, reading: Reading) -> Parsed:
    pairs = _pairs(source.path, reading)
    _note_other_masks(pairs, reading)
    files, faults = {}, []
    for index, pair in enumerate(tqdm(pairs, desc="Reading masks", delay=2, leave=False, disable=None)):
        try:
            files[index] = _read_pair(pair, reading)
        except UserError as error:
            faults.append(str(error))
    _report(faults, len(pairs), source.path, reading)

    # Among label images, a file with one value has one object, which may be in pieces.
    is_binary_set = all(len(file.masks) <= 1 for file in files.values())
    entries = []
    for index, (masks, is_white) in files.items():
        pair = pairs[index]
        if not pair.file_per_object:
            masks = _objects(masks, is_binary_set or is_white, pair.masks[0], reading.problems)
        outlines = masks.rle() if reading.keeps_outlines else [None] * len(masks)
        boxes = [(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in masks.boxes().tolist()]
        objects = [Instance(_CLASS, box, outline=outline) for box, outline in zip(boxes, outlines)]
        entries.append(Entry(str(pair.image), masks.size, objects))
    return from_entries(source, entries, reading, [_CLASS])._replace(located=True)


def _pairs(folder: Path, reading: Reading) -> list[Pair]:
    """Pair the images in the folder, or else take it for the masks of images that lie elsewhere."""
    if pairs := find_pairs(folder):
        return pairs
    homes = [home for home in reading.image_folders if home != folder and files_in(home, IMAGE_SUFFIXES)]
    if pairs := next(filter(None, (find_pairs(home, folder) for home in homes)), []):
        return pairs
    raise UserError(
        f"{folder} may hold masks, but no images of the same names were found.\n"
        f"Set {reading.images_key} to the images' folder, or name the annotations."
    )


def _note_other_masks(pairs: list[Pair], reading: Reading) -> None:
    used = [file for pair in pairs for file in pair.masks]
    reading.files_read.update(used)
    for pair in pairs:
        for file in pair.passed_over:
            reading.problems.add("further masks of an image, left out", f"{file}, since {pair.masks[0]} is used")
            reading.files_read.add(file)
    for folder in sorted({file.parent for file in used} - {pair.image.parent for pair in pairs}):
        for file in files_in(folder, IMAGE_SUFFIXES):
            if file not in reading.files_read:
                reading.problems.add("masks whose image is missing, left out", file)
                reading.files_read.add(file)


def _read_pair(pair: Pair, reading: Reading) -> MaskFile:
    """Read an image's masks, which must have its size: as it is stored, or as its EXIF tag turns it."""
    height, width, orientation = probe_image(pair.image)
    sizes = [(height, width), (width, height)] if orientation >= 5 else [(height, width)]
    objects = []
    for path in pair.masks:
        file = read_mask_file(path, reading)
        if file.masks.size not in sizes:
            size = "{1}x{0}".format(*file.masks.size)
            raise UserError(f"{path} is {size}, but its image {pair.image.name} is {width}x{height}.")
        if not pair.file_per_object:
            return file
        sizes = [file.masks.size]
        if len(file.masks):
            objects.append(file.masks.merge(np.zeros(len(file.masks), int), 1))
        else:
            reading.problems.add("mask files without an object, left out", path)
    return MaskFile(Masks.concatenate(objects) if objects else Masks.empty(sizes[-1]), is_white=False)


def _report(faults: list[str], count: int, folder: Path, reading: Reading) -> None:
    """Stop at images whose masks cannot be used, or count them if they may be skipped."""
    may_skip = reading.config.skip_unreadable
    if faults and (not may_skip or len(faults) == count):
        fix = "" if may_skip else ", or set data.skip_unreadable=true to leave them out"
        listed = some(faults, "\n  ")
        raise UserError(f"{folder}: {len(faults):,} of {count:,} images have faults:\n  {listed}\nCorrect them{fix}.")
    if faults:
        reading.problems.add("images that are damaged or whose masks cannot be used, left out", faults[0], len(faults))


def _objects(masks: Masks, is_binary: bool, path: Path, problems: Problems) -> Masks:
    """Return the objects of a file, given the mask of each of its values."""
    if masks.areas().sum() > 0.9 * masks.size[0] * masks.size[1] and is_binary:
        problems.add("binary masks that are nearly all object, and may be inverted: the background must be 0", path)
    parts, owners = masks.parts()
    if is_binary and len(masks):
        problems.add("binary masks, read as one object for each connected region, so touching objects are one", path)
        return parts
    if in_pieces := int((np.bincount(owners) > 1).sum()):
        kind = "values of a label image that lie in several pieces, each read as one object and not as a class"
        problems.add(kind, path, in_pieces)
    return masks
