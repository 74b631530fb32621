"""YOLO: per image a text file of `class cx cy w h` rows, in fractions of the image's size."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from detector.datasets.annotations import MAX_CLASSES, Annotations, Category, clean_name
from detector.datasets.locate import FileFinder, files_in, folders_at
from detector.datasets.parsing import first_bytes, read_lines, to_number
from detector.datasets.problems import Problems
from detector.datasets.readers import yolo_settings
from detector.datasets.readers.entries import Entry, to_annotations
from detector.datasets.readers.label_index import CLASS_LIST, LabelIndex, labelled_images, read_index
from detector.datasets.readers.sniff import YOLO_ROW, format_of
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.yolo_rows import Row, keypoint_shape, read_skeleton, row_keypoints, row_objects
from detector.datasets.readers.yolo_settings import class_lists_in, numbered_names, read_settings
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES


def read_yolo(source: Source, reading: Reading) -> Parsed:
    """Read a split of a data.yaml, or a folder or list of images."""
    if index := read_index(source.path):
        return _read_indexed(source.path, index, reading)
    encoding = reading.config.encoding
    places, homes = _places(source, reading)
    images = list(dict.fromkeys(image for place in places for image in images_at(place, homes, encoding)))
    entries = [Entry(str(image)) for image in images]
    labels = list(label_files(images, reading.named_folder, source.path))
    rows = [row for entry, file in zip(entries, labels) if file for row in _rows(entry, file, encoding)]
    label_folders = sorted({file.parent for file in labels if file})
    reading.files_read.update(filter(None, labels))
    if all(place.is_dir() for place in places):  # a list picks some of a folder's images on purpose
        reading.folders_read.update(places, label_folders)
        _note_spare_labels(label_folders, reading)

    path, settings = _class_settings(source, label_folders, rows, reading)
    annotations = _annotations(source.path, entries, rows, path, settings, [path.parent, *label_folders], reading)
    return Parsed(annotations, normalised=True, located=True)


def _read_indexed(folder: Path, index: LabelIndex, reading: Reading) -> Parsed:
    """Read labels that `predict` wrote. The label files say which images belong to the set."""
    entries = {file: Entry(image) for file, image in labelled_images(folder, index, reading).items()}
    reading.files_read.update(entries)
    rows = [row for file, entry in entries.items() for row in _rows(entry, file, reading.config.encoding)]
    class_list = folder / CLASS_LIST  # a labelling tool adds new classes to it
    settings = read_settings(class_list, reading.config.encoding) | {"kpt_shape": None} | index.settings
    subfolders = sorted({file.parent for file in entries})
    annotations = _annotations(folder, [*entries.values()], rows, class_list, settings, subfolders, reading)
    return Parsed(annotations, normalised=True, likely_folders=reading.with_recorded(folder, index.image_folder))


def _annotations(
    source: Path,
    entries: list[Entry],
    rows: list[Row],
    path: Path,
    settings: dict[str, Any],
    folders: list[Path],
    reading: Reading,
) -> Annotations:
    """Pack the entries with their rows, which are in the same order. The file `path` holds the `settings`."""
    problems, names = reading.problems, numbered_names(path, settings)
    for comment in settings.get("comment lines", []):
        problems.add("lines of a class list that start with '# ', taken as comments and not as classes", comment)
    _note_other_class_lists(path, names, folders, reading)
    categories = _categories(names, problems)
    for row in rows:
        if row.label not in names:
            hint = " Its lines that start with '# ' are comments." if settings.get("comment lines") else ""
            raise UserError(f"{row.where}: class {row.label:g} is not among the {len(names)} that {path} names.{hint}")
    shape, labels = keypoint_shape(rows, path, settings, reading), [int(row.label) for row in rows]
    for row, one in zip(
        rows, row_objects(rows, [names[label] or str(label) for label in labels], bool(shape), reading)
    ):
        row.entry.objects.append(one)
    annotations = to_annotations(source, entries, categories, reading)
    if not (shape and reading.keypoints):
        return annotations
    skeleton = read_skeleton(shape[0], path, settings)
    return replace(annotations.with_columns(keypoints=row_keypoints(rows, *shape)), skeleton=skeleton)


def holds_images(folder: Path) -> bool:
    return bool(folders_at(folder, ["images"]) or files_in(folder, IMAGE_SUFFIXES))


def lacks_images(source: Source, encoding: str | None) -> bool:
    """Tell whether only a key can say where the source's images are."""
    place = yolo_settings.split_place(source.path, source.subset, encoding) if source.subset else source.path
    return not (
        place and (read_index(place) or any(map(Path.is_file, images_at(place, [source.path.parent], encoding))))
    )


def images_of(folder: Path) -> Path:
    """Return the image folder for a label folder: with "images" in place of the last "labels", or else itself."""
    return _parallel_folder(folder, "labels", "images") or folder


def images_at(place: Path, homes: list[Path], encoding: str | None) -> list[Path]:
    """List the images of a folder or a list. The names in a list start from its own folder or one of `homes`."""
    if place.is_dir():
        return files_in(folders_at(place, ["images", "."])[0], IMAGE_SUFFIXES, recursive=True)
    finder, names = FileFinder(IMAGE_SUFFIXES), [line.strip("\"'") for _, line in read_lines(place, encoding)]
    home = finder.best_folder([place.parent, *homes, *folders_at(place.parent, ["images"])], names) or place.parent
    return [Path(finder.find(home, name) or home / name) for name in names]


