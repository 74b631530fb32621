"""YOLO: a data.yaml, and per image a text file of `class cx cy w h` rows in fractions of the image's size."""

import re
from os.path import exists
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.annotations import Annotations, Category, clean_name, collect
from detector.data.images import IMAGE_SUFFIXES
from detector.data.locate import SPLIT_NAMES, FileFinder, files_in, path_parts, split_of
from detector.data.parsing import id_key, read_lines, read_yaml, to_number
from detector.data.problems import Problems
from detector.errors import UserError

CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def read_yolo(path: Path, split: str, folder: Path | None, problems: Problems) -> Annotations:
    """Read one split of the data.yaml or class list `path`, or the images in `folder`. Boxes stay in fractions."""
    settings = read_settings(path)
    categories, class_indices = _categories(path, settings, problems)
    images = _images_in(folder) if folder else _split_images(path, settings, split, problems)
    finder = FileFinder((".txt",))
    label_files = [_label_file(image, finder) for image in images]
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
    if folder or not any(entry.lower().endswith(".txt") for entry in split_entries(settings, split)):
        _note_spare_labels(set(filter(None, label_files)), problems)
    stems = [image.stem for image in images]
    return collect(
        path,
        categories,
        image_ids=stems if len(set(map(id_key, stems))) == len(stems) else range(1, len(stems) + 1),
        paths=list(map(str, images)),
        sizes=np.zeros((len(images), 2)),
        box_images=box_images,
        boxes=boxes,
        box_categories=box_categories,
    )


def read_settings(path: Path) -> dict[str, Any]:
    if path.name in CLASS_LISTS:
        return {"names": [line for _, line in read_lines(path)]}
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} is not a YOLO data.yaml: it needs the keys 'train', 'val' and 'names'.")
    return {key.strip().lower(): value for key, value in settings.items() if value not in ("", "~", "null", "None")}


def split_entries(settings: dict[str, Any], split: str) -> list[Any]:
    entries: Any = next((settings[name] for name in SPLIT_NAMES[split] if name in settings), [])
    return entries if isinstance(entries, list) else [entries]


def _categories(path: Path, settings: dict[str, Any], problems: Problems) -> tuple[list[Category], dict[float, int]]:
    """The classes, and for each class number its index among them."""
    names, count = settings.get("names"), id_key(settings.get("nc"))
    if names is None and isinstance(count, int) and 0 < count <= 100_000:
        names = list(map(str, range(count)))
        problems.add("classes without a name, named by their number", path.name, count)
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else [])
    numbered = {key: name for number, name in pairs if isinstance(key := id_key(number), int) and isinstance(name, str)}
    if not pairs or len(numbered) != len(pairs):
        raise UserError(f"{path}: 'names' must list the classes, like [cat, dog] or {{0: cat, 1: dog}}.")
    if count is not None and count != len(numbered):
        raise UserError(f"{path}: nc is {count}, but 'names' lists {len(numbered)} classes. Correct one of them.")
    numbers: dict[str, list[int]] = {}
    for number, name in sorted(numbered.items()):
        numbers.setdefault(clean_name(name) or str(number), []).append(number)
    categories = [Category(first, name, tuple(rest)) for name, (first, *rest) in numbers.items()]
    for category in categories:
        if category.merged_ids:
            problems.add("classes with another's name, merged into it", category.name, len(category.merged_ids))
    return categories, {number: index for index, group in enumerate(numbers.values()) for number in group}


def _split_images(path: Path, settings: dict[str, Any], split: str, problems: Problems) -> list[Path]:
    entries, root = split_entries(settings, split), settings.get("path", ".")
    if not entries or not all(isinstance(entry, str) for entry in [root, *entries]):
        raise UserError(f"{path} needs a '{split}' key that names an image folder or a list of images.")
    homes = [path.parent / root.replace("\\", "/"), path.parent]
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
        if exists(written := home / entry.replace("\\", "/")):  # noqa: PTH110
            return written
    for start in range(len(parts)):
        for home in homes:
            if exists(moved := home.joinpath(*parts[start:])):  # noqa: PTH110
                problems.add("paths in the YAML file that lead nowhere, found beside it", f"{entry} is {moved}")
                return moved
        if start >= len(parts) - 2 and split_of(parts[start]):
            break  # without its split's name, the rest would be another split's folder
    return None


def _images_in(folder: Path) -> list[Path]:
    return files_in(FileFinder(()).folder(folder, "images") or folder, IMAGE_SUFFIXES, recursive=True)


def _label_file(image: Path, finder: FileFinder) -> Path | None:
    parts = image.parent.parts
    last = max((index for index, part in enumerate(parts) if part.lower() == "images"), default=len(parts))
    mirror = finder.folder(Path(*parts[:last]), "labels")
    for folder in filter(None, [mirror and mirror.joinpath(*parts[last + 1 :]), image.parent]):
        if name := finder.entry(str(folder), f"{image.stem}.txt"):
            return folder / name
    return None


def _note_spare_labels(used: set[Path], problems: Problems) -> None:
    for folder in sorted({file.parent for file in used}):
        for file in files_in(folder, (".txt",)):
            if file not in used and file.name not in CLASS_LISTS and not file.name.startswith("README"):
                problems.add("label files whose image is missing, left out", file)


def _row(line: str, keypoints: bool, where: str, problems: Problems) -> tuple[float, list[float]]:
    line = line.partition("#")[0].strip(" \t,;")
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
