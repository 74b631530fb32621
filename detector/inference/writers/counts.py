"""counts.csv: how many objects of each class are in each image or frame."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from detector.inference.predictor import Prediction
from detector.inference.sources.image_files import READ_SUFFIXES
from detector.inference.writers.growing_file import GrowingFile
from detector.runtime.outputs import Outputs

COUNTS = "counts.csv"
_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads UTF-8 in the system's code page
_FORMULA = re.compile(r"\s*[=+\-@]|\s*(true|false|#[a-z/0]+[!?]?)\s*$", re.IGNORECASE)


class CountsWriter:
    """With `has_videos`, there are columns for the frame and its time."""

    def __init__(self, outputs: Outputs, classes: Sequence[str], has_videos: bool) -> None:
        self._class_count, self._has_videos = len(classes), has_videos
        header = ["file_name", "frame", "time"] if has_videos else ["file_name"]
        for label, name in enumerate(map(as_text, classes), 1):
            header.append(f"{name} (class {label})" if name in header else name)
        self._file = csv_file(outputs, COUNTS, header)

    def adding(self, prediction: Prediction) -> AbstractContextManager[None]:
        source, found = prediction
        counts = np.bincount(found.labels - 1, minlength=self._class_count).tolist()
        place: list[object] = []
        if self._has_videos:
            place = [source.frame.number, source.frame.time] if source.frame else ["", ""]
        return self._file.adding(csv_line([as_text(source.name), *place, *counts]))


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet may take for a formula, a number, a date or a time.

    In any language the last three have a digit, and neither an underscore nor a suffix such as .jpg. A name that starts
    with an apostrophe gets another, so that removing the first always gives the name back.
    """
    is_text = "_" in name or (name.lower().endswith(READ_SUFFIXES) and not name[-3:].isdecimal())
    may_be_number = re.search(r"\d", name) and not is_text
    return f"'{name}" if may_be_number or _FORMULA.match(name) or name.startswith("'") else name


def csv_file(outputs: Outputs, name: str, header: Sequence[str]) -> GrowingFile:
    return GrowingFile(outputs, name, _BYTE_ORDER_MARK + csv_line(header))


def csv_line(cells: Sequence[object]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)  # some programs also split at ; and tabs
    return text.getvalue()
