"""Masks as image files: a value for each object or for each class, a binary mask, or one file an object."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from detector.datasets.locate import files_in, folders_in, split_of, stem_of
from detector.datasets.parsing import read_lines
from detector.datasets.problems import some
from detector.datasets.readers.entries import Entry, Instance, from_entries, ignored_as_crowds
from detector.datasets.readers.mask_background import object_values
from detector.datasets.readers.mask_classes import ValueNames, class_names, read_value_names
from detector.datasets.readers.mask_files import WHITES, MaskFile, read_mask_file
from detector.datasets.readers.mask_pairs import Pair, find_pairs, split_lists, value_lists
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES, probe_image
from detector.portable.masks import Masks, Size

_CLASS, _UNLABELLED = "object", "unlabelled"
_ENOUGH_MASKS = 32  # to tell a set's background


class Named(NamedTuple):
    masks: Masks
    classes: list[str]  # of each mask
    unlabelled: Sequence[Sequence[float]]  # boxes


class Kind(NamedTuple):
    """Files of one kind are read together, since one alone may be all object, or have only one of the classes."""

    class_list: Path | None
    meaning: str  # as data.mask_values
    stays_whole: bool  # other files tell the objects apart, so a value is not split into its regions


def read_label_images(source: Source, reading: Reading) -> Parsed:
    pairs = find_pairs(source.path, reading)
    _note_other_masks(pairs, reading)
    kinds: dict[Kind, list[MaskFile]] = defaultdict(list)
    lists_of, sizes, faults = cache(value_lists), {}, []
    for index, pair in enumerate(tqdm(pairs, desc="Reading masks", delay=2, leave=False, disable=None)):
        try:
            sizes[index], files = _read_pair(pair, reading)
        except UserError as error:
            faults.append(str(error))
            continue
        for file in files:
            lists = lists_of(file.path.parent, pair.image.parent, source.path)
            reading.files_read.update(lists)
            meaning = "classes" if file.path == pair.class_map else pair.meaning
            is_listed = lists and (meaning == "classes" or reading.config.mask_values == "auto")
            stays_whole = pair.file_per_object or pair.class_map is not None
            kinds[Kind(lists[0] if is_listed else None, meaning, stays_whole)].append(file)
    _report(faults, len(pairs), source.path, reading)

    named: dict[Path, Named] = {}
    classes: list[str] = []
    for kind, files in kinds.items():
        names = read_value_names(kind.class_list, reading) if kind.class_list else None
        named |= _named_masks(files, source.path, kind, names, reading)
        classes += names.classes if names and kind.meaning != "objects" else []
    subsets, entries = _subsets(source, reading), []
    for index, size in sizes.items():
        pair = pairs[index]
        entries.append(
            Entry(str(pair.image), size, _objects(pair, named, reading), subset=subsets.get(pair.image.stem, ""))
        )
    found = {one.name for entry in entries for one in entry.objects} - {_UNLABELLED}
    classes = [*dict.fromkeys([*classes, *sorted(found)])] or [_CLASS]
    ignored_as_crowds(entries, {_UNLABELLED}, classes, source.path, reading)
    return from_entries(source, entries, reading, classes)._replace(located=True)


def _training_masks(folder: Path, reading: Reading) -> list[MaskFile]:
    """Read some masks of the train split beside a val or test split, whose own few may all be close-ups or blank."""
    if split_of(folder.name) in ("val", "test"):
        for train in (one for one in folders_in(folder.parent) if split_of(one.name) == "train"):
            with suppress(UserError):
                homes = [one.parent / train.name for one in reading.image_folders if split_of(one.name)]
                quiet = Reading(reading.config, likely_folders=[home for home in homes if home.is_dir()])
                paths = [path for pair in find_pairs(train, quiet) for path in pair.masks[:1]]
                return [read_mask_file(path, quiet) for path in paths[:: 1 + len(paths) // _ENOUGH_MASKS]]
    return []


def _subsets(source: Source, reading: Reading) -> dict[str, str]:
    """Return the split of each image that a list of val or test names."""
    subsets: dict[str, str] = {}
    for file in split_lists(source.path) if source.subset else []:
        subsets |= {stem_of(line): file.stem for _, line in read_lines(file, reading.config.encoding)}
    return subsets


def _note_other_masks(pairs: list[Pair], reading: Reading) -> None:
    used = [file for pair in pairs for file in pair.files]
    reading.files_read.update(used)
    kind = "further masks of an image, left out (data.train=THEIR_FOLDER with data.images takes them)"
    for pair in pairs:
        for file in pair.passed_over:
            reading.problems.add(kind, f"{file}, since {pair.masks[0]} is used")
            reading.files_read.add(file)
    for folder in sorted({file.parent for file in used} - {pair.image.parent for pair in pairs}):
        for file in files_in(folder, IMAGE_SUFFIXES):
            if file not in reading.files_read:
                reading.problems.add("masks whose image is missing, left out", file)
                reading.files_read.add(file)


def _read_pair(pair: Pair, reading: Reading) -> tuple[Size, list[MaskFile]]:
    """Read an image's masks, which must have its size: as it is stored, or as its EXIF tag turns it."""
    height, width, orientation = probe_image(pair.image)
    sizes = [(height, width), (width, height)] if orientation >= 5 else [(height, width)]
    files = [read_mask_file(path, reading) for path in pair.files]
    for file in files:
        if file.masks.size not in sizes:
            size = "{1}x{0}".format(*file.masks.size)
            raise UserError(f"{file.path} is {size}, but its image {pair.image.name} is {width}x{height}.")
        sizes = [file.masks.size]
    return sizes[-1], files


