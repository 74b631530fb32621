"""The list beside label images that says which class each value is."""

import csv
import re
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detector.datasets.annotations import check_class_count, clean_name
from detector.datasets.locate import files_in
from detector.datasets.parsing import id_key, read_json, read_lines
from detector.datasets.problems import some
from detector.datasets.readers.mask_files import COLOUR, MaskFile, as_key, colour_values, numbers_of
from detector.datasets.readers.source import Reading
from detector.errors import UserError

# Those of Roboflow, CVAT, LabelMe and CamVid, and their like. The likeliest come first.
_LIST_NAMES = (
    r"_?class(es|_?dict)\.csv",
    r"label_?(map|colors)\.txt",
    r"(_?classes|class_?names)\.txt",
    r"labels\.txt",
    r"(id2label|label2id|label_?map|class(es|_?(names|map|mapping|dict)))\.json",
)
_NO_CLASS = re.compile(r"[_ ]*(back_?ground|bg|(?P<void>void|ignored?|unlabell?ed))[_ ]*", re.IGNORECASE)
_CVAT_LINE = re.compile(r"(.+):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*:[^:]*:[^:]*")
_COLOUR_CELL = re.compile(r'"?(#[0-9a-f]{6}\b|[(\[]\d+, *\d+, *\d+[)\]])"?', re.IGNORECASE)
_SPACED = re.compile(r"(\d+)\s+(\d+)\s+(\d+)\s+(\S.*)|(\d+)[\s:=]+(\S.*)|(.*[^\s:=])[\s:=]+(\d+)")
_Rows = dict[int, tuple[str, list[int]]]  # by line or entry: a name and its numbers


class ValueNames(NamedTuple):
    path: Path
    names: dict[int, str]  # by value. The name is empty for the background and the like
    states_values: bool  # False if they go by the order of the lines
    by_index: dict[int, str]  # for masks of numbers beside a list of colours
    voids: list[int]  # the values of unlabelled pixels, where the background has another

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.names.values())))

    def of(self, file: MaskFile) -> list[str | None]:
        """Name each of the file's values, by itself or else by its index. None is for one that is not listed."""
        values, listed = file.values.tolist(), list(self.names)
        if file.is_soft:
            values = [_nearest(value, listed) for value in values]
        return [self.names.get(value, self.by_index.get(file.indices.get(value, value))) for value in values]


def is_value_list(path: Path) -> bool:
    return any(re.fullmatch(name, path.name.lower()) for name in _LIST_NAMES)


def value_lists_in(folder: Path) -> list[Path]:
    files = files_in(folder, (".csv", ".txt", ".json"))
    return [file for name in _LIST_NAMES for file in files if re.fullmatch(name, file.name.lower())]


def read_value_names(path: Path, reading: Reading) -> ValueNames:
    """Read rows that each hold a name with its number or its red, green and blue, or else only names."""
    rows, states_values = (_json_rows if path.suffix.lower() == ".json" else _text_rows)(path, reading.config.encoding)
    check_class_count(len(rows) - 2, path)
    names = _by_value(rows, path) if states_values else _by_line([name for name, _ in rows.values()])
    is_void = {value: bool(match["void"]) for value, name in names.items() if (match := _NO_CLASS.fullmatch(name))}
    voids = [value for value in is_void if is_void[value] and not all(is_void.values())]
    names = {value: "" if value in is_void else clean_name(name) for value, name in names.items()}
    if not any(names.values()):
        raise UserError(f"{path} should name the classes of the masks beside it, but it names none.")
    if len(names) > 1 and 0 in names and all(names.values()) and reading.config.mask_background in (None, 0):
        kind = "classes of the value 0, taken for the background (data.mask_background=-1 keeps them)"
        reading.problems.add(kind, f"{names[0]} in {path}")
        names[0] = ""
    return ValueNames(path, names, states_values, _by_index(names, rows) if max(names) >= COLOUR else names, voids)


def class_names(file: MaskFile, names: ValueNames | None) -> list[str]:
    """Return the class of each value. Without a list it is a name that data.rename takes without quotes."""
    values = file.values.tolist()
    if names is None:
        return ["rgb_{}_{}_{}".format(*numbers_of(value)) if value >= COLOUR else str(value) for value in values]
    found = names.of(file)
    if unlisted := [as_key(value) for value, name in zip(values, found) if not name]:
        raise UserError(
            f"{file.path} has values that are no class in {names.path}: {some(unlisted)}.\n"
            "Add them to that list, or set data.mask_values=objects if each value is one object."
        )
    return list(map(str, found))


