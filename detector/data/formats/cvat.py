"""CVAT for images: one XML file for a task or a project."""

from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.formats.entries import (
    OUTLINE_NOTE,
    ROTATED_NOTE,
    Box,
    Entry,
    Instance,
    box_around,
    box_around_rotated,
    from_entries,
    numbers_at,
    record_errors,
)
from detector.data.formats.parsing import read_xml, to_number
from detector.data.formats.source import Parsed, Reading, Source
from detector.errors import UserError


def read_cvat(source: Source, reading: Reading) -> Parsed:
    entries = cvat_entries(source.path, reading)
    # Subsets often number their images alike, so the folder that has the subsets' folders comes first.
    folders = sorted(reading.likely_folders, key=lambda home: not any((home / e.image).is_file() for e in entries[:1]))
    return from_entries(source, entries, reading)._replace(likely_folders=folders)


def cvat_entries(path: Path, reading: Reading) -> list[Entry]:
    """Read the images of all subsets."""
    root = read_xml(path, reading.config.encoding)
    if root.find("track") is not None:
        raise UserError(f"{path} is in the format CVAT for video, which is not read.\nExport it as CVAT for images.")
    entries = []
    for number, image in enumerate(root.findall("image"), 1):
        with record_errors(f"{path}: image {number} ({image.get('name')})"):
            name, subset = image.attrib["name"], image.get("subset", "")
            size = [to_number(image.get(side) or 0) for side in ("height", "width")]
            # A project keeps each subset's images in a folder of its name.
            entry = Entry(f"{subset}/{name}" if subset else name, size, subset=subset)
            for shape in image:
                if shape.tag in ("box", "ellipse", "polygon", "mask"):
                    entry.objects.append(Instance(shape.attrib["label"], _box(shape, name, reading)))
                else:
                    reading.problems.add(f"<{shape.tag}> annotations, which have no box, left out", name)
        entries.append(entry)
    return entries


def _box(shape: Element, image: str, reading: Reading) -> Box:
    degrees = to_number(shape.get("rotation") or 0)
    if shape.tag != "box" or degrees:
        reading.problems.add(ROTATED_NOTE if shape.tag == "box" else OUTLINE_NOTE, image)
    if shape.tag == "polygon":
        return box_around([point.split(",") for point in shape.attrib["points"].split(";")])
    if shape.tag == "mask":
        return numbers_at(shape.attrib, "left", "top", "width", "height")
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers_at(shape.attrib, "cx", "cy", "rx", "ry")
        return box_around_rotated((x - rx, y - ry, 2 * rx, 2 * ry), degrees, ellipse=True)
    x0, y0, x1, y1 = numbers_at(shape.attrib, "xtl", "ytl", "xbr", "ybr")
    return box_around_rotated((x0, y0, x1 - x0, y1 - y0), degrees)
