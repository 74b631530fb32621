"""YOLO: a data.yaml, and per image a text file of `class cx cy w h` rows in fractions of the image's size."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.annotations import Annotations, Category, clean_name, collect
from detector.data.formats.locate import SPLIT_NAMES, FileFinder, files_in, path_parts, split_of
from detector.data.formats.parsing import id_key, ids_from_stems, read_lines, read_yaml, to_number
from detector.data.images import IMAGE_SUFFIXES
from detector.data.problems import Problems
from detector.errors import UserError

CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def read_yolo(path: Path, split: str, folder: Path | None, problems: Problems) -> Annotations:
    """Read one split of the data.yaml or class list `path`, or the images in `folder`. Boxes stay in fractions."""
    settings = _read_settings(path)
    categories, class_indices = _categories(path, settings, problems)
    images = _images_in(folder) if folder else _split_images(path, settings, split, problems)
    label_files = _label_files(images)
    box_images, boxes, box_categories = [], [], []
    for index, file in enumerate(label_files):
        for number, line in read_lines(file) if file else []:
            try:
                label, box = _row(line, "kpt_shape" in settings, f"{file}, line {number}", problems)
                if label not in class_indices:
                    raise ValueError(f"class {label:g} is not among the {len(class_indices)} that {path} names")
            except ValueError as error:
                raise UserError(f"{file}, line {number}: {error}.") from error
            box_images.append(index)
            boxes.append(box)
            box_categories.append(class_indices[label])
    # A list picks some of a folder's images, so there labels are left over by design.
    if folder or not any(entry.lower().endswith(".txt") for entry in _entries(path, settings, split)[1]):
        _note_spare_labels(set(filter(None, label_files)), problems)
    return collect(
        path,
        categories,
        image_ids=ids_from_stems(images),
        paths=list(map(str, images)),
        sizes=np.zeros((len(images), 2)),
        box_images=box_images,
        boxes=boxes,
        box_categories=box_categories,
    )


def _read_settings(path: Path) -> dict[str, Any]:
    if path.name in CLASS_LISTS:
        return {"names": [line for _, line in read_lines(path)]}
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} is not a YOLO data.yaml: it needs the keys 'train', 'val' and 'names'.")
    return {key.strip().lower(): value for key, value in settings.items() if value not in ("", "~", "null", "None")}


def has_split(path: Path, split: str) -> bool:
    """Exports name a validation folder even where they have none."""
    homes, entries = _entries(path, _read_settings(path), split)
    return any(_find_entry(homes, entry, Problems()) for entry in entries)


def _entries(path: Path, settings: dict[str, Any], split: str) -> tuple[list[Path], list[str]]:
    """The folders that a split's entries may start from, and those entries."""
    value: Any = next((settings[name] for name in SPLIT_NAMES[split] if name in settings), [])
    texts = [settings.get("path", "."), *(value if isinstance(value, list) else [value])]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{path}: 'path' must be a folder, and '{split}' a folder, an image list or a list of those.")
    root, *entries = (text.strip().replace("\\", "/") for text in texts)
    return [path.parent / root, path.parent], entries


def _categories(path: Path, settings: dict[str, Any], problems: Problems) -> tuple[list[Category], dict[float, int]]:
    """The classes, and for each class number its index among them."""
    names, count = settings.get("names"), id_key(settings.get("nc"))
    if names is None and isinstance(count, int) and 0 < count <= 100_000:
        names = [""] * count
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else [])
    numbered = {key: name for number, name in pairs if isinstance(key := id_key(number), int) and isinstance(name, str)}
    if not pairs or len(numbered) != len(pairs):
        raise UserError(f"{path}: 'names' must list the classes, like [cat, dog] or {{0: cat, 1: dog}}.")
    if count is not None and count != len(numbered):
        raise UserError(f"{path}: nc is {count}, but 'names' lists {len(numbered)} classes. Correct one of them.")
    numbers: dict[str, list[int]] = {}
    for number, name in sorted(numbered.items()):
        if not clean_name(name):
            problems.add("classes without a name, named by their number", number)
        numbers.setdefault(clean_name(name) or str(number), []).append(number)
    categories = [Category(first, name, tuple(rest)) for name, (first, *rest) in numbers.items()]
    for category in categories:
        if category.merged_ids:
            problems.add("classes with another's name, merged into it", category.name, len(category.merged_ids))
    return categories, {number: index for index, group in enumerate(numbers.values()) for number in group}