def _text_rows(path: Path, encoding: str | None) -> tuple[_Rows, bool]:
    """Return the rows, and whether they state values."""
    lines = {
        n: line for n, line in read_lines(path, encoding, comment=None) if not re.match(r"#+(\s|$)|[,;\s]*$", line)
    }
    rows = {number: _row(line[:1000]) for number, line in lines.items()}
    numbered = [name for name, numbers in rows.values() if numbers]
    # In a plain list, too, some names have numbers: "class 1", "class 2".
    is_plain = 2 * len(numbered) <= len(rows) or len(set(numbered)) < len(numbered)
    is_table = path.suffix.lower() == ".csv" and any(map(_separator, lines.values()))
    if is_plain and not is_table:
        return {number: (line, []) for number, line in lines.items()}, False
    return rows, True


def _json_rows(path: Path, encoding: str | None) -> tuple[_Rows, bool]:
    """Take a list of names, names by their values, or values or colours by their names."""
    content, rows = read_json(path, encoding), []
    match content:
        case list() if all(isinstance(name, str) for name in content):
            return {number: (name, []) for number, name in enumerate(content, 1)}, False
        case dict():
            for key, value in content.items():
                name, stated = (
                    (value, id_key(key)) if isinstance(id_key(key), int) and type(value) is str else (key, value)
                )
                rows.append((name, _row(f"name\t{stated}")[1] if isinstance(stated, int | str | list) else []))
    if not rows or not all(numbers for _, numbers in rows):
        raise UserError(
            f'{path} should name the classes of the masks beside it, as in {{"1": "bolt"}} or {{"bolt": [255, 0, 0]}}.'
        )
    return dict(enumerate(rows, 1)), True


def _row(line: str) -> tuple[str, list[int]]:
    """Split a line into its name and its numbers."""
    if match := _CVAT_LINE.fullmatch(line):
        return match[1], [int(number[:20]) for number in match.groups()[1:]]
    if (match := _COLOUR_CELL.search(line)) and (rest := line.replace(match[0], "").strip(" :=")):
        name, numbers = _row(rest)
        colour = bytes.fromhex(match[1][1:]) if "#" in match[1] else map(int, re.findall(r"\d+", match[1]))
        return name, [*numbers[:1], *colour]
    if separator := _separator(line):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    else:
        cells = list(match.groups()) if (match := _SPACED.fullmatch(line)) else [line]
    cells = list(filter(None, cells))
    numbers = [key for key in map(id_key, cells) if isinstance(key, int)]
    names = [cell for cell in cells if not isinstance(id_key(cell), int)]
    if not names:  # a class may be called 7
        return cells[-1] if cells else "", numbers[:-1]
    return names[0], numbers[-4:]  # an id may come before a colour


def _separator(line: str) -> str | None:
    return next((one for one in "\t;," if one in re.sub(r'"[^"]*"', "", line)), None)


def _by_value(rows: _Rows, path: Path) -> dict[int, str]:
    names: dict[int, str] = {}
    unit = "entry" if path.suffix.lower() == ".json" else "line"
    for number, (name, numbers) in dropwhile(lambda row: not row[1][1], rows.items()):  # a header has no numbers
        numbers = numbers[-3:]
        if not name or len(numbers) not in (1, 3) or max(map(abs, numbers)) >= (2**16 if numbers[1:] else COLOUR):
            raise UserError(f"{path}, {unit} {number}: expected a class with its value, or its red, green and blue.")
        value = int(colour_values(numbers))
        if names.setdefault(value, name) != name:
            raise UserError(f"{path}, {unit} {number}: {name} has the same value as {names[value]}.")
    return names


def _by_index(names: dict[int, str], rows: _Rows) -> dict[int, str]:
    """Number a list of colours by its ids, or else by its lines, unless it leaves open what 0 is."""
    if ids := {numbers[0]: names[int(colour_values(numbers[1:]))] for _, numbers in rows.values() if len(numbers) == 4}:
        return ids
    listed = [*names.values()]
    return dict(enumerate(listed, int(all(listed)))) if all(listed) or not listed[0] else {}


def _by_line(names: list[str]) -> dict[int, str]:
    """Number names from 1, or from 0 if the background is among them. A header, or LabelMe's __ignore__, has none."""
    names = (
        names[1:] if names and re.fullmatch(r"__ignore__|class(es|.?name)?|names?|labels?", names[0], re.I) else names
    )
    has_background = any(_NO_CLASS.fullmatch(name) for name in names[:1]) or "background" in map(str.lower, names)
    return dict(enumerate(names, 0 if has_background else 1))


def _nearest(value: int, listed: list[int]) -> int:
    """Return the listed value that a JPEG or a filter may have turned into this one."""
    distances = [np.abs(np.subtract(numbers_of(one), numbers_of(value))).max() for one in listed]
    return listed[int(np.argmin(distances))] if min(distances) <= 32 <= max(numbers_of(value)) else value
