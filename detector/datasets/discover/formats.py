"""The reader of each format, by the name that `sniff.format_of` gives it, and why none takes a path."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from detector.datasets.locate import files_in, split_of
from detector.datasets.parsing import first_bytes, stand_in_for_data
from detector.datasets.problems import some
from detector.datasets.readers.coco import read_coco
from detector.datasets.readers.createml import read_createml
from detector.datasets.readers.cvat import read_cvat
from detector.datasets.readers.dota import read_dota
from detector.datasets.readers.edge_impulse import read_edge_impulse
from detector.datasets.readers.kitti import read_kitti
from detector.datasets.readers.label_images import read_label_images
from detector.datasets.readers.label_studio import read_label_studio
from detector.datasets.readers.labelbox import read_labelbox
from detector.datasets.readers.labelme import read_labelme
from detector.datasets.readers.mask_pairs import LABEL_IMAGES
from detector.datasets.readers.sagemaker import read_sagemaker
from detector.datasets.readers.sniff import LABEL_SUFFIXES, format_of
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.table import read_csv
from detector.datasets.readers.via import read_via
from detector.datasets.readers.voc import read_voc
from detector.datasets.readers.yolo import read_yolo
from detector.datasets.readers.yolo_settings import is_class_list
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES

READERS: dict[str, Callable[[Source, Reading], Parsed]] = {
    "COCO": read_coco,
    "Pascal VOC": read_voc,
    "YOLO": read_yolo,
    "LabelMe": read_labelme,
    "CVAT": read_cvat,
    "Label Studio": read_label_studio,
    "CSV": read_csv,
    "CreateML": read_createml,
    "VIA": read_via,
    "KITTI": read_kitti,
    "DOTA": read_dota,
    "Edge Impulse": read_edge_impulse,
    "SageMaker": read_sagemaker,
    "Labelbox": read_labelbox,
    LABEL_IMAGES: read_label_images,
}

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")
_PROSE = re.compile(r"readme|licen[cs]e|requirements|changelog", re.IGNORECASE)


def refusal(path: Path, split: str) -> UserError:
    """Build the error for a file or folder that no reader takes. It advises no edit, as the files may be sound."""
    if not path.is_dir():
        lines = [f"data.{split}: {path} is {_describe(path, split)}."]
    elif found := _label_like_files(path, split):
        lines = [f"data.{split}: {path} holds no annotations for {split} that can be read. These look like labels:"]
        lines.append("  " + some(found, "\n  "))
    else:
        lines = [f"data.{split}: {path} holds no annotations for {split}, nor any file that looks like labels."]
    return UserError("\n".join([*lines, f"Name an unpacked export in one of {', '.join(READERS)}."]))


def _label_like_files(folder: Path, split: str) -> list[str]:
    """Describe the files that may hold labels, in one line for each folder and kind. Known formats come first."""
    groups: dict[tuple[Path, str], list[Path]] = {}
    for file in files_in(folder, LABEL_SUFFIXES + _ARCHIVE_SUFFIXES, recursive=True):
        if file.is_file() and os.access(file, os.R_OK) and not _PROSE.match(file.name):
            groups.setdefault((file.parent, _describe(file, split, folder)), []).append(file)
    lines = []
    for (_, description), (first, *rest) in sorted(groups.items(), key=lambda item: not format_of(item[1][0])):
        more = f" and {len(rest):,} more" if rest else ""
        lines.append(f"{first.relative_to(folder)}{more}: {description}")
    return lines


def _describe(file: Path, split: str, within: Path | None = None) -> str:
    """Say what the file holds, in words that follow "is"."""
    format, start = format_of(file), first_bytes(file)
    if format and format not in READERS:
        return f"in the format {format}, which is not read"
    if file.name.lower().endswith(_ARCHIVE_SUFFIXES):
        return "an archive, which has to be unpacked first"
    if stand_in := stand_in_for_data(start):
        return stand_in
    if format:
        own_split = split_of(str(file.relative_to(within or file.parent)))
        if own_split not in (None, split):
            return f"{format} labels, but their path says {own_split}"
        if format == "YOLO":
            return "YOLO labels, but their images are neither beside them nor in images/"
        return f"{format} labels, which are read if you name them"
    if is_class_list(file):
        return "a list of classes"
    return _describe_unknown(file, start)


def _describe_unknown(file: Path, start: bytes) -> str:
    if not start:
        return "empty"
    if start.startswith((b"{", b"[")):
        keys = dict.fromkeys(key.decode() for key in re.findall(rb'"([A-Za-z_][\w -]{0,30})"\s*:', start))
        return "JSON, but not in a known format" + (f" (its first keys: {', '.join(list(keys)[:5])})" if keys else "")
    if start.startswith(b"<"):
        return "XML, but not in a known format"
    if file.name.lower().endswith(IMAGE_SUFFIXES):
        return "an image, not in a known format of labels"
    if start.splitlines()[0].decode(errors="replace").strip().lower().endswith(IMAGE_SUFFIXES):
        return "a list of images, but no labels were found for them"
    return "not in a known format"
