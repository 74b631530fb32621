"""DOTA: per image a text file of rows `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`, in pixels."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from detector.datasets.locate import files_in, folders_in, split_of
from detector.datasets.parsing import read_lines, to_number
from detector.datasets.readers.entries import Entry, Instance, from_entries, polygon_object, record_errors
from detector.datasets.readers.sniff import format_of
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.split_lists import text_labels_in

_FOLDERS = ("labeltxt", "annfiles", "labels", "annotations")  # a version may follow, as in labelTxt-v1.5


def read_dota(source: Source, reading: Reading) -> Parsed:
    files = text_labels_in(source.path, "DOTA", reading)
    reading.files_read.update(files)
    return from_entries(source, [Entry(file.stem, objects=_objects(file, reading)) for file in files], reading)


def holds_labels(folder: Path) -> bool:
    """Tell by the first files that have any rows, so that a large folder in another format is not read through."""
    filled = (file for file in files_in(folder, (".txt",)) if file.is_file() and file.stat().st_size)
    return "DOTA" in map(format_of, islice(filled, 10))


def label_folder(parents: Sequence[Path], split: str) -> Path | None:
    """Find a split's labels in one of the folders: in its labelTxt/, or one level below that."""
    homes = [child for parent in parents for child in folders_in(parent) if child.name.lower().startswith(_FOLDERS)]
    below = [child for home in homes for child in folders_in(home) if split_of(child.name) in (None, split)]
    return next(filter(holds_labels, homes + below), None)


def _objects(file: Path, reading: Reading) -> list[Instance]:
    objects = []
    for number, line in read_lines(file, reading.config.encoding):
        if re.match(r"\W*(imagesource|gsd|acquisition ?dates?)\W*:", line, re.IGNORECASE):
            continue
        with record_errors(f"{file}, line {number}"):
            words = re.split(r"[,;]?\s+|;", line.replace('"', "").strip(" \t,;"))  # a bare comma may be a decimal one
            words = words if len(words) > 8 else [word.strip() for word in line.replace('"', "").split(",")]
            if len(words) < 9:
                raise ValueError(f"a DOTA row has four corners and a class, but this has {len(words)} values")
            corners, name = list(map(to_number, words[:8])), words[8:]
            if len(name) > 1 and re.fullmatch(r"[\d.,]+", name[-1]) and to_number(name.pop()):
                reading.problems.add("objects marked difficult, trained on and scored like the rest", file.name)
        reading.note_rotated(file.name)
        objects.append(polygon_object(" ".join(name), [corners]))
    return objects
