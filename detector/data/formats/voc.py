"""Pascal VOC: one XML file per image. Corners are taken as written, so a box is xmax - xmin wide."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.formats.entries import (
    ROTATED_NOTE,
    Box,
    Entry,
    Instance,
    box_around_rotated,
    from_entries,
    rotation_degrees,
)
from detector.data.formats.locate import FileFinder, files_in, folders_at, split_of
from detector.data.formats.parsing import read_lines, read_xml, to_number
from detector.data.formats.source import Parsed, Reading, Source
from detector.data.images import IMAGE_SUFFIXES
from detector.data.problems import Problems, some
from detector.errors import UserError


def read_voc(source: Source, reading: Reading) -> Parsed:
    """Read a folder of XML, one XML file or a split list."""
    path = source.path
    if path.is_dir():
        folder, files = path, xml_files(path)
    else:
        folder, files = (path.parent, [path]) if path.suffix.lower() == ".xml" else _listed_files(path, reading)
    reading.files_read.update(files)
    return from_entries(source, [_entry(file, folder, reading) for file in files], reading)


def xml_files(folder: Path) -> list[Path]:
    """List a folder's XML files. Annotations/ and labels/ may keep them in subfolders that are no other splits."""
    files = files_in(folder, (".xml",), recursive=folder.name.lower() in ("annotations", "labels"))
    return [file for file in files if file.parent == folder or not split_of(str(file.parent.relative_to(folder)))]


def find_listed(path: Path, encoding: str | None) -> tuple[Path, list[tuple[int, str, str | None]]]:
    """Return a split list's folder of XML, and each line's number, text and XML file, if it has one."""
    finder = FileFinder((".xml",))
    folder = next((home for parent in path.parents[:3] for home in folders_at(parent, ["Annotations"])), path.parent)

    def find(name: str) -> str | None:
        name = name.strip("\"'")
        name = name.rpartition(".")[0] if name.lower().endswith((*IMAGE_SUFFIXES, ".xml")) else name
        return finder.find(folder, f"{name}.xml")

    # A class's own list follows each name with 1, 0 or -1.
    lines = read_lines(path, encoding)
    return folder, [(number, line, find(line) or find(re.sub(r"\s+(-1|0|1)$", "", line))) for number, line in lines]


def _listed_files(path: Path, reading: Reading) -> tuple[Path, list[Path]]:
    folder, lines = find_listed(path, reading.config.encoding)
    if missing := [f"line {number}: {line[:200]}" for number, line, file in lines if file is None]:
        raise UserError(
            f"{path} is read as a Pascal VOC split list, but {folder} has no XML file for:\n  "
            + some(missing, "\n  ")
            + "\nRestore the files or remove those lines."
        )
    files: dict[Path, None] = {}
    for _, line, file in lines:
        if Path(str(file)) in files:
            reading.problems.add("images listed twice, read once", line)
        files[Path(str(file))] = None
    return folder, list(files)


def _entry(file: Path, folder: Path, reading: Reading) -> Entry:
    root = read_xml(file, reading.config.encoding)
    if root.tag != "annotation":
        raise UserError(f"{file} is not a Pascal VOC annotation: it starts with <{root.tag}>, not <annotation>.")
    name = str(file.relative_to(folder).with_suffix("")) if folder in file.parents else file.stem
    size = [_number(root, f"size/{side}", str(file), default="0") for side in ("height", "width")]
    entry = Entry(name, size, other_name=_text(root, "filename"))
    # Direct children only: a person's <part> has a name and a box too.
    for number, item in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        where = f"{file}: object {number}"
        if not _text(item, "name"):
            raise UserError(f"{where} has no <name>, so its class is unknown.")
        if _text(item, "difficult").lower() in ("1", "true"):
            reading.problems.add("objects marked difficult, trained on and scored like the rest", file.name)
        entry.objects.append(Instance(_text(item, "name"), _box(item, where, reading.problems)))
    return entry


def _box(item: Element, where: str, problems: Problems) -> Box:
    if item.find("bndbox") is None and item.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, angle = (
            _number(item, f"robndbox/{tag}", where) for tag in ("cx", "cy", "w", "h", "angle")
        )
        problems.add(ROTATED_NOTE, where)
        return box_around_rotated((x - width / 2, y - height / 2, width, height), math.degrees(angle))
    x0, y0, x1, y1 = (_number(item, f"bndbox/{tag}", where) for tag in ("xmin", "ymin", "xmax", "ymax"))
    box = x0, y0, x1 - x0, y1 - y0
    angles = [_text(entry, "value") for entry in item.iter("attribute") if _text(entry, "name") == "rotation"]
    degrees = rotation_degrees(angles[0], where, problems) if angles else 0
    return box_around_rotated(box, degrees) if degrees else box


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: Element, tag: str, where: str, default: str = "") -> float:
    text = _text(element, tag) or default
    if not text:
        raise UserError(f"{where} has no <{tag}>.")
    try:
        return to_number(text)
    except ValueError as error:
        raise UserError(f"{where} has a bad <{tag}>: {error}.") from error
