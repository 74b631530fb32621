"""Finding which mask files belong to which image."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from detector.datasets.locate import files_in, folders_in, split_of
from detector.portable.images import IMAGE_SUFFIXES

_IMAGE_FOLDER = re.compile(r"image|(?<![a-z])imgs?(?![a-z])", re.IGNORECASE)
_MASK_WORDS = ("instance", "mask", "label", "annotation", "ground.?truth", r"(?<![a-z])gt(?![a-z])")  # the best first
_MASK_ENDING = re.compile(r"[-_. ](cp_)?(masks?|labels?|instances?|seg|segmentation|gt)$")
_IMAGE_ENDING = re.compile(r"[-_. ](img|image)$")
_MAX_DEPTH = 3  # of subfolders in images/


class Pair(NamedTuple):
    image: Path
    masks: list[Path]  # one label image, or else one file an object
    file_per_object: bool = False
    passed_over: tuple[Path, ...] = ()  # further label images of the same name


def is_named_masks(folder: Path) -> bool:
    """Tell whether its name, or that of the folder whose split it is, ends in "masks"."""
    names = [folder.name, folder.parent.name] if split_of(folder.name) else [folder.name]
    return any(name.lower().endswith(("mask", "masks")) for name in names)


def find_pairs(folder: Path, mask_folder: Path | None = None) -> list[Pair]:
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
        if masks and (has_own_folder or is_named_masks(mask_folders[0])):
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
