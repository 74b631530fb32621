"""YOLO: a data.yaml, and per image a text file of `class cx cy w h` rows in fractions of the image's size."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.annotations import Annotations, Category, box_areas, clean_name, collect
from detector.data.formats.locate import SPLIT_NAMES, FileFinder, files_in, folders_at, path_parts, split_of
from detector.data.formats.parsing import id_key, ids_from_stems, read_lines, read_text, read_yaml, to_number
from detector.data.formats.source import Reading, Source
from detector.data.images import IMAGE_SUFFIXES
from detector.data.problems import Problems
from detector.data.verify import note_box_faults, verify_images
from detector.errors import UserError

CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def read_yolo(source: Source, reading: Reading) -> Annotations:
    """Read one split of a data.yaml, or a folder of images. The images are always opened, for their sizes."""
    path, encoding, problems = source.settings or source.path, reading.config.encoding, reading.problems
    settings = _read_settings(path, encoding)
    categories, class_indices = _categories(path, settings, problems)
    if reading.named_folder or not source.subset:
        places = [(reading.named_folder or source.path, [])]
    else:
        places = _split_places(path, settings, source.subset, reading)
    images = list(dict.fromkeys(image for place, homes in places for image in _images_at(place, homes, encoding)))
    label_files = _label_files(images)
    box_images, boxes, box_categories = [], [], []
    for index, file in enumerate(label_files):
        for number, line in read_lines(file, encoding) if file else []:
            try:
                label, box = _row(line, "kpt_shape" in settings, f"{file}, line {number}", problems)
                if label not in class_indices:
                    raise ValueError(f"class {label:g} is not among the {len(class_indices)} that {path} names")
            except ValueError as error:
                raise UserError(f"{file}, line {number}: {error}.") from error
            box_images.append(index)
            boxes.append(box)
            box_categories.append(class_indices[label])
    if all(place.is_dir() for place, _ in places):  # a list picks some of a folder's images on purpose
        _note_spare_labels(set(filter(None, label_files)), problems)
    fractions = collect(
        path,
        categories,
        image_ids=ids_from_stems(images),
        paths=list(map(str, images)),
        sizes=np.zeros((len(images), 2)),
        box_images=box_images,
        boxes=boxes,
        box_categories=box_categories,
    )
    measured = verify_images(fractions, reading)
    pixels = measured.boxes * np.tile(measured.sizes[measured.box_images(), ::-1], 2)
    annotations = replace(measured, boxes=pixels, areas=box_areas(pixels))
    note_box_faults(annotations, problems, normalised=True)
    return annotations


def settings_in(folder: Path, encoding: str | None) -> list[Path]:
    """The folder's data.yaml, or else its YAML files that name classes."""
    files = files_in(folder, (".yaml", ".yml"))
    usual = [file for file in files if file.stem in ("data", "dataset")]
    return usual or [file for file in files if re.search(r"^names\s*:", read_text(file, encoding), re.MULTILINE)]


def class_file(folder: Path, encoding: str | None) -> Path | None:
    """What names the classes of a folder of images. It lies among them or up to two folders above."""
    if (folder / "images").is_dir() or files_in(folder, IMAGE_SUFFIXES):
        for home in (folder, folder / "labels", *folder.parents[:2]):
            for file in (*settings_in(home, encoding), *(home / name for name in CLASS_LISTS)):
                if file.is_file():
                    return file
    return None


def _read_settings(path: Path, encoding: str | None) -> dict[str, Any]:
    if path.name in CLASS_LISTS:
        return {"names": [line for _, line in read_lines(path, encoding)]}
    settings = read_yaml(path, encoding)
    if not isinstance(settings, dict):
        raise UserError(f"{path} is not a YOLO data.yaml: it needs the keys 'train', 'val' and 'names'.")
    return {key.strip().lower(): value for key, value in settings.items() if value not in ("", "~", "null", "None")}


def has_split(path: Path, split: str, encoding: str | None) -> bool:
    """Whether the split's images exist. A data.yaml may name a folder that was never exported."""
    homes, entries = _entries(path, _read_settings(path, encoding), split)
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


def _split_places(path: Path, settings: dict[str, Any], split: str, reading: Reading) -> list[tuple[Path, list[Path]]]:
    """The split's image folders and lists, each with the folders that a list's names may start from."""
    homes, entries = _entries(path, settings, split)
    if not entries:
        raise UserError(f"{path} needs a '{split}' key that names an image folder or a list of images.")
    places = []
    for entry in entries:
        if not (found := _find_entry(homes, entry, reading.problems)):
            fix = f"Correct it, or set {reading.images_key} to the image folder."
            raise UserError(f"{path}: '{split}: {entry}' is not found. {fix}")
        places.append((found, homes))
    return places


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


def _images_at(place: Path, homes: list[Path], encoding: str | None) -> list[Path]:
    if place.is_dir():
        return files_in(folders_at(place, ["images", "."])[0], IMAGE_SUFFIXES, recursive=True)
    finder, names = FileFinder(IMAGE_SUFFIXES), [line for _, line in read_lines(place, encoding)]
    home = finder.best_folder([place.parent, *homes], names) or place.parent
    return [Path(finder.find(home, name) or home / name) for name in names]


def _label_files(images: list[Path]) -> list[Path | None]:
    finder = FileFinder(())
    homes = {folder: _label_folders(folder) for folder in {image.parent for image in images}}

    def label_file(image: Path) -> Path | None:
        for home in homes[image.parent]:
            if name := finder.entry(str(home), f"{image.stem}.txt"):
                return home / name
        return None

    return list(map(label_file, images))


def _label_folders(folder: Path) -> list[Path]:
    """With "labels" in place of the last "images"; else among the images, or in a "labels" beside them."""
    for above in (folder, *folder.parents):
        if above.name.lower() == "images" and (mirrors := folders_at(above.parent, ["labels"])):
            return [mirrors[0] / folder.relative_to(above), folder]
    return [folder, *folders_at(folder, ["labels"]), *folders_at(folder.parent, ["labels"])]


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
