"""CSV: a row for each box, under a header that names the columns."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from detector.datasets.locate import FileFinder, files_in, split_of, stem_of
from detector.datasets.parsing import first_bytes, read_text, stand_in_for_data, to_number
from detector.datasets.readers.entries import Entry, Instance, from_entries, record_errors
from detector.datasets.readers.rectangles import Box
from detector.datasets.readers.sniff import TABLE_SUFFIXES
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES

# Names of columns in lower case and without punctuation, the likeliest first.
_IMAGE = (
    "filename imagename imagepath imagefile filepath image imgname imgpath img file fname path imageid frame name id"
)
_CLASS = "classname labelname categoryname class label category name classes labels celltype species classid categoryid"
_SUBSET = "split subset set"
_BOXES = {
    "corners": ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom", "xtl ytl xbr ybr"),
    "sized": (
        "bboxx bboxy bboxwidth bboxheight",
        "x y w h",
        "xmin ymin w h",
        "x y width height",
        "left top width height",
    ),
    "centred": ("xcenter ycenter w h", "xcenter ycenter width height", "cx cy w h"),
    "one cell": ("bbox", "box", "boundingbox"),
}
_RETINANET = ["filename", "xmin", "ymin", "xmax", "ymax", "class"]  # the one usual table without a header


class Table(NamedTuple):
    header: list[str]  # in lower case and without punctuation
    rows: list[tuple[int, list[str]]]  # each with its line number


def read_csv(source: Source, reading: Reading) -> Parsed:
    entries = csv_entries(source.path, reading)
    numbers = [abs(number) for entry in entries for one in entry.objects for number in one.box]
    fractions = 0 < max(numbers, default=0) <= 1
    if fractions:
        reading.problems.add("tables without a number over 1, read as fractions of the image", source.path.name)
    entries += _images_without_rows(source.path, entries, reading)
    return from_entries(source, entries, reading)._replace(normalised=fractions)


def csv_entries(path: Path, reading: Reading) -> list[Entry]:
    """Read the images of all subsets."""
    table = find_table(path, reading.config.encoding, _box_header)
    if table is None:
        if stand_in := stand_in_for_data(first_bytes(path)):
            raise UserError(f"{path} is {stand_in}.")
        raise UserError(
            f"{path} is a CSV file without a known header. A table is read if it has columns such as filename, class, "
            "xmin, ymin, xmax and ymax, or filename, class and bbox for [x, y, width, height]."
        )
    header, rows = table
    form, box_columns = _box_columns(header)
    image_column = _find_column(_IMAGE, header)
    others = [name for name in header if name not in (image_column, *box_columns)]
    class_column, subset_column = _find_column(_CLASS, others), _find_column(_SUBSET, others)
    size_columns = _find_column("imageheight height", others), _find_column("imagewidth width", others)
    if not class_column:
        reading.problems.add("tables without a column 'class' or 'label', read as the one class 'object'", path.name)
    entries: dict[tuple[str, str], Entry] = {}
    for number, cells in rows:
        with record_errors(f"{path}, line {number}"):
            if len(cells) > len(header) and any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells under {len(header)} columns")
            row = {name: cell for name, cell in zip(header, cells) if name and cell.lower() not in ("", "nan", "[]")}
            image, subset = row[image_column], row.get(subset_column, "")
            entry = entries.setdefault((image, subset), Entry(image, subset=subset))
            size = [to_number(row.get(name, 0)) for name in size_columns]
            if any(name in row for name in box_columns):  # else the row marks an image without objects
                box = _box(form, [row[name] for name in box_columns])
                entry.objects.append(Instance(row.get(class_column, "") if class_column else "object", box))
                if abs(size[0] - box[3]) <= 1 and abs(size[1] - box[2]) <= 1:  # the box's size, not the image's
                    continue
            entry.size = size
    return list(entries.values())


def find_table(
    path: Path, encoding: str | None, header_of: Callable[[list[str], list[str]], list[str] | None]
) -> Table | None:
    """Find the separator under which one of the first rows starts a table. Titles may stand above it.

    `header_of` gets a row, as column names and as cells, and returns the table's header if the table starts there.
    """
    text = read_text(path, encoding).replace("\ufeff", "")
    for separator in ",;\t| ":
        rows = _rows(text, separator, path)
        for _, (number, cells) in zip(range(20), rows):
            names = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in cells]
            header = header_of(names, cells)
            if header == names:
                return Table(names, [row for row in rows if row[1] != cells])  # joined files repeat their header
            if header:
                return Table(header, [(number, cells), *rows])
    return None


def _box_header(names: list[str], cells: list[str]) -> list[str] | None:
    if _find_column(_IMAGE, names) and _box_columns(names)[1]:
        return names
    is_retinanet = len(cells) == 6 and cells[0].lower().endswith(IMAGE_SUFFIXES) and re.match(r"$|[^\d.-]", cells[5])
    return _RETINANET if is_retinanet else None


def _rows(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from error


def _find_column(names: str, header: list[str]) -> str:
    """Return the first of the space-separated names that the header has, or an empty string."""
    return next((name for name in names.split() if name in header), "")


def _box_columns(header: list[str]) -> tuple[str, list[str]]:
    """Return how the table writes a box, and the columns that hold it."""
    for form, spellings in _BOXES.items():
        for columns in map(str.split, spellings):
            if set(columns) <= set(header):
                return form, columns
    return "", []


def _box(form: str, cells: list[str]) -> Box:
    if form == "one cell":
        cells = re.split(r"[\s,;]+", cells[0].strip("[]() "))
        if len(cells) != 4:
            raise ValueError(f"a bbox is [x, y, width, height], but this has {len(cells)} parts")
    x, y, third, fourth = map(to_number, cells)
    if form == "corners":
        return x, y, third - x, fourth - y
    return (x - third / 2, y - fourth / 2, third, fourth) if form == "centred" else (x, y, third, fourth)


def _images_without_rows(path: Path, entries: list[Entry], reading: Reading) -> list[Entry]:
    """List the other images of the table's folder as background, unless that folder may serve another split too."""
    folder = FileFinder(IMAGE_SUFFIXES).best_folder(reading.image_folders, [entry.image for entry in entries])
    splits = {split_of(file.stem) for file in files_in(path.parent, TABLE_SUFFIXES)}
    if not folder or any(entry.subset for entry in entries):
        return []
    if "val" in splits or (any(splits) and not split_of(folder.name)):
        return []
    named = {stem_of(entry.image).casefold() for entry in entries}
    return [Entry(file.name) for file in files_in(folder, IMAGE_SUFFIXES) if file.stem.casefold() not in named]
