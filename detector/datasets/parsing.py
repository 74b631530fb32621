"""Text, JSON, XML and YAML as people save them, with errors that name the file and the line."""

import codecs
import gc
import json
import math
import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
import numpy as np
import yaml

from detector.errors import UserError

Id = int | str

MAX_NUMBER = 1e15  # products of two stay finite in fp32
MAX_NESTING = 100  # levels of JSON, XML and YAML
MAX_YAML_VALUES = 100_000  # with each alias counted as what it stands for

_RECORD_START = re.compile(r"[^\s\ufeff\x1a\0]")
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']((?!utf)[\w.-]+)""", re.IGNORECASE)
_NOT_JSON_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,100})(\.0*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,}))([eE][-+]?[0-9]+)?")  # 1,234 is ambiguous


def read_text(path: Path, encoding: str | None) -> str:
    """Read a file in `encoding`, or else UTF-8, which a byte-order mark may state too."""
    data = path.read_bytes()
    encoding = encoding if encoding and not data.startswith(codecs.BOM_UTF8) else "UTF-8"
    with suppress(UnicodeError, LookupError):
        text = data.decode(encoding).removeprefix("\ufeff").rstrip("\0\x1a")  # DOS editors end with Ctrl-Z
        if "\0" not in text:  # as UTF-16 has, which other encodings would take
            return text
    if stand_in := stand_in_for_data(data[:100]):
        raise UserError(f"{path} is {stand_in}.")
    raise UserError(
        f"{path} is not {encoding} text{': it has zero bytes' * (0 in data)}.\n"
        "Set data.encoding to its encoding, such as cp1252, cp1251, gbk or utf-16, or save it as UTF-8."
    )


def first_bytes(path: Path) -> bytes:
    """Read a file's start without zeros and byte-order marks, so that ASCII patterns match in every encoding."""
    with path.open("rb") as file:
        return file.read(16384).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def read_lines(path: Path, encoding: str | None, comment: str | None = "#") -> list[tuple[int, str]]:
    """Read the lines that are neither blank nor start with `comment`, each with its number."""
    # Files that were joined with cat keep their byte-order marks and their Ctrl-Z.
    lines = [line.strip("\ufeff\x1a").strip() for line in read_text(path, encoding).splitlines()]
    return [
        (number, line) for number, line in enumerate(lines, 1) if line and not (comment and line.startswith(comment))
    ]


def read_json(path: Path, encoding: str | None, schema: Any = Any) -> Any:
    """Parse the keys that the type `schema` names. A file that does not fit it comes back whole."""
    data = _json_bytes(path, encoding)
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data, type=schema)
    try:
        return json.loads(data)  # slower, but it takes NaN and names the line of an error
    except ValueError as error:
        fault = error if data.strip() else "it is empty"
        raise _parse_error(path, "JSON", fault) from error


def _json_bytes(path: Path, encoding: str | None) -> bytes:
    """Read JSON as UTF-8. The json module knows UTF-16 and UTF-32 too, as JSON's first standard asked."""
    data = path.read_bytes()
    unicode = json.detect_encoding(data)
    if encoding or unicode != "utf-8" or not data.isascii():
        data = read_text(path, encoding if unicode == "utf-8" else unicode).encode()
    check_json_nesting(data, path)
    return data


def check_json_nesting(data: bytes, where: object) -> None:
    """Count the brackets outside strings, before a parser recurses into them."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_JSON_STRUCTURE).replace(b'""', b"")
    if len(marks) > MAX_NESTING:
        codes = np.frombuffer(marks, np.uint8)
        steps = np.isin(codes, list(b"[{")).view(np.int8) - np.isin(codes, list(b"]}"))
        steps[np.logical_xor.accumulate(codes == ord('"'))] = 0
        if steps.cumsum(dtype=np.int32).max() > MAX_NESTING:
            raise _too_deep(where)


def _too_deep(where: object) -> UserError:
    return UserError(f"{where} is nested more than {MAX_NESTING} levels deep, which is the limit.")


def read_json_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Read a sequence of JSON records, each with the line where it starts. They may be indented, or in one list."""
    text, decoder = _json_bytes(path, encoding).decode(), json.JSONDecoder()
    start, end, line = 0, 0, 1
    while next_record := _RECORD_START.search(text, end):
        line += text.count("\n", start, next_record.start())
        start = next_record.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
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
    data = path.read_bytes()
    if not encoding and (declared := _XML_ENCODING.match(data)):
        encoding = declared[1].decode()  # the parser itself knows none with several bytes a letter, such as GBK
    try:
        if b"\0" in data[:4]:
            root = ElementTree.fromstring(data, ElementTree.XMLParser(encoding="utf-16"))
        else:
            root = ElementTree.fromstring(read_text(path, encoding).lstrip())
    except ElementTree.ParseError as error:
        raise _parse_error(path, "XML", error) from error
    level = [root]
    for _ in range(MAX_NESTING):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        if not (level := [child for element in level for child in element]):
            return root
    raise _too_deep(path)


class _TextLoader(yaml.BaseLoader):
    """Builds only lists, dicts and text, so that a class called `no` or `007` keeps its name."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path, self._depth, self._values = path, 0, 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # of each finished node, its levels and its values

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Apply the limits while the file is parsed."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > MAX_NESTING + 1:
            raise _too_deep(self._path)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            children = chain.from_iterable(node.value) if node.id == "mapping" else node.value
            levels = 0 if node.id == "scalar" else 1 + max((self._extents[child][0] for child in children), default=0)
            self._extents[node] = levels, self._values - before + 1
        levels, values = self._extents.get(node, (MAX_NESTING + 1, 0))  # an unfinished node holds an alias of itself
        self._values = before + values
        if self._depth + levels > MAX_NESTING:
            raise _too_deep(self._path)
        if self._values > MAX_YAML_VALUES:
            raise UserError(f"{self._path} holds more than {MAX_YAML_VALUES:,} values with its aliases, the limit.")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if isinstance(value, yaml.ScalarNode) and mapping[key.value] != value.value:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: the key {key.value} has two values")
        return mapping


def read_yaml(path: Path, encoding: str | None) -> Any:
    try:
        return _TextLoader(read_text(path, encoding).replace("\xa0", " ").expandtabs(2), path).get_single_data()
    except yaml.YAMLError as error:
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