def label_files(images: list[Path], image_root: Path | None = None, label_root: Path = Path()) -> Iterator[Path | None]:
    """Find each image's label file. With an `image_root`, the same place under `label_root` is tried first."""
    finder = FileFinder(())
    homes = {folder: _label_folders(folder) for folder in {image.parent for image in images}}
    for folder, others in homes.items():
        if image_root and folder.is_relative_to(image_root):
            others.insert(0, label_root / folder.relative_to(image_root))

    def label_file(image: Path) -> Path | None:
        for home in homes[image.parent]:
            if name := finder.entry(str(home), f"{image.stem}.txt"):
                return home / name
        return None

    return map(label_file, images)


def _label_folders(folder: Path) -> list[Path]:
    """List where an image folder's labels may be: "labels" in place of the last "images", itself, or beside it."""
    if mirror := _parallel_folder(folder, "images", "labels"):
        return [mirror, folder]
    beside = ["labels", folder.name.replace("images", "labels")]  # train_images has train_labels
    return [folder, *folders_at(folder, ["labels"]), *folders_at(folder.parent, beside)]


def _parallel_folder(folder: Path, name: str, other_name: str) -> Path | None:
    """Return the folder's path with `other_name` in place of its last `name`, if that tree exists."""
    for above in (folder, *folder.parents):
        if above.name.lower() == name and (others := folders_at(above.parent, [other_name])):
            return others[0] / folder.relative_to(above)
    return None


def _places(source: Source, reading: Reading) -> tuple[list[Path], list[Path]]:
    """Return the split's image folders and lists, and the folders that a list's names may start from."""
    path, split = source.path, source.subset
    if reading.named_folder or not split:
        return [reading.named_folder or path], []
    homes, entries = yolo_settings.split_entries(path, read_settings(path, reading.config.encoding), split)
    if not entries:
        raise UserError(f"{path} needs a '{split}' key that names an image folder or a list of images.")
    places = [yolo_settings.find_entry(homes, entry, reading.problems) for entry in entries]
    if None in places:
        fix = f"Correct it, or set {reading.images_key} to the image folder."
        raise UserError(f"{path}: '{split}: {entries[places.index(None)]}' is not found. {fix}")
    return list(filter(None, places)), homes


def _class_settings(
    source: Source, label_folders: list[Path], rows: list[Row], reading: Reading
) -> tuple[Path, dict[str, Any]]:
    """Return the file that names the classes, and its keys. Without one, the classes are named by number."""
    encoding, folder = reading.config.encoding, source.path if source.path.is_dir() else source.path.parent
    given = source.path if source.subset else source.settings
    if files := [given] if given else yolo_settings.class_files(folder, label_folders):
        return files[0], read_settings(files[0], encoding)
    reading.problems.add("sets without a classes.txt, named by number (data.rename names them)", source.path)
    last = max(rows, key=lambda row: row.label, default=None)
    if last and last.label >= MAX_CLASSES:
        raise UserError(f"{last.where}: class {last.label:.0f} is past the limit of {MAX_CLASSES:,} classes, from 0.")
    count = int(max(last.label, 0)) + 1 if last else 1
    return source.path, {"names": list(map(str, range(count)))}


def _categories(names: dict[int, str], problems: Problems) -> list[Category]:
    numbers: dict[str, list[int]] = {}
    for number, name in names.items():
        if not name:
            problems.add("classes without a name, named by their number", number)
        elif name in numbers:
            problems.add("classes with another's name, merged into it", name)
        elif name.startswith("#"):
            problems.add("class names that start with #, not taken as comments", name)
        numbers.setdefault(name or str(number), []).append(number)
    return [Category(first, name, tuple(rest)) for name, (first, *rest) in numbers.items()]


def _note_other_class_lists(path: Path, names: dict[int, str], folders: list[Path], reading: Reading) -> None:
    for file in dict.fromkeys(file for folder in folders for file in class_lists_in(folder)):
        if file in reading.files_read:  # the labels of an image called labels.jpg
            continue
        others = map(clean_name, read_settings(file, reading.config.encoding)["names"])
        if clashes := [(number, other) for number, other in enumerate(others) if names.get(number, other) != other]:
            number, other = clashes[0]
            kind = f"class lists that order or name the classes differently from {path.name}, which is used"
            reading.problems.add(kind, f"{file} calls class {number} {other!r}, not {names[number]!r}")


def _note_spare_labels(label_folders: list[Path], reading: Reading) -> None:
    for file in (file for folder in label_folders for file in files_in(folder, (".txt",))):
        if file not in reading.files_read and re.search(YOLO_ROW, first_bytes(file), re.IGNORECASE):
            reading.problems.add("label files whose image is missing, left out", file)
            reading.files_read.add(file)


def _rows(entry: Entry, file: Path, encoding: str | None) -> list[Row]:
    rows = []
    for number, line in read_lines(file, encoding):
        line = line.partition("#")[0].replace('"', "").strip(" \t,;")
        words = re.split(r"[,;]?\s+|;", line)  # a comma without a space may be a decimal one
        try:
            label, *values = map(to_number, words if len(words) > 1 else line.split(","))
        except ValueError as error:
            if (format := format_of(file)) not in (None, "YOLO"):
                raise UserError(f"{file} is in the format {format}, where YOLO labels are expected.") from error
            raise UserError(f"{file}, line {number}: {error}.") from error
        rows.append(Row(entry, f"{file}, line {number}", label, values))
    return rows
