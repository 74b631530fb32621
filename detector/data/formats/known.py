"""The formats that we read or can at least name, and how the start of a file gives each away."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from detector.data.formats import table
from detector.data.formats.coco import read_coco
from detector.data.formats.cvat import read_cvat
from detector.data.formats.label_studio import read_label_studio
from detector.data.formats.labelme import read_labelme
from detector.data.formats.parsing import first_bytes
from detector.data.formats.source import Parsed, Reading, Source
from detector.data.formats.voc import read_voc
from detector.data.formats.yolo import ROW_PATTERN, read_yolo

READERS: dict[str, Callable[[Source, Reading], Parsed]] = {
    "COCO": read_coco,
    "Pascal VOC": read_voc,
    "YOLO": read_yolo,
    "LabelMe": read_labelme,
    "CVAT": read_cvat,
    "Label Studio": read_label_studio,
    "CSV": table.read_csv,
}


class Sign(NamedTuple):
    format: str
    suffixes: str | tuple[str, ...]
    pattern: bytes = b""


# The first that fits names the file.
SIGNS = (
    Sign("COCO", ".json", rb'\A\{.*"images"\s*:\s*\['),
    Sign("LabelMe", ".json", rb'\A\{.*"(shapes"\s*:\s*\[|imageData")'),
    Sign("Label Studio", ".json", rb'\A\[.*"(result"\s*:\s*\[|data"\s*:\s*\{)'),
    Sign("Label Studio JSON-MIN", ".json", rb'\A\[.*"original_width"'),
    Sign("CreateML", ".json", rb'\A\[.*"coordinates"'),
    Sign("VGG Image Annotator", (".json", ".csv"), rb"shape_attributes|_via_settings"),
    Sign("VoTT JSON", (".json", ".vott"), rb'"assets?"\s*:\s*\{|"securityToken"'),
    Sign("Supervisely", ".json", rb'"classTitle"'),
    Sign("Datumaro", ".json", rb'"categories"\s*:\s*\{\s*"label"'),
    Sign("BDD100K", ".json", rb'"box2d"'),
    Sign("Darwin or FiftyOne JSON", ".json", rb'"bounding_box"'),
    Sign("Labelbox", (".json", ".ndjson"), rb'"data_row"|"Labeled Data"'),
    Sign("GeoJSON", (".json", ".geojson"), rb'"FeatureCollection"'),
    Sign("COCO", ".json", rb'\A\{.*"(annotations|licenses|categories)"\s*:\s*\['),
    Sign("JSON Lines", (".jsonl", ".manifest", ".odgt")),
    Sign("Pascal VOC", ".xml", rb"<(\w+:)?annotation[\s>/]"),
    Sign("CVAT", ".xml", rb"<annotations[\s>]"),
    Sign("dlib's imglab", ".xml", rb"<dataset>"),
    Sign("Label Studio CSV", table.SUFFIXES, rb"original_width"),
    Sign("CSV", table.SUFFIXES, rb"x.?min|bbox|x.?center|\b(x.?[01]?|box|left|xtl|cx)\b|\.(jpe?g|png)(,[\d.]+){4}"),
    Sign("KITTI", ".txt", rb"\A[a-z_]+( -?[\d.]+){14}"),
    Sign("DOTA", ".txt", rb"\A(imagesource:|([\d.]+ ){8}[a-z]{2})"),
    Sign("VisDrone or MOT", ".txt", rb"\A\d+,\d+,(-?[\d.]+,){2}[1-9][\d.]*,(-?[\d.]+,){2}"),
    Sign("YOLO Keras", ".txt", rb"\.(jpe?g|png) (\d+,){4}\d"),
    Sign("WIDER FACE", ".txt", rb"\A\S+\.jpg\s+\d+\s+(\d+ ){9}"),
    Sign("YOLO", ".txt", ROW_PATTERN),
    # Empty or damaged files, so that a reader names the fault and no other split is taken in their place.
    Sign("COCO", ".json", rb"\A(?![\[{])"),
    Sign("Pascal VOC", ".xml", rb"\A\Z"),
    Sign("CSV", table.SUFFIXES, rb"\A\Z"),
    Sign("TFRecord", (".tfrecord", ".tfrecords", ".record")),
    Sign("Parquet", ".parquet"),
    Sign("Excel", (".xlsx", ".xls")),
    Sign("MATLAB", ".mat"),
)
LABEL_SUFFIXES = tuple(
    {end for sign in SIGNS for end in ([sign.suffixes] if isinstance(sign.suffixes, str) else sign.suffixes)}
)


def format_of(path: Path) -> str | None:
    """The annotation format that the file's suffix and first bytes speak of."""
    signs = [sign for sign in SIGNS if path.name.lower().endswith(sign.suffixes)]
    if not signs or path.name == "notes.json" or not path.is_file():  # Label Studio's notes look like COCO
        return None
    start = first_bytes(path)
    return next((sign.format for sign in signs if re.search(sign.pattern, start, re.DOTALL | re.IGNORECASE)), None)
