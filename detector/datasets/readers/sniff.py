"""Telling a file's format from its first bytes, for the formats that we read and those that we can only name."""

import re
from pathlib import Path
from typing import NamedTuple

from detector.datasets.locate import files_in
from detector.datasets.parsing import first_bytes

TABLE_SUFFIXES = (".csv", ".tsv")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".manifest", ".odgt")
TEXT_SUFFIXES = (".json", ".xml", ".txt", ".labels", ".geojson", ".vott", *TABLE_SUFFIXES, *JSON_LINES_SUFFIXES)
YOLO_ROW = rb'(\A|\n)"?\d+(\.0*)?([ \t,;"]+[-+]?[\d.]+(e[-+]?\d+)?){4}'  # a class and four numbers

_OBJECT, _ARRAY, _JSON, _XML = rb"\A\{.*", rb"\A\[.*", rb"\A[\[{].*", rb"\A(?=<).*"
# A name and at least 14 numbers. A YOLO row starts with a number, though a byte-order mark may come before that.
_KITTI_ROW = rb'(\A|\n)(?!\xef\xbb\xbf)[^-+.#"\d\s][^\n:]{0,80}?([ \t]+[-+]?[\d.,]+(e[-+]?\d+)?){14}'
_DOTA_ROW = rb'(\A|\n)\W?(imagesource\W?:|([-+]?[\d.][\d.e+-]*[ \t,;"]+){8,16}(?!nan|inf)[a-z_\x80-\xff])'
_TABLE_HEADER = rb'\A(?=[^\n]*(file|image|path))[^\n]*[,;\t]"?(x.?min|x.?1|x.?center|bbox)'


class Signature(NamedTuple):
    format: str
    pattern: bytes
    suffixes: str | tuple[str, ...] = ""  # needed only where the pattern alone says too little


# The first that matches names the file.
SIGNATURES = (
    Signature("SageMaker", _JSON + rb'"source-ref"\s*:'),
    Signature("Labelbox", _JSON + rb'"data_row"\s*:\s*\{'),
    Signature("COCO", _OBJECT + rb'"images"\s*:\s*\['),
    Signature("LabelMe", _OBJECT + rb'"(shapes"\s*:\s*\[|imageData")'),
    Signature("Label Studio", _ARRAY + rb'"(result"\s*:\s*\[|data"\s*:\s*\{)'),
    Signature("Label Studio JSON-MIN", _ARRAY + rb'"original_width"'),
    Signature("CreateML", _ARRAY + rb'"(coordinates"\s*:\s*\{|imagefilename")'),
    Signature("CreateML", rb'\A\[\s*\{(?=.*"image"\s*:)[^\[]*"annotations"\s*:\s*\[\s*\]'),
    Signature("VIA", _JSON + rb'"(shape_attributes|file_attributes|base64_img_data|_via_settings|_via_img_metadata)"'),
    Signature("VIA", rb"\A(?![\[{<]).*region.shape.attributes\x22?[ \t]*[,;\t|\r\n]"),
    Signature("VIA 3", _OBJECT + rb'"vid_list"'),
    Signature("Edge Impulse", _OBJECT + rb'"boundingBoxes"\s*:\s*[\[{]'),
    Signature("Edge Impulse", _OBJECT + rb'"files"\s*:\s*\[', ".labels"),
    Signature("VoTT JSON", _JSON + rb'("assets?"\s*:\s*\{|"securityToken")'),
    Signature("Supervisely", _JSON + rb'"classTitle"'),
    Signature("Datumaro", _JSON + rb'"categories"\s*:\s*\{\s*"label"'),
    Signature("BDD100K", _JSON + rb'"box2d"'),
    Signature("Darwin or FiftyOne JSON", _JSON + rb'"bounding_box"'),
    Signature("Labelbox's export v1", _JSON + rb'"Labeled Data"'),
    Signature("GeoJSON", _JSON + rb'"FeatureCollection"'),
    Signature("JSON Lines", rb"\A\{[^\n]*\}\s*\n\{"),
    Signature("JSON Lines", _OBJECT, JSON_LINES_SUFFIXES),
    Signature("COCO", _OBJECT + rb'"(annotations|licenses|categories)"\s*:\s*\['),
    Signature("Pascal VOC", _XML + rb"<(\w+:)?annotation[\s>/]"),
    Signature("CVAT", _XML + rb"<annotations[\s>]"),
    Signature("dlib's imglab", _XML + rb"<dataset>"),
    Signature("Label Studio CSV", rb"original_width", TABLE_SUFFIXES),
    Signature("CSV", rb"x.?min|bbox|x.?center|\b(x.?[01]?|box|left|xtl|cx)\b", TABLE_SUFFIXES),
    Signature("CSV", rb"\.(jpe?g|png)(,[\d.]+){4}", TABLE_SUFFIXES),
    Signature("CSV", rb"\A(?![\[{<#])" + _TABLE_HEADER),
    Signature("KITTI", _KITTI_ROW, ".txt"),
    Signature("KITTI tracking", rb"\A\d+ -?\d+ [a-z_]+( -?[\d.]+){14}", ".txt"),
    Signature("DOTA", _DOTA_ROW, ".txt"),
    Signature("VisDrone or MOT", rb"\A\d+,\d+,(-?[\d.]+,){2}[1-9][\d.]*,(-?[\d.]+,){2}", ".txt"),
    Signature("YOLO Keras", rb"\.(jpe?g|png) (\d+,){4}\d", ".txt"),
    Signature("WIDER FACE", rb"\A\S+\.jpg\s+\d+\s+(\d+ ){9}", ".txt"),
    Signature("YOLO", rb"\A(?![\[{<]).*?" + YOLO_ROW, ".txt"),
    # Empty or damaged files, so that a reader names the fault and no other split is taken in their place.
    Signature("COCO", rb"\A(?![\[{])", ".json"),
    Signature("SageMaker", rb'"source-ref"', JSON_LINES_SUFFIXES),
    Signature("Labelbox", rb'"data_row"', JSON_LINES_SUFFIXES),
    Signature("Pascal VOC", rb"\A\Z", ".xml"),
    Signature("CSV", rb"\A\Z", TABLE_SUFFIXES),
)
_BINARY_FORMATS = {
    **dict.fromkeys((".tfrecord", ".tfrecords", ".record"), "TFRecord"),
    **dict.fromkeys((".xlsx", ".xls"), "Excel"),
    ".parquet": "Parquet",
    ".mat": "MATLAB",
}
LABEL_SUFFIXES = (*TEXT_SUFFIXES, *_BINARY_FORMATS)
_NEVER_LABELS = ("notes.json", "classes.txt")  # Label Studio's notes look like COCO, and a class may have any name


def format_of(path: Path) -> str | None:
    """Name the annotation format that a file holds, or return None if it is unknown."""
    name = path.name.lower()
    if name in _NEVER_LABELS or not path.is_file():
        return None
    if format := _BINARY_FORMATS.get(path.suffix.lower()):
        return format
    start = first_bytes(path)
    for signature in SIGNATURES:
        if name.endswith(signature.suffixes) and re.search(signature.pattern, start, re.DOTALL | re.IGNORECASE):
            return signature.format
    return None


def files_holding(folder: Path, format: str) -> list[Path]:
    """List the folder's files in this format, whatever text suffix they were saved with."""
    return [file for file in files_in(folder, TEXT_SUFFIXES) if format_of(file) == format]
