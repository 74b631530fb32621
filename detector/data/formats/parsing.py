"""Text, JSON, XML and YAML as people save them, with errors that name the file and the line."""

import codecs
import gc
import json
import math
import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
import yaml

from detector.data.annotations import Id
from detector.errors import UserError

MAX_NESTING = 100
MAX_NUMBER = 1e15  # products of two stay finite in fp32

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,100})(\.0*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,}))([eE][-+]?[0-9]+)?")  # 1,234 is ambiguous


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32; failing that, the encoding that an XML file declares, or else Windows-1252."""
    data = _read_bytes(path)
    encodings = [name for mark, name in _MARKS.items() if data.startswith(mark)][:1]
    if not encodings and 0 in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    declared = re.match(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""", data[:200])
    for encoding in encodings or ["utf-8-sig", declared[1].decode() if declared else "cp1252"]:
        with suppress(UnicodeError, LookupError):
            return data.decode(encoding)
    raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are neither blank nor comments, each with its number."""
    # Files that were joined with cat keep their byte-order marks; DOS editors end with Ctrl-Z.
    lines = enumerate((line.strip("\ufeff\x1a").strip() for line in read_text(path).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_json(path: Path, layout: Any = Any) -> Any:
    """`layout` is a type that names the keys worth parsing. A file that does not fit it comes back whole."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(_read_bytes(path), type=layout)
    text = read_text(path)
    try:
        return json.loads(text)  # slower, but it takes NaN and other encodings, and names the line of an error
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        fault = error if text.strip() else "it is empty"
        raise UserError(f"{path} is not valid JSON: {fault}.\nCorrect it, or export it again.") from error


def read_xml(path: Path) -> ElementTree.Element:
    """The root element, with tags in lower case and without namespaces."""
    text = read_text(path)
    if "<!ENTITY" in text:
        raise UserError(f"{path} declares XML entities, which are not expanded. Write their text in place.")
    try:
        root = ElementTree.fromstring(text.lstrip().rstrip("\0\x1a"))
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"{path} is not valid XML: {error}.") from error
    level = [root]
    for _ in range(MAX_NESTING):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        level = [child for element in level for child in element]
        if not level:
            return root
    raise _too_deep(path)


class _TextLoader(yaml.BaseLoader):
    """Builds only lists, dicts and text: no tag runs code, and a class called `no` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if isinstance(value, yaml.ScalarNode) and mapping[key.value] != value.value:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: the key {key.value} has two values")
        return mapping


def read_yaml(path: Path) -> Any:
    text = read_text(path).replace("\xa0", " ").expandtabs(2)
    try:
        depth = 0
        for event in yaml.parse(text, _TextLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise _too_deep(path)
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def to_number(value: object) -> float:
    """A finite number, which may be written as text. Anything else is a ValueError."""
    if isinstance(value, str) and "," in value and _DECIMAL_COMMA.fullmatch(value.strip()):
        value = value.replace(",", ".")
    number = math.nan
    if isinstance(value, int | float | str):
        with suppress(ValueError, OverflowError):
            number = float(value)
    if not abs(number) < MAX_NUMBER:
        raise ValueError(f"{reprlib.repr(value)} is not a usable number")
    return number


def id_key(value: object) -> Id | None:
    """What 7, 7.0 and "7" have in common, or None for a value that is no id."""
    if isinstance(value, str):
        whole = _WHOLE_NUMBER.fullmatch(value.strip())
        return int(whole[1]) if whole else value.strip() or None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None


def ids_from_stems(files: Sequence[Path]) -> Sequence[Id]:
    """Image ids for the formats that have none: the files' names, or numbers from 1 if two names are alike."""
    stems = [file.stem for file in files]
    return stems if len(set(map(id_key, stems)) - {None}) == len(stems) else range(1, len(stems) + 1)


def id_order(value: object) -> tuple[bool, Id | None]:
    """A sort key: numbers by value, then text."""
    key = id_key(value)
    return isinstance(key, str), key


@contextmanager
def paused_collector() -> Iterator[None]:
    """Parsed JSON has no cycles, yet the garbage collector would spend longer on it than the parser does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _too_deep(path: Path) -> UserError:
    return UserError(f"{path} is nested more than {MAX_NESTING} levels deep, so it is not an annotation file.")
