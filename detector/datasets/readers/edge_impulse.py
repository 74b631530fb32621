"""Edge Impulse: JSON in a bounding_boxes.labels or an info.labels, with boxes from the top left corner in pixels."""

from contextlib import suppress
from pathlib import Path

from detector.datasets.locate import files_in
from detector.datasets.parsing import read_json
from detector.datasets.readers.entries import Entry, Instance, class_name, from_entries, numbers_at, record_errors
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.errors import UserError


def read_edge_impulse(source: Source, reading: Reading) -> Parsed:
    entries = edge_impulse_entries(source.path, reading)
    reading.files_read.update(_copies(source.path, entries, reading))
    return from_entries(source, entries, reading)


def edge_impulse_entries(path: Path, reading: Reading) -> list[Entry]:
    """Read the images of all subsets."""
    content = read_json(path, reading.config.encoding)
    with record_errors(path):
        if "files" in content:
            records = list(content["files"])
        else:
            records = [{"path": name, "boundingBoxes": boxes} for name, boxes in content["boundingBoxes"].items()]
    entries = []
    for number, record in enumerate(records, 1):
        with record_errors(f"{path}: image {number}"):
            entry = Entry(str(record["path"]), subset=str(record.get("category") or ""))
            if "boundingBoxes" not in record:
                reading.problems.add("samples without boundingBoxes, so never labelled, left out", entry.image)
                continue
            for item in record["boundingBoxes"] or []:
                box = numbers_at(item, "x", "y", "width", "height")
                entry.objects.append(Instance(class_name(item["label"]), box))
        entries.append(entry)
    if records and not entries:
        raise UserError(f"{path} is an Edge Impulse export without boundingBoxes, so not of object detection.")
    return entries


def _copies(path: Path, entries: list[Entry], reading: Reading) -> list[Path]:
    """Find the files that repeat these labels. An export has them twice in each split's folder, and once above."""

    def by_image(file: Path, listed: list[Entry]) -> dict[Path, list[Instance]]:
        objects = {file.parent / entry.image: entry.objects for entry in listed}
        return {image: found for image, found in objects.items() if found and path.parent in image.parents}

    copies = []
    for file in files_in(path.parent, (".labels",)) + files_in(path.parent.parent, (".labels",)):
        with suppress(UserError, OSError):  # it is then reported as unused
            if by_image(file, edge_impulse_entries(file, Reading(reading.config))) == by_image(path, entries):
                copies.append(file)
    return copies
