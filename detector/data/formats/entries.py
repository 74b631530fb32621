"""What the formats without ids have in common: a list of images, each with its named boxes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from detector.data.annotations import Annotations, Category, clean_name, collect
from detector.data.formats.locate import split_of
from detector.data.formats.parsing import distinct_ids, to_number
from detector.data.formats.source import Reading, Source
from detector.data.images import IMAGE_SUFFIXES
from detector.data.problems import Problems
from detector.data.verify import with_images
from detector.errors import UserError

Box = Sequence[float]  # x, y, width, height

AROUND = "polygons, masks and other outlines, given the box around them"
ROTATED = "rotated boxes, given the upright box around them"


@dataclass
class Entry:
    image: str
    size: Sequence[float] = (0, 0)  # height and width, if the file gives them
    objects: list[tuple[str, Box]] = field(default_factory=list)
    other_name: str = ""  # tried if `image` leads nowhere
    subset: str = ""  # the split, in a file that holds several


def from_entries(source: Source, entries: list[Entry], reading: Reading, fractions: bool = False) -> Annotations:
    """The source's split, checked against its images. Classes are numbered from 1, in the order of their names."""
    entries = _of_subset(entries, source.subset, reading)
    names = sorted({clean_name(name) for entry in entries for name, _ in entry.objects})
    if "" in names:
        image = next(entry.image for entry in entries if any(not clean_name(name) for name, _ in entry.objects))
        raise UserError(f"{source.path}: an object of {image} has an empty name, so its class is unknown.")
    categories = [Category(number, name) for number, name in enumerate(names, 1)]
    other_names = [entry.other_name for entry in entries] if any(entry.other_name for entry in entries) else []
    return with_images(pack(source.path, entries, categories), reading, other_names, fractions)


def pack(path: Path, entries: Sequence[Entry], categories: Sequence[Category]) -> Annotations:
    positions = {category.name: index for index, category in enumerate(categories)}
    return collect(
        path,
        categories,
        image_ids=distinct_ids([stem_of(entry.image) for entry in entries]),
        paths=[entry.image for entry in entries],
        sizes=[entry.size for entry in entries],
        box_images=[index for index, entry in enumerate(entries) for _ in entry.objects],
        boxes=[box for entry in entries for _, box in entry.objects],
        box_categories=[positions[clean_name(name)] for entry in entries for name, _ in entry.objects],
    )


def stem_of(image: str) -> str:
    name = image.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


@contextmanager
def naming_faults(where: object) -> Iterator[None]:
    """Report a missing or malformed field of a record as the user's error."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{where} has no {error}.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{where} is malformed: {error}.") from error


def around(points: Sequence[Sequence[object]]) -> Box:
    xs, ys = zip(*([to_number(x), to_number(y)] for x, y in points))
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def upright(box: Box, degrees: float, ellipse: bool = False) -> Box:
    """The box around a box, or around the ellipse within it, that is turned about its centre."""
    x, y, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    parts = (abs(width) * cos, abs(height) * sin), (abs(width) * sin, abs(height) * cos)
    new_width, new_height = (math.hypot(*pair) if ellipse else sum(pair) for pair in parts)
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height


def rotation(value: object, where: str, problems: Problems) -> float:
    """The degrees in CVAT's attribute `rotation`, which may be absent, or a user's own attribute of that name."""
    try:
        degrees = to_number(value or 0)
    except ValueError:
        problems.add("rotations that are no number, taken as 0", where)
        return 0
    if degrees:
        problems.add(ROTATED, where)
    return degrees


def _of_subset(entries: list[Entry], split: str, reading: Reading) -> list[Entry]:
    """Train is all that is neither val nor test. Test stands in for a missing val, and the whole file for either."""
    groups: dict[str | None, list[Entry]] = {"train": [], "val": [], "test": []}
    for entry in entries:
        groups.get(split_of(entry.subset), groups["train"]).append(entry)
    chosen = groups["train"] if split == "train" else groups["val"] or groups["test"]
    if split == "train" and chosen and groups["test"]:
        remedy = "exported alone, data.val= scores them" if groups["val"] else "data.val=THIS_FILE scores them"
        reading.problems.add(
            f"images of the test subset, left out ({remedy})", groups["test"][0].image, len(groups["test"])
        )
    return chosen or entries
