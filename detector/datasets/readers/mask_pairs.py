"""Finding label images, and which image each belongs to."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from detector.datasets.locate import files_in, folders_at, folders_in, split_of
from detector.datasets.readers.mask_classes import is_value_list, value_lists_in
from detector.datasets.readers.sniff import LABEL_SUFFIXES
from detector.datasets.readers.source import Reading, Source
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES

LABEL_IMAGES = "label images"
_IMAGE_FOLDER = re.compile(r"image|(?<![a-z])imgs?(?![a-z])", re.IGNORECASE)
_OF_OBJECTS = re.compile(r"instance|segmentation.?object", re.IGNORECASE)
_OF_CLASSES = re.compile(r"semantic|segmentation.?class|class.?(mask|label|map)", re.IGNORECASE)
_FOR_THE_EYE = re.compile(r"visuali[sz]|overlay|preview|predict|(?<![a-z])(vi[sz]|preds?)(?![a-z])", re.IGNORECASE)
_MASK_WORDS = (  # the best first
    *(_OF_OBJECTS.pattern, "mask", "label", "annotation", "ground.?truth", r"(?<![a-z])gt(?![a-z])"),
    *(_OF_CLASSES.pattern, r"(?<![a-z])seg(mentation)?s?(?![a-z])"),
)
_MASK_ENDING = re.compile(r"[-_. ](cp_)?(masks?|labels?|instances?|semantic|seg|segmentation|gt)$")
_IMAGE_ENDING = re.compile(r"[-_. ](img|image)$")
_LEADING_WORD = re.compile(r"^(image|img|mask|label|seg|gt)[-_. ]?")
_TRAILING_WORD = re.compile(r"[-_. ][a-z]+\d?$")
_MAX_DEPTH = 3  # of subfolders in images/


class Pair(NamedTuple):
    image: Path
    masks: list[Path]  # one label image, or else one file an object
    file_per_object: bool = False
    meaning: str = "auto"  # of their values, as data.mask_values
    class_map: Path | None = None  # a second label image, whose values are the objects' classes
    passed_over: tuple[Path, ...] = ()  # further label images of the same name

    @property
    def files(self) -> list[Path]:
        return [*self.masks, self.class_map] if self.class_map else self.masks


def label_image_sources(folder: Path, splits: tuple[str, ...], whole: bool = True, apart: bool = False) -> list[Source]:
    """Find the subfolder of the first of these splits that has masks, or else the `whole` folder if it has any.

    `apart` says that a key names the images, so that the folder may hold masks whatever it is called.
    """
    children = [child for home in folders_at(folder, (".", "images")) for child in folders_in(home)]
    named = [child for split in splits for child in children if split_of(child.name) == split]
    place = next(filter(_find_pairs, named + [folder] * whole), None)
    if place is None and whole and files_in(folder, IMAGE_SUFFIXES, recursive=apart):
        may_be_masks = apart or _is_named(folder, "|".join(_MASK_WORDS))
        has_no_labels = may_be_masks and all(map(is_value_list, files_in(folder, LABEL_SUFFIXES, recursive=True)))
        place = folder if has_no_labels or _is_named(folder, "mask") else None
    return [Source(LABEL_IMAGES, place, splits[0] if splits and split_lists(place) else "")] if place else []


def find_pairs(folder: Path, reading: Reading) -> list[Pair]:
    """Pair the images in the folder, or else take it for the masks of images that lie elsewhere."""
    if pairs := _find_pairs(folder):
        return [_chosen(pair, reading.config.mask_values) for pair in pairs]
    for home in reading.image_folders:
        is_of_images = home == reading.named_folder or bool(_IMAGE_FOLDER.search(home.name))
        if home != folder and files_in(home, IMAGE_SUFFIXES, is_of_images) and (pairs := _find_pairs(home, folder)):
            return [_chosen(pair, reading.config.mask_values) for pair in pairs]
    raise UserError(
        f"{folder} may hold masks, but no images of the same names were found.\n"
        f"Set {reading.images_key} to the images' folder, or name the annotations."
    )


def value_lists(masks: Path, images: Path, root: Path) -> list[Path]:
    """List the class lists in a folder of masks and above it, as far as the dataset reaches. The nearest come first."""
    found = []
    for depth, folder in enumerate((masks, *masks.parents)):
        found += value_lists_in(folder)
        is_only_of_masks = depth < _MAX_DEPTH and not images.is_relative_to(folder)
        if not (is_only_of_masks or root in folder.parents or split_of(folder.name)):
            break
    return found


def split_lists(folder: Path) -> list[Path]:
    """Find the lists of a VOC layout's val and test images."""
    homes = [folder, folder.parent] if _meaning(folder.name) != "auto" else [folder]
    places = [place for home in homes for place in folders_at(home, ["ImageSets/Segmentation"])]
    return [file for place in places for file in files_in(place, (".txt",)) if split_of(file.stem) in ("val", "test")]