def _report(faults: list[str], count: int, folder: Path, reading: Reading) -> None:
    """Stop at images whose masks cannot be used, or count them if they may be skipped."""
    may_skip = reading.config.skip_unreadable
    if faults and (not may_skip or len(faults) == count):
        fix = "" if may_skip else ", or set data.skip_unreadable=true to leave them out"
        listed = some(faults, "\n  ")
        raise UserError(f"{folder}: {len(faults):,} of {count:,} images have faults:\n  {listed}\nCorrect them{fix}.")
    if faults:
        reading.problems.add("images that are damaged or whose masks cannot be used, left out", faults[0], len(faults))


def _named_masks(
    files: list[MaskFile], folder: Path, kind: Kind, names: ValueNames | None, reading: Reading
) -> dict[Path, Named]:
    """Return each file's objects."""
    only_class = names.classes[0] if names and len(names.classes) == 1 else None
    are_classes = kind.meaning == "classes" or (kind.meaning == "auto" and names is not None)
    are_few = len(files) < _ENOUGH_MASKS and all(len(file.values) <= 1 for file in files)
    peers = _training_masks(folder, reading) if are_few else []
    files = object_values(files, peers, names if are_classes else None, are_classes, reading)
    is_binary = all(len(file.values) <= 1 for file in files)
    if names and only_class and (is_binary or (kind.meaning == "auto" and not names.states_values)):
        are_classes = False  # a list of one class also lies beside binary masks, and beside numbered objects
    elif names and not (are_classes or only_class) and not kind.stays_whole:
        reading.problems.add("class lists beside masks of objects, unused (see data.mask_values)", names.path)
    elif names and are_classes:
        _note_shifted_list(names, files, reading)
    found = {}
    for file in files:
        classes = class_names(file, names) if are_classes else [only_class or _CLASS] * len(file.values)
        found[file.path] = Named(file.masks, classes, file.unlabelled)
        if kind.stays_whole or not classes:
            continue
        parts, owners = file.masks.parts()
        is_white = len(file.values) == 1 and file.values[0] in (0, *WHITES)
        if are_classes or is_white or (is_binary and reading.config.mask_values != "objects"):
            found[file.path] = Named(parts, [classes[owner] for owner in owners], file.unlabelled)
            what = f"masks of the classes in {names.path.name}" if names else "masks of classes"
            how = "read as one object for each connected region, so touching objects are one"
            reading.problems.add(f"{what if are_classes else 'binary masks'}, {how}", file.path)
        elif kind.meaning == "auto" and (in_pieces := int((np.bincount(owners) > 1).sum())):
            note = "values that lie in several pieces, each read as one object (data.mask_values=classes splits them)"
            reading.problems.add(note, file.path, in_pieces)
    return found


def _note_shifted_list(names: ValueNames, files: list[MaskFile], reading: Reading) -> None:
    """A list of names alone may start with the background, under a name that we do not know for it."""
    if names.states_values or 0 in names.names or any(names.classes[-1] in names.of(file) for file in files):
        return
    kind = "class lists counted from 1, though no mask has the last class (if the first is 0, call it background)"
    reading.problems.add(kind, names.path)


def _objects(pair: Pair, named: dict[Path, Named], reading: Reading) -> list[Instance]:
    objects = []
    for path in pair.masks:
        masks, classes, unlabelled = named[path]
        if pair.file_per_object and not classes:
            reading.problems.add("mask files without an object, left out", path)
        elif pair.file_per_object:
            masks, classes = masks.merge(np.zeros(len(masks), int), 1), [classes[masks.areas().argmax()]]
        elif pair.class_map:
            classes = _classes_under(masks, *named[pair.class_map][:2])
        outlines = masks.rle() if reading.keeps_outlines else [None] * len(masks)
        for name, (x1, y1, x2, y2), outline in zip(classes, masks.boxes().tolist(), outlines):
            if name:
                objects.append(Instance(name, (x1, y1, x2 - x1, y2 - y1), outline=outline))
            else:
                reading.problems.add("objects where the mask of the classes has background, left out", path)
        objects += [Instance(_UNLABELLED, box) for box in unlabelled]
    return objects


def _classes_under(objects: Masks, regions: Masks, classes: list[str]) -> list[str]:
    """Return the class that covers most of each object, or an empty name."""
    labels, names = regions.label_image(), ["", *classes]
    counts = (np.bincount(labels[y1:y2, x1:x2][bitmap]) for (x1, y1, x2, y2), bitmap in objects.bitmaps())
    return [names[count[1:].argmax() + 1 if len(count) > 1 else 0] for count in counts]
