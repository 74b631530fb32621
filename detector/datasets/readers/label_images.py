"""Masks as image files: a label image with a value for each object, a binary mask, or one file an object."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from detector.datasets.locate import files_in, folders_at, folders_in, split_of
from detector.datasets.problems import Problems, some
from detector.datasets.readers.entries import Entry, Instance, from_entries
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES, opened_image, probe_image
from detector.portable.masks import Masks
from detector.portable.pixels import exif_orientation, turned_upright

LABEL_IMAGES = "label images"
_CLASS = "object"
_IMAGE_FOLDER = re.compile(r"image|(?<![a-z])imgs?(?![a-z])", re.IGNORECASE)
_MASK_WORDS = ("instance", "mask", "label", "annotation", "ground.?truth", r"(?<![a-z])gt(?![a-z])")  # the best first
_MASK_ENDING = re.compile(r"[-_. ](cp_)?(masks?|labels?|instances?|seg|segmentation|gt)$")
_IMAGE_ENDING = re.compile(r"[-_. ](img|image)$")
_MAX_DEPTH = 3  # of subfolders in images/
_VOC_VOID_INDEX, _VOC_VOID_COLOUR = 255, 0xE0E0C0  # VOC's band of unlabelled pixels around each object
_WHITES = (255, 65535, 0xFFFFFF)


class Pair(NamedTuple):
    image: Path
    masks: list[Path]  # one label image, or else one file an object
    file_per_object: bool = False
    passed_over: tuple[Path, ...] = ()  # further label images of the same name


class MaskFile(NamedTuple):
    masks: Masks  # one for each value but the background's
    is_white: bool  # there is only one such value, and it is the brightest possible


def label_image_sources(folder: Path, splits: tuple[str, ...], whole: bool = True) -> list[Source]:
    """Find the subfolder of the first of these splits that has masks, or else the `whole` folder if it has any."""
    children = [child for home in folders_at(folder, (".", "images")) for child in folders_in(home)]
    named = [child for split in splits for child in children if split_of(child.name) == split]
    for place in named + [folder] * whole:
        if _find_pairs(place):
            return [Source(LABEL_IMAGES, place)]
    holds_only_masks = whole and _is_named_masks(folder) and files_in(folder, IMAGE_SUFFIXES)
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
    if pairs := _find_pairs(folder):
        return pairs
    homes = [home for home in reading.image_folders if home != folder and files_in(home, IMAGE_SUFFIXES)]
    if pairs := next(filter(None, (_find_pairs(home, folder) for home in homes)), []):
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


def read_mask_file(path: Path, reading: Reading) -> MaskFile:
    """Read a label image of any depth, palette or colours. The background is 0, black or transparent."""
    with opened_image(path) as image:
        if (pages := getattr(image, "n_frames", 1)) > 1:
            raise UserError(f"{path} is a stack of {pages} images. Save each plane's mask as a file of its own.")
        is_jpeg, has_palette = image.format == "JPEG", image.mode == "P"
        orientation = 1 if reading.config.exif == "ignore" else exif_orientation(image)
        labels = _values(turned_upright(image.convert("L") if is_jpeg else image, orientation))
    if is_jpeg:
        if np.mean((labels > 48) & (labels < 208)) > 0.05:
            raise UserError(f"{path} is a JPEG that is not black and white, so its labels are lost. Save masks as PNG.")
        return _thresholded(labels, path, reading)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise UserError(f"{path} holds fractions, where a mask has 0 for the background and whole numbers for objects.")

    masks, values = Masks.from_label_image(labels)
    if _has_soft_edges(masks, values):
        return _thresholded(labels, path, reading)
    is_void = values == _VOC_VOID_COLOUR
    if has_palette and 1 < len(values) < _VOC_VOID_INDEX:
        is_void |= values == _VOC_VOID_INDEX
    masks, values = masks[~is_void], values[~is_void]
    return MaskFile(masks, len(values) == 1 and (labels.dtype == bool or values[0] in _WHITES))


def _values(image: Image.Image) -> np.ndarray:
    """Return one number for each pixel [H, W]."""
    if len(image.getbands()) == 1:
        return np.asarray(image)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    is_grey = np.array_equal(red, green) and np.array_equal(red, blue)
    values = red if is_grey else red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    if alpha.all():
        return values
    return values * (alpha > 0) if values[alpha > 0].any() else alpha  # black paint on a transparent layer


def _has_soft_edges(masks: Masks, values: np.ndarray) -> bool:
    """Tell a smoothed binary mask from a label image: beside white, its values are specks of a pixel or two."""
    if len(values) < 3 or values[-1] != 255:
        return False
    greys = masks[:-1]
    return bool(greys.areas().sum() < 4 * len(greys.parts()[0]))


def _thresholded(grey: np.ndarray, path: Path, reading: Reading) -> MaskFile:
    reading.problems.add("masks that are JPEGs or have soft edges, cut at half brightness", path)
    return MaskFile(Masks.from_label_image(grey >= 128)[0], True)


def _is_named_masks(folder: Path) -> bool:
    """Tell whether its name, or that of the folder whose split it is, ends in "masks"."""
    names = [folder.name, folder.parent.name] if split_of(folder.name) else [folder.name]
    return any(name.lower().endswith(("mask", "masks")) for name in names)


def _find_pairs(folder: Path, mask_folder: Path | None = None) -> list[Pair]:
    """Pair the images under a folder with their masks: those in `mask_folder`, or else wherever they are found.

    Subfolders that are named as another split than the folder's own are left out.
    """
    by_folder = defaultdict(list)
    for file in files_in(folder, IMAGE_SUFFIXES, recursive=True):
        by_folder[file.parent].append(file)
    pairs = []
    for home, images in by_folder.items():
        within = home.relative_to(folder)
        if split_of(str(within)) in (None, "train", "trainval", split_of(folder.name)):
            pairs += _pairs_in(images, [mask_folder / within] if mask_folder else _mask_folders(home))
    masks = {file for pair in pairs for file in (*pair.masks, *pair.passed_over)}
    return [pair for pair in pairs if pair.image not in masks]


def _mask_folders(home: Path) -> list[Path]:
    """List where the masks of a folder's images may be: in a subfolder, or with masks/ in place of images/."""
    found = _named_for_masks(folders_in(home))
    for above in (home, *home.parents[:_MAX_DEPTH]):
        if _IMAGE_FOLDER.search(above.name):
            beside = [one for one in folders_in(above.parent) if split_of(one.name) == split_of(above.name)]
            found += [one / home.relative_to(above) for one in _named_for_masks(beside) if one != above]
            break
    return [folder for folder in found if folder.is_dir()]


