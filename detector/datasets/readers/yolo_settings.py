"""What names a YOLO set's classes and splits: a data.yaml, darknet's obj.data, or a list of classes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detector.datasets.annotations import check_class_count, clean_name
from detector.datasets.locate import SPLIT_NAMES, FileFinder, files_in, path_parts, split_of
from detector.datasets.parsing import first_bytes, id_key, read_lines, read_yaml
from detector.datasets.problems import Problems
from detector.datasets.readers.label_index import read_index
from detector.errors import UserError

_NAMES_KEY = re.compile(rb"(?m)^[\xef\xbb\xbf\xff\xfe]*names\s*:")  # other programs' files may have any encoding
_CLASS_LISTS = ("classes.txt", ".names", "_darknet.labels", "labels.txt")


def is_class_list(path: Path) -> bool:
    name = path.name.lower()
    return name in _CLASS_LISTS or name.endswith(".names") or name == "_classes.txt"


def yaml_files_in(folder: Path) -> list[Path]:
    """Find the folder's data.yaml, or else its YAML files that name classes."""
    files = files_in(folder, (".yaml", ".yml"))
    usual = [file for file in files if file.stem in ("data", "dataset")]
    return usual or [file for file in files if _NAMES_KEY.search(file.read_bytes().replace(b"\0", b""))]


def darknet_files_in(folder: Path, encoding: str | None) -> list[Path]:
    """Find the folder's obj.data files whose training list exists. Other programs write .data files too."""
    files = [file for file in files_in(folder, (".data",)) if file.is_file()]
    named = [file for file in files if re.search(rb"(?im)^\s*train\s*=", first_bytes(file))]
    return [file for file in named if split_place(file, "train", encoding)]


def class_files(folder: Path, label_folders: Sequence[Path] = ()) -> list[Path]:
    """List the files that may name the classes of a folder of images, the likeliest first."""
    files = []
    for home in (folder, folder / "labels", *folder.parents[:2], *label_folders):
        files += [*yaml_files_in(home), *class_lists_in(home)]
    return sorted(files, key=lambda file: file.name == "labels.txt")  # a name that other files have too


def class_lists_in(folder: Path) -> list[Path]:
    return list(filter(is_class_list, files_in(folder, _CLASS_LISTS)))


def read_settings(path: Path, encoding: str | None) -> dict[str, Any]:
    """Read a data.yaml, an obj.data or a class list as the keys of a data.yaml."""
    if is_class_list(path):
        return _read_class_list(path, encoding)
    settings: Any
    if path.suffix.lower() == ".data":
        settings = {
            key: value.strip() for key, _, value in (line.partition("=") for _, line in read_lines(path, encoding))
        }
    elif not isinstance(settings := read_yaml(path, encoding), dict):
        raise UserError(f"{path} is not a YOLO data.yaml: it needs the keys 'train', 'val' and 'names'.")
    settings = {key.strip().lower(): value for key, value in settings.items() if value not in ("", "~", "null", "None")}
    if isinstance(settings.get("names"), str):  # the path of a class list
        file = find_entry([path.parent], settings["names"], Problems())
        files = [file] if file and file.is_file() else class_lists_in(path.parent)
        settings |= _read_class_list(files[0], encoding) if files else {"names": None}
    return settings


def split_place(path: Path, split: str, encoding: str | None) -> Path | None:
    """Find the split's first image folder or list that exists. A data.yaml may name one that was never exported."""
    homes, entries = split_entries(path, read_settings(path, encoding), split)
    return next(filter(None, (find_entry(homes, entry, Problems()) for entry in entries)), None)


def split_entries(path: Path, settings: dict[str, Any], split: str) -> tuple[list[Path], list[str]]:
    """Return the folders that a split's entries may start from, and those entries."""
    value: Any = next((settings[name] for name in SPLIT_NAMES[split] if name in settings), [])
    texts = [settings.get("path", "."), *(value if isinstance(value, list) else [value])]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{path}: 'path' must be a folder, and '{split}' a folder, an image list or a list of those.")
    root, *entries = (text.strip().replace("\\", "/") for text in texts)
    return [path.parent / root, path.parent], list(dict.fromkeys(entries))


def find_entry(homes: list[Path], entry: str, problems: Problems) -> Path | None:
    """Find a path of a data.yaml: as written, or else by its longest ending that lies beside the file."""
    parts = path_parts(entry)
    for home in homes:
        if (home / entry).exists():
            return home / entry
    for start in range(len(parts)):
        for home in homes:
            if (moved := home.joinpath(*parts[start:])).exists():
                problems.add("paths that lead nowhere as written, found nearby", f"{entry} is {moved}")
                return moved
        if start >= len(parts) - 2 and split_of(parts[start]):
            break  # without its split's name, the rest would be another split's folder
    finder = FileFinder(())  # on Windows any letter case leads there
    return next((Path(found) for home in homes if (found := finder.follow(str(home), parts))), None)


def numbered_names(path: Path, settings: dict[str, Any]) -> dict[int, str]:
    """Map each class number to its name, which may be empty."""
    names, count = settings.get("names"), id_key(settings.get("nc"))
    if names is None and isinstance(count, int) and count > 0:
        check_class_count(count, path)
        names = [""] * count
    if isinstance(names, list):
        names = dict(enumerate(names))
    pairs = names.items() if isinstance(names, dict) else []
    check_class_count(len(pairs), path)
    numbered = {key: name for number, name in pairs if isinstance(key := id_key(number), int) and isinstance(name, str)}
    if not pairs or len(numbered) != len(pairs):
        raise UserError(f"{path}: 'names' must list the classes, like [cat, dog] or {{0: cat, 1: dog}}.")
    if count is not None and count != len(numbered):
        raise UserError(f"{path}: nc is {count}, but 'names' lists {len(numbered)} classes. Correct one of them.")
    return {number: clean_name(name) for number, name in sorted(numbered.items())}


def _read_class_list(path: Path, encoding: str | None) -> dict[str, Any]:
    """Read a name from each line. A class may be called # or #1, so only a # and a space start a comment."""
    lines = [line for _, line in read_lines(path, encoding, comment=None)]
    is_ours = read_index(path.parent) is not None  # we write no comments
    comments = {} if is_ours else {index: line for index, line in enumerate(lines) if re.match(r"#+\s", line)}
    names = [line for index, line in enumerate(lines) if index not in comments]
    return {"names": names, "comment lines": list(comments.values())}
