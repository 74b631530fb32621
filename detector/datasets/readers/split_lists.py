"""Picking label files from a folder: by a list such as ImageSets/Main/train.txt, or by what they hold."""

import re
from pathlib import Path

from detector.datasets.locate import FileFinder, files_in
from detector.datasets.parsing import read_lines
from detector.datasets.problems import some
from detector.datasets.readers.sniff import format_of
from detector.datasets.readers.source import Reading
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES


def text_labels_in(folder: Path, format: str, reading: Reading) -> list[Path]:
    """List the text files that hold such rows or have an image's name, and so leave out a README or a class list."""
    files, finder = files_in(folder, (".txt",)), FileFinder(IMAGE_SUFFIXES)
    images = finder.best_folder(reading.image_folders, [file.stem for file in files])
    return [file for file in files if (images and finder.find(images, file.stem)) or format_of(file) == format]


def find_listed(path: Path, folder: Path, suffix: str, encoding: str | None) -> list[tuple[int, str, str | None]]:
    """Return each line's number, its text, and its label file in the folder, if it has one."""
    finder = FileFinder((suffix,))

    def find(name: str) -> str | None:
        name = name.strip("\"'")
        name = name.rpartition(".")[0] if name.lower().endswith((*IMAGE_SUFFIXES, suffix)) else name
        return finder.find(folder, name + suffix)

    # A class's own list follows each name with 1, 0 or -1.
    lines = read_lines(path, encoding)
    return [(number, line, find(line) or find(re.sub(r"\s+(-1|0|1)$", "", line))) for number, line in lines]


def listed_files(path: Path, folder: Path, suffix: str, reading: Reading) -> list[Path]:
    """Return the label files that the list names, each once. All must exist."""
    lines = find_listed(path, folder, suffix, reading.config.encoding)
    if missing := [f"line {number}: {line[:200]}" for number, line, file in lines if file is None]:
        is_surely_a_list = 2 * len(missing) <= len(lines)
        raise UserError(
            f"{path} is read as a list of a split's images, but {folder} has no {suffix} file for:\n  "
            + some(missing, "\n  ")
            + ("\nRestore the files or remove those lines." if is_surely_a_list else "\nName the folder of the labels.")
        )
    files: dict[Path, None] = {}
    for _, line, file in lines:
        if Path(str(file)) in files:
            reading.problems.add("images listed twice, read once", line)
        files[Path(str(file))] = None
    return list(files)
