"""counts.csv: how many objects of each class are in each image or frame."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from detector.inference.predictor import Prediction
from detector.inference.writers.growing_file import GrowingFile

_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads UTF-8 in the system's code page
_FORMULA = re.compile(r"\s*[=+\-@]|\s*(true|false|#[a-z/0]+[!?]?)\s*$", re.IGNORECASE)
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
)
# The words that a number, a date or a time may hold, as in 1e5, MARCH1, 5 pm, 2024-05-01T12:00 and 3月1日.
_WORD_IN_A_NUMBER = re.compile(rf"{_MONTHS}|[etz]|[ap]m?|[年月日]", re.IGNORECASE)


class CountsWriter:
    """Counts the detections from `threshold` up. With `has_videos`, there are columns for the frame and its time."""

    def __init__(self, path: Path, classes: Sequence[str], threshold: float, has_videos: bool) -> None:
        self._class_count, self._threshold, self._has_videos = len(classes), threshold, has_videos
        header = ["file_name", "frame", "time"] if has_videos else ["file_name"]
        for label, name in enumerate(map(as_text, classes), 1):
            header.append(f"{name} (class {label})" if name in header else name)
        self._file = GrowingFile(path, _BYTE_ORDER_MARK + _line(header))

    def add(self, prediction: Prediction) -> None:
        source, found = prediction.input, prediction.detections.at_least(self._threshold)
        counts = np.bincount(found.labels - 1, minlength=self._class_count).tolist()
        place: list[object] = []
        if self._has_videos:
            place = [source.frame.number, source.frame.time] if source.frame else ["", ""]
        self._file.append(_line([as_text(source.name), *place, *counts]))

    def close(self) -> None:
        self._file.close()


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would take for a formula, a number, a date or a time.

    A name that starts with one gets another, so that removing the first always gives the name back.
    """
    words = re.findall(r"[^\W\d]+", name)
    is_number = re.search(r"\d", name) and all(map(_WORD_IN_A_NUMBER.fullmatch, words))
    return f"'{name}" if is_number or _FORMULA.match(name) or name.startswith("'") else name


def _line(cells: Sequence[object]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)  # some programs also split at ; and tabs
    return text.getvalue()
