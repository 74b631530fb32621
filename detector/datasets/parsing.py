"""Text, JSON, XML and YAML as people save them, with errors that name the file and the line."""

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
from bs4.dammit import EncodingDetector, UnicodeDammit

from detector.datasets.annotations import Id
from detector.errors import UserError

MAX_NUMBER = 1e15  # products of two stay finite in fp32

_RECORD_START = re.compile(r"[^\s\ufeff\x1a\0]")
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,100})(\.0*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,}))([eE][-+]?[0-9]+)?")  # 1,234 is ambiguous


def read_text(path: Path, encoding: str | None) -> str:
    """Decode by the byte-order mark, or else `encoding`. None means Unicode, XML's declaration or Windows-1252."""
    data = path.read_bytes()
    if not data.strip(b"\xef\xbb\xbf\xff\xfe\0"):  # empty but for a mark, which the decoder would report as damage
        return ""
    # A fixed list, since guessing by statistics misreads files as short as a class list.
    usual = [json.detect_encoding(data), EncodingDetector.find_declared_encoding(data) or "cp1252"]
    decoded = UnicodeDammit(data, user_encodings=[encoding] if encoding else usual)
    allowed = [decoded.detector.sniffed_encoding, *map(str.lower, decoded.detector.user_encodings)]
    if decoded.contains_replacement_characters or decoded.original_encoding not in allowed:
        if stand_in := stand_in_for_data(data[:100]):
            raise UserError(f"{path} is {stand_in}.")
        raise UserError(f"{path} is not {encoding or ' or '.join(usual)} text. Set data.encoding, or save it as UTF-8.")
    return str(decoded.unicode_markup)


def first_bytes(path: Path) -> bytes:
    """Read a file's start without zeros and byte-order marks, so that ASCII patterns match in every encoding."""
    with path.open("rb") as file:
        return file.read(16384).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def read_lines(path: Path, encoding: str | None, comment: str | None = "#") -> list[tuple[int, str]]:
    """Read the lines that are neither blank nor start with `comment`, each with its number."""
    # Files that were joined with cat keep their byte-order marks; DOS editors end with Ctrl-Z.
    lines = [line.strip("\ufeff\x1a").strip() for line in read_text(path, encoding).splitlines()]
    return [
        (number, line) for number, line in enumerate(lines, 1) if line and not (comment and line.startswith(comment))
    ]


def read_json(path: Path, encoding: str | None, schema: Any = Any) -> Any:
    """Parse the keys that the type `schema` names. A file that does not fit it comes back whole."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(read_text(path, encoding) if encoding else path.read_bytes(), type=schema)
    text = read_text(path, encoding)
    try:
        return json.loads(text)  # slower, but it takes NaN and names the line of an error
    except (ValueError, RecursionError) as error:
        fault = error if text.strip() else "it is empty"
        raise _parse_error(path, "JSON", fault) from error


def read_json_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Read a sequence of JSON records, each with the line where it starts. They may be indented, or in one list."""
    text, decoder = read_text(path, encoding), json.JSONDecoder()
    start, end, line = 0, 0, 1
    while next_record := _RECORD_START.search(text, end):
        line += text.count("\n", start, next_record.start())
        start = next_record.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _parse_error(path, "JSON", error) from error
        for record in value if isinstance(value, list) else [value]:
            yield line, record


def stand_in_for_data(start: bytes) -> str | None:
    """Say what a failed download left in a file's place, given its first bytes."""
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the file itself, which `git lfs pull` fetches"
    if start.lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, not the file that it shows"
    return "a zip archive, which has to be unpacked first" if start.startswith(b"PK\x03\x04") else None


def _parse_error(path: Path, language: str, fault: object) -> UserError:
    return UserError(f"{path} is {stand_in_for_data(first_bytes(path)) or f'not valid {language}: {fault}'}.")


def read_xml(path: Path, encoding: str | None) -> ElementTree.Element:
    """Parse XML, with tags in lower case and without namespaces."""
    try:
        root = ElementTree.fromstring(read_text(path, encoding).lstrip().rstrip("\0\x1a"))
    except ElementTree.ParseError as error:
        raise _parse_error(path, "XML", error) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


class _TextLoader(yaml.BaseLoader):
    """Builds only lists, dicts and text, so that a class called `no` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if isinstance(value, yaml.ScalarNode) and mapping[key.value] != value.value:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: the key {key.value} has two values")
        return mapping


def read_yaml(path: Path, encoding: str | None) -> Any:
    try:
        return yaml.load(read_text(path, encoding).replace("\xa0", " ").expandtabs(2), _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def to_number(value: object) -> float:
    """Convert a number, which may be written as text. Raise ValueError for anything else, or if it is not finite."""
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
    """Normalise an id, so that 7, 7.0 and "7" are equal. Return None for a value that is no id."""
    if isinstance(value, str):
        whole = _WHOLE_NUMBER.fullmatch(value.strip())
        return int(whole[1]) if whole else value.strip() or None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None


def distinct_ids(wanted: Sequence[Id]) -> Sequence[Id]:
    """Return these ids, or numbers from 1 if two of them are alike."""
    return wanted if len(set(map(id_key, wanted)) - {None}) == len(wanted) else range(1, len(wanted) + 1)


def id_order(value: object) -> tuple[bool, Id | None]:
    """Return an id's sort key: numbers by value, then text."""
    key = id_key(value)
    return isinstance(key, str), key


@contextmanager
def naming_unreadable_paths() -> Iterator[None]:
    """Turn an OSError into a user's error that names the path."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error


@contextmanager
def paused_collector() -> Iterator[None]:
    """Pause the garbage collector, which would spend longer on parsed JSON than the parser does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