def _named_for_masks(folders: list[Path]) -> list[Path]:
    named = (folder for word in _MASK_WORDS for folder in folders if re.search(word, folder.name, re.IGNORECASE))
    return list(dict.fromkeys(named))


def _pairs_in(images: list[Path], mask_folders: list[Path]) -> list[Pair]:
    """Pair the images of one folder."""
    beside = _by_key([file for file in images if _MASK_ENDING.search(file.stem.casefold())])
    apart = _by_key([file for folder in mask_folders for file in files_in(folder, IMAGE_SUFFIXES)])
    object_folders = {_key(child.name): child for folder in reversed(mask_folders) for child in folders_in(folder)}
    pairs = []
    for image in images:
        key = _key(image.stem)
        if found := apart[key] if image in beside[key] else beside[key] + apart[key]:
            pairs.append(Pair(image, found[:1], passed_over=tuple(found[1:])))
        elif key in object_folders:
            pairs.append(Pair(image, files_in(object_folders[key], IMAGE_SUFFIXES), file_per_object=True))
    if len(images) == 1 and not pairs and mask_folders:  # ID/images/ID.png has all of ID/masks/, whatever the names
        masks = files_in(mask_folders[0], IMAGE_SUFFIXES)
        has_own_folder = _key(mask_folders[0].parent.name) == _key(images[0].stem)
        if masks and (has_own_folder or _is_named_masks(mask_folders[0])):
            return [Pair(images[0], masks, file_per_object=True)]
    return pairs


def _by_key(files: list[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[_key(file.stem)].append(file)
    return groups


def _key(stem: str) -> str:
    """Return what the names of an image and its mask share. The mask of a.png may be a.png.tif, or a_masks.tif."""
    stem = _IMAGE_ENDING.sub("", _MASK_ENDING.sub("", stem.casefold()))
    return stem.rpartition(".")[0] if stem.endswith(IMAGE_SUFFIXES) else stem
