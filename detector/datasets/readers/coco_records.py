"""A list of a COCO file. For speed a field is converted as a column, and record by record only if that fails."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as masks

from detector.datasets.parsing import MAX_NUMBER, Id, id_key, to_number
from detector.datasets.problems import Problems, some
from detector.errors import UserError


class Records:
    """One list of a JSON file, read by column."""

    def __init__(self, path: Path, name: str, rows: object, problems: Problems) -> None:
        if not isinstance(rows, list):
            raise UserError(f"{path}: '{name}' must be a list of records, not {reprlib.repr(rows)}.")
        self.path, self.name, self.rows, self.problems = path, name, rows, problems
        if not set(map(type, rows)) <= {dict}:
            index = next(index for index, row in enumerate(rows) if not isinstance(row, dict))
            raise UserError(f"{path}: {name}[{index}] must be a record in braces, not {reprlib.repr(rows[index])}.")

    def describe(self, index: int) -> str:
        row = self.rows[index]
        return f"{self.name}[{index}]" + (f" with id {reprlib.repr(row['id'])}" if "id" in row else "")

    def error(self, index: int, fault: str) -> UserError:
        return UserError(f"{self.path}: {self.describe(index)} {fault}")

    def column(self, key: str) -> list[Any]:
        return list(map(dict.get, self.rows, repeat(key)))

    def ids(self) -> list[Id]:
        keys = list(map(id_key, self.column("id")))
        if None in keys:
            raise self.error(keys.index(None), "needs an id that is a whole number or text.")
        return [key for key in keys if key is not None]

    def lookup(self, key: str, known: Mapping[Any, int], where: str, fix: str = "Correct them.") -> np.ndarray:
        """Map each record's id under `key` to its index in `known`."""
        values = self.column(key)
        keys = values if set(map(type, values)) <= {int} else map(id_key, values)
        found = np.array([known.get(key, -1) for key in keys], np.int64)
        if (found < 0).any():
            index = int(found.argmin())
            fault = f"has no {key}" if values[index] is None else f"has {key} {reprlib.repr(values[index])}"
            raise self.error(
                index,
                f"{fault}, but {where} have the ids {some(list(known)) or '(none)'}.\n"
                f"Records of this kind: {(found < 0).sum():,} of {len(found):,}. {fix}",
            )
        return found

    def numbers(self, key: str, convert: Callable[[Any], float] = to_number) -> np.ndarray:
        """Read a column of numbers, with NaN where the value is left out."""
        values = self.column(key)
        numbers = plain_numbers(values)
        if numbers is None:
            numbers = np.full(len(values), np.nan)
            for index, value in enumerate(values):
                if value not in (None, "") and value == value:  # NaN differs from itself
                    numbers[index] = self._convert(index, key, value, convert)
        return numbers

    def boxes(self) -> np.ndarray:
        values = self.column("bbox")
        if set(map(type, values)) <= {list} and set(map(len, values)) <= {4}:
            numbers = plain_numbers(list(chain.from_iterable(values)))
            if numbers is not None and not np.isnan(numbers).any():
                return numbers.reshape(-1, 4)
        return np.array([self._box(index, row) for index, row in enumerate(self.rows)])

    def _box(self, index: int, row: dict) -> list[float]:
        box = row.get("bbox")
        if not box and "segmentation" in row:
            try:
                box = _outline_box(row["segmentation"])
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                raise self.error(index, "has no bbox, nor a segmentation that is polygons or a mask.") from error
            self.problems.add("annotations with only a segmentation, given the box around it", self.describe(index))
        if not isinstance(box, list) or len(box) != 4:
            raise self.error(index, f"needs a bbox of [x, y, width, height], not {reprlib.repr(box)}.")
        return [self._convert(index, "bbox", value, to_number) for value in box]

    def _convert(self, index: int, key: str, value: object, convert: Callable[[Any], float]) -> float:
        if isinstance(value, str):
            self.problems.add("numbers written as text, converted", f"{key} of {self.describe(index)}")
        try:
            return convert(value)
        except ValueError as error:
            raise self.error(index, f"has a bad {key}: {error}.") from error


def _outline_box(outline: Any) -> list[float]:
    """Return the box around a segmentation, which is polygons or RLE."""
    if isinstance(outline, msgspec.Raw):
        outline = json.loads(bytes(outline))
    if isinstance(outline, dict):
        height, width = (int(to_number(side)) for side in outline["size"])
        if not 0 < height * width < 2**32 or height < 0:
            raise ValueError("the mask has no size")
        mask = {"size": [height, width], "counts": outline["counts"]}
        return masks.toBbox(masks.frPyObjects(mask, height, width) if type(mask["counts"]) is list else mask).tolist()
    values = chain.from_iterable(part if isinstance(part, list) else [part] for part in outline)
    points = np.array([to_number(value) for value in values]).reshape(-1, 2)
    return [*points.min(0), *np.ptp(points, axis=0)]


def plain_numbers(values: Sequence[object]) -> np.ndarray | None:
    """Convert the values at once, with NaN for null. Return None if any needs a closer look."""
    if set(map(type, values)) <= {int, float, bool, type(None)}:
        with suppress(OverflowError):
            numbers = np.array(values, np.float64)
            return None if (np.abs(numbers) >= MAX_NUMBER).any() else numbers
    return None