def _chosen(pair: Pair, wanted: str) -> Pair:
    """Choose among an image's label images. One of objects comes first, and takes its classes from one of classes."""
    if pair.file_per_object:
        return pair._replace(meaning=wanted)
    meanings = {}
    for file in pair.masks:
        ending = _MASK_ENDING.search(file.stem.casefold())
        folders = [folder.name for folder in file.parents[:_MAX_DEPTH] if folder not in pair.image.parents]
        meanings[file] = _meaning("/".join([*folders, ending[0] if ending else ""]))
    order = ("classes", "auto", "objects") if wanted == "classes" else ("objects", "auto", "classes")
    first, *rest = sorted(pair.masks, key=lambda file: (_is_for_the_eye(file), order.index(meanings[file])))
    maps = [file for file in rest if (wanted, meanings[first], meanings[file]) == ("auto", "objects", "classes")]
    passed_over = tuple(file for file in rest if file not in maps[:1])
    meaning = meanings[first] if wanted == "auto" else wanted
    return Pair(pair.image, [first], False, meaning, next(iter(maps), None), passed_over)


def _is_for_the_eye(mask: Path) -> bool:
    return mask.suffix.lower() in (".jpg", ".jpeg") or bool(_FOR_THE_EYE.search(mask.parent.name))


def _meaning(name: str) -> str:
    """Tell what a name says of the values, as data.mask_values would."""
    return "objects" if _OF_OBJECTS.search(name) else "classes" if _OF_CLASSES.search(name) else "auto"


def _is_named(folder: Path, words: str) -> bool:
    """Tell whether its name, or that of the folder whose split it is, ends in one of the words."""
    names = [folder.name, folder.parent.name] if split_of(folder.name) else [folder.name]
    return any(re.search(f"({words})s?$", name, re.IGNORECASE) for name in names)


def _find_pairs(folder: Path, mask_folder: Path | None = None) -> list[Pair]:
    """Pair the images under a folder with their masks: those in `mask_folder`, or else wherever they are found.

    Subfolders that are named as another split than the folder's own are left out.
    """
    by_folder = defaultdict(list)
    for file in files_in(folder, IMAGE_SUFFIXES, recursive=True):
        by_folder[file.parent].append(file)
    named = [mask_folder] if mask_folder else []
    if mask_folder and _meaning(mask_folder.name) == "objects":  # their classes may lie beside them
        named += [one for one in _named_for_masks(folders_in(mask_folder.parent)) if _meaning(one.name) == "classes"]
    pairs = []
    for home, images in by_folder.items():
        within = home.relative_to(folder)
        if split_of(str(within)) in (None, "train", "trainval", split_of(folder.name)):
            pairs += _pairs_in(images, [one / within for one in named] or _mask_folders(home), bool(named))
    masks = {file for pair in pairs for file in pair.masks}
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
    folders = sorted(folders, key=lambda folder: len(folder.name))  # masks/ before old_masks/
    named = (folder for word in _MASK_WORDS for folder in folders if re.search(word, folder.name, re.IGNORECASE))
    return list(dict.fromkeys(named))


def _pairs_in(images: list[Path], mask_folders: list[Path], are_named: bool) -> list[Pair]:
    """Pair the images of one folder. Folders that the user has named go before masks beside the images."""
    beside = _by_key([file for file in images if _MASK_ENDING.search(file.stem.casefold())])
    apart = _by_key([file for folder in mask_folders for file in files_in(folder, IMAGE_SUFFIXES)])
    object_folders = {_key(child.name): child for folder in reversed(mask_folders) for child in folders_in(folder)}
    pairs = []
    for image in images:
        key = _key(image.stem)
        if found := apart[key] if are_named or image in beside[key] else beside[key] + apart[key]:
            pairs.append(Pair(image, found))
        elif key in object_folders:
            pairs.append(Pair(image, files_in(object_folders[key], IMAGE_SUFFIXES), file_per_object=True))
    if len(images) == 1 and not pairs and mask_folders:  # ID/images/ID.png has all of ID/masks/, whatever the names
        masks = files_in(mask_folders[0], IMAGE_SUFFIXES)
        has_own_folder = _key(mask_folders[0].parent.name) == _key(images[0].stem)
        if masks and (has_own_folder or _is_named(mask_folders[0], "mask")):
            return [Pair(images[0], masks, file_per_object=True)]
    return pairs or _loose_pairs(images, apart)


def _loose_pairs(images: list[Path], masks: dict[str, list[Path]]) -> list[Pair]:
    """Pair image_7 with mask_7, and 7 with 7_manual, where no other mask would fit."""
    loose: dict[str, list[Path]] = defaultdict(list)
    for key, files in masks.items():
        for name in {_LEADING_WORD.sub("", key), _TRAILING_WORD.sub("", key)}:
            loose[name] += files
    found = (loose[key] or loose[_LEADING_WORD.sub("", key)] for key in (_key(image.stem) for image in images))
    return [Pair(image, files) for image, files in zip(images, found) if len(files) == 1]


def _by_key(files: list[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[_key(file.stem)].append(file)
    return groups


def _key(stem: str) -> str:
    """Return what the names of an image and its mask share. The mask of a.png may be a.png.tif, or a_masks.tif."""
    stem = _IMAGE_ENDING.sub("", _MASK_ENDING.sub("", stem.casefold()))
    return stem.rpartition(".")[0] if stem.endswith(IMAGE_SUFFIXES) else stem
