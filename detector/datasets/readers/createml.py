"""Apple's CreateML: a JSON list of images, whose boxes are a centre and a size in pixels."""

from pathlib import Path

from detector.datasets.locate import stem_of
from detector.datasets.parsing import read_json
from detector.datasets.readers.entries import (
    Entry,
    Instance,
    class_name,
    from_entries,
    numbers_at,
    record_errors,
)
from detector.datasets.readers.sniff import files_holding
from detector.datasets.readers.source import Parsed, Reading, Source


def read_createml(source: Source, reading: Reading) -> Parsed:
    """Read one file, or a folder with a file for each image."""
    files = files_holding(source.path, "CreateML") if source.path.is_dir() else [source.path]
    reading.files_read.update(files)
    entries = [entry for file in files for entry in _entries(file, reading.config.encoding)]
    return from_entries(source, entries, reading)


def is_file_of_one_image(path: Path, encoding: str | None) -> bool:
    """Tell whether the file holds only the image of its own name, as labelImg saves them."""
    return [stem_of(entry.image) for entry in _entries(path, encoding)] == [path.stem]


def _entries(path: Path, encoding: str | None) -> list[Entry]:
    entries = []
    for number, record in enumerate(read_json(path, encoding), 1):
        with record_errors(f"{path}: image {number}"):
            # Apple documents imagefilename and annotation. Most tools write image and annotations.
            entry = Entry(str(record.get("imagefilename") or record["image"]))
            for item in record["annotation" if "annotation" in record else "annotations"] or []:
                x, y, width, height = numbers_at(item["coordinates"], "x", "y", "width", "height")
                box = x - width / 2, y - height / 2, width, height
                entry.objects.append(Instance(class_name(item["label"]), box))
        entries.append(entry)
    return entries
