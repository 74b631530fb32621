"""Pascal VOC: one XML file per image. Corners are taken as written, so a box is xmax - xmin wide."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.annotations import Annotations, Category, clean_name, collect
from detector.data.formats.locate import FileFinder, files_in, folders_at
from detector.data.formats.parsing import ids_from_stems, read_lines, read_xml, to_number
from detector.data.formats.source import Reading, Source
from detector.data.images import IMAGE_SUFFIXES
from detector.data.problems import some
from detector.data.verify import with_images
from detector.errors import UserError


def read_voc(source: Source, reading: Reading) -> Annotations:
    """Read a folder of XML, one XML file or a split list."""
    path, problems = source.path, reading.problems
    if path.is_dir():
        folder, files = path, files_in(path, (".xml",))
    else:
        folder, files = (path.parent, [path]) if path.suffix.lower() == ".xml" else _listed_files(path, reading)
    sizes, declared_names, box_images, boxes, names = [], [], [], [], []
    for index, file in enumerate(files):
        root = read_xml(file, reading.config.encoding)
        if root.tag != "annotation":
            raise UserError(f"{file} is not a Pascal VOC annotation: it starts with <{root.tag}>, not <annotation>.")
        declared_names.append(_text(root, "filename"))
        sizes.append([_number(root, f"size/{side}", str(file), default="0") for side in ("height", "width")])
        # Direct children only: a person's <part> has a name and a box too.
        for number, item in enumerate(root.findall("object") + root.findall("objects/object"), 1):
            where = f"{file}: object {number}"
            if not _text(item, "name"):
                raise UserError(f"{where} has no <name>, so its class is unknown.")
            x0, y0, x1, y1 = (_number(item, f"bndbox/{tag}", where) for tag in ("xmin", "ymin", "xmax", "ymax"))
            if _text(item, "difficult").lower() in ("1", "true"):
                problems.add("objects marked difficult, trained on and scored like the rest", file.name)
            box_images.append(index)
            boxes.append((x0, y0, x1 - x0, y1 - y0))
            names.append(clean_name(_text(item, "name")))
    positions = {name: index for index, name in enumerate(sorted(set(names)))}
    annotations = collect(
        path,
        [Category(index + 1, name) for name, index in positions.items()],
        image_ids=ids_from_stems(files),
        paths=[
            str(file.relative_to(folder).with_suffix("")) if folder in file.parents else file.stem for file in files
        ],
        sizes=sizes,
        box_images=box_images,
        boxes=boxes,
        box_categories=[positions[name] for name in names],
    )
    return with_images(annotations, reading, declared_names)


def _listed_files(path: Path, reading: Reading) -> tuple[Path, list[Path]]:
    finder = FileFinder((".xml",))
    folder = next((home for parent in path.parents[:3] for home in folders_at(parent, ["Annotations"])), path.parent)
    files: dict[str, None] = {}
    missing = []
    for number, line in read_lines(path, reading.config.encoding):
        name = line.strip("\"'")
        name = name.rpartition(".")[0] if name.lower().endswith((*IMAGE_SUFFIXES, ".xml")) else name
        # A class's own list follows each name with 1, 0 or -1.
        file = finder.find(folder, f"{name}.xml") or finder.find(folder, re.sub(r"\s+(-1|0|1)$", "", name) + ".xml")
        if file is None:
            missing.append(f"line {number}: {line[:200]}")
        elif file in files:
            reading.problems.add("images listed twice, read once", line)
        else:
            files[file] = None
    if missing:
        raise UserError(
            f"{path} is read as a Pascal VOC split list, but {folder} has no XML file for:\n  "
            + some(missing, "\n  ")
            + "\nRestore the files or remove those lines. For a YOLO set, name its data.yaml."
        )
    return folder, list(map(Path, files))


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