def _split_images(path: Path, settings: dict[str, Any], split: str, problems: Problems) -> list[Path]:
    homes, entries = _entries(path, settings, split)
    if not entries:
        raise UserError(f"{path} needs a '{split}' key that names an image folder or a list of images.")
    images: list[Path] = []
    for entry in entries:
        found = _find_entry(homes, entry, problems)
        if found is None:
            key = "data.images" if split == "train" else "data.val_images"
            raise UserError(f"{path}: '{split}: {entry}' is not found. Correct it, or set {key} to the image folder.")
        if found.is_dir():
            images += _images_in(found)
        else:
            finder, names = FileFinder(IMAGE_SUFFIXES), [line for _, line in read_lines(found)]
            home = finder.best_folder([found.parent, *homes], names) or found.parent
            images += [Path(finder.find(home, name) or home / name) for name in names]
    return list(dict.fromkeys(images))


def _find_entry(homes: list[Path], entry: str, problems: Problems) -> Path | None:
    """Where the entry says, or else its longest ending that lies beside the file."""
    parts = path_parts(entry)
    for home in homes:
        if (home / entry).exists():
            return home / entry
    for start in range(len(parts)):
        for home in homes:
            if (moved := home.joinpath(*parts[start:])).exists():
                problems.add("paths in the YAML file that lead nowhere, found beside it", f"{entry} is {moved}")
                return moved
        if start >= len(parts) - 2 and split_of(parts[start]):
            break  # without its split's name, the rest would be another split's folder
    return None


def _images_in(folder: Path) -> list[Path]:
    return files_in(FileFinder(()).folder(folder, "images") or folder, IMAGE_SUFFIXES, recursive=True)


def _label_files(images: list[Path]) -> list[Path | None]:
    finder = FileFinder(())
    homes = {folder: _label_folders(folder, finder) for folder in {image.parent for image in images}}
    return [
        next(
            (home / name for home in homes[image.parent] if (name := finder.entry(str(home), f"{image.stem}.txt"))),
            None,
        )
        for image in images
    ]


def _label_folders(folder: Path, finder: FileFinder) -> list[Path]:
    """With "labels" in place of the last "images"; else among the images, or in a "labels" beside them."""
    for index, part in reversed(list(enumerate(folder.parts))):
        if part.lower() == "images" and (mirror := finder.folder(Path(*folder.parts[:index]), "labels")):
            return [mirror.joinpath(*folder.parts[index + 1 :]), folder]
    return [folder, *filter(None, (finder.folder(home, "labels") for home in (folder, folder.parent)))]


def _note_spare_labels(used: set[Path], problems: Problems) -> None:
    for folder in sorted({file.parent for file in used}):
        for file in files_in(folder, (".txt",)):
            if file not in used and file.name not in CLASS_LISTS and not file.name.startswith("README"):
                problems.add("label files whose image is missing, left out", file)


def _row(line: str, keypoints: bool, where: str, problems: Problems) -> tuple[float, list[float]]:
    line = line.partition("#")[0].replace('"', "").strip(" \t,;")
    words = re.split(r"[,;]?\s+|;", line)
    label, *values = map(to_number, words if len(words) > 1 else line.split(","))
    if len(values) == 5 and not keypoints:
        problems.add("rows with a sixth number (a score or a track), read without it", where)
    if len(values) in (4, 5) or (keypoints and len(values) > 4):
        x, y, width, height = values[:4]
        return label, [x - width / 2, y - height / 2, width, height]
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"a row is 'class cx cy w h' or a class and a polygon, but this has {len(values) + 1} numbers")
    problems.add("polygons, given the box around them", where)
    xs, ys = values[::2], values[1::2]
    return label, [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
