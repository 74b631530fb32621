"""KITTI: per image a text file of rows `class truncated occluded alpha left top right bottom ...`, in pixels."""

import re
from pathlib import Path

from detector.datasets.annotations import clean_name
from detector.datasets.locate import files_in, folders_at
from detector.datasets.parsing import read_lines, to_number
from detector.datasets.readers.entries import Entry, Instance, from_entries, ignored_as_crowds, record_errors
from detector.datasets.readers.sniff import format_of
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.split_lists import listed_files, text_labels_in

LABEL_FOLDERS = ("label_2", "training/label_2", "labels")

_NUMBERS = 14  # after the class; a result has a score too
_IS_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE).fullmatch


def read_kitti(source: Source, reading: Reading) -> Parsed:
    """Read a folder of labels, or a split list."""
    if source.path.is_dir():
        files = text_labels_in(source.path, "KITTI", reading)
    else:
        files = listed_files(source.path, label_folder(source.path) or source.path.parent, ".txt", reading)
    reading.files_read.update(files)
    entries = [Entry(file.stem, objects=_objects(file, reading.config.encoding)) for file in files]
    names = {clean_name(one.name) for entry in entries for one in entry.objects}
    ignored = {name for name in names if name.lower() == "dontcare"}
    ignored_as_crowds(entries, ignored, sorted(names - ignored), source.path, reading)
    return from_entries(source, entries, reading)


def holds_labels(folder: Path) -> bool:
    return "KITTI" in map(format_of, files_in(folder, (".txt",)))


def label_folder(split_list: Path) -> Path | None:
    """Find the KITTI labels that a list such as ImageSets/train.txt picks from."""
    folders = (folder for parent in split_list.parents[:2] for folder in folders_at(parent, LABEL_FOLDERS))
    # The first files settle it, so that a large folder in another format is not read through.
    return next((home for home in folders if "KITTI" in map(format_of, files_in(home, (".txt",))[:100])), None)


def _objects(file: Path, encoding: str | None) -> list[Instance]:
    objects = []
    for number, line in read_lines(file, encoding):
        with record_errors(f"{file}, line {number}"):
            words = line.split()
            # Some tools write class names with spaces.
            name_end = next((index for index in range(1, len(words)) if _IS_NUMBER(words[index])), len(words))
            values = words[name_end:]
            if len(values) not in (_NUMBERS, _NUMBERS + 1):
                raise ValueError(f"a KITTI row has {_NUMBERS} numbers after its class, but this has {len(values)}")
            left, top, right, bottom = map(to_number, values[3:7])
        objects.append(Instance(" ".join(words[:name_end]), (left, top, right - left, bottom - top)))
    return objects
