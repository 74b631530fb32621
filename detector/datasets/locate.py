"""Finding the files that an export names, after it was moved from another machine."""

# ruff: noqa: PTH112, PTH113, PTH118
# os.path is several times faster than pathlib over 100,000 names.

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_WORD = re.compile(
    r"(?<![a-z])(trainval|train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?![a-z])\d*", re.IGNORECASE
)
MAX_FOLDER_DEPTH = 32
MAX_WAYS_TO_FOLDER = 16  # folders that link to each other have exponentially many
_OUTPUT_FILES = ("last.pt", "check.json", "detections.json", "pr_curves.png")


class FileFinder:
    """Looks names up in spite of backslashes, dead leading folders, letter case and a changed suffix."""

    def __init__(self, suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find(self, folder: Path, name: str) -> str | None:
        """Return the path of the file that `name` means in the folder, if there is one."""
        written = os.path.join(folder, name)
        if os.path.isfile(written):
            return written
        for spelling in dict.fromkeys([name, unquote(name)]):
            parts = path_parts(spelling)
            for start in range(len(parts)):
                found = self.follow(str(folder), parts[start:])
                if found and os.path.isfile(found):
                    return found
        return None

    def best_folder(self, folders: Sequence[Path], names: Sequence[str]) -> Path | None:
        """Pick the folder that holds the most of a sample of the names. The first wins a tie."""
        sample = names[:: len(names) // 64 + 1]
        hits = [sum(self.find(folder, name) is not None for name in sample) for folder in folders]
        return folders[hits.index(max(hits))] if any(hits) else None

    def entry(self, folder: str, name: str) -> str | None:
        """Return the folder's entry of that name, or else the only one that can be meant by it."""
        listing, key = self._listing(folder), _fold(name)
        matches = listing.get(key, [])
        if name in matches:
            return name
        if not matches:
            stem = key.rpartition(".")[0] if key.endswith(self._suffixes) else key
            matches = [match for suffix in self._suffixes for match in listing.get(stem + suffix, [])]
        return matches[0] if len(matches) == 1 else None

    def follow(self, path: str, parts: Sequence[str]) -> str | None:
        """Walk down from `path`, matching each part as `entry` does."""
        for part in parts:
            entry = part if part == ".." else self.entry(path, part)
            if entry is None:
                return None
            path = os.path.join(path, entry)
        return path

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._listings[folder] = {}
            for entry in _entries_in(folder):
                self._listings[folder].setdefault(_fold(entry.name), []).append(entry.name)
        return self._listings[folder]


def files_in(folder: Path, suffixes: tuple[str, ...], recursive: bool = False) -> list[Path]:
    """List the folder's files with these suffixes, in order. A subfolder may be named like a file."""
    files = []
    visits: Counter[str] = Counter()

    def visit(home: Path, depth: int) -> None:
        if depth > MAX_FOLDER_DEPTH:
            raise UserError(f"{folder} has folders more than {MAX_FOLDER_DEPTH} levels deep, which is the limit.")
        for entry in _entries_in(home):
            # DirEntry.is_dir() needs no call to the system, but raises at a link that loops.
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                if entry.name.lower().endswith(suffixes):
                    files.append(home / entry.name)
            elif recursive and _may_hold_data(home / entry.name):
                visits[real := os.path.realpath(entry)] += 1
                if visits[real] > MAX_WAYS_TO_FOLDER:
                    raise UserError(f"{folder}: links lead to {real} in over {MAX_WAYS_TO_FOLDER} ways, the limit.")
                visit(home / entry.name, depth + 1)

    visit(folder, 0)
    return files


def folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries_in(folder) if _may_hold_data(folder / entry.name)]


def folders_at(parent: Path, places: Sequence[str]) -> list[Path]:
    """Return those of the places below `parent` that are folders, in any letter case."""
    finder = FileFinder(())
    found = [finder.follow(str(parent), path_parts(place)) for place in places]
    return [Path(folder) for folder in found if folder and os.path.isdir(folder)]


def split_of(name: str) -> str | None:
    """Return the split in a file or folder's name: train, val, trainval or test."""
    words = SPLIT_WORD.findall(name.lower())
    synonyms = {word: split for split, names in SPLIT_NAMES.items() for word in names}
    return synonyms.get(words[-1], words[-1]) if words else None


def stem_of(image: str) -> str:
    """Return an image's name without its folders and its suffix."""
    name = image.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def path_parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _entries_in(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder in order, without hidden files and what macOS adds to archives."""
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX"))]
        return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def _may_hold_data(path: Path) -> bool:
    """Tell whether it is a folder, but neither one that our commands wrote nor a link to one above it."""
    if not os.path.isdir(path) or any(os.path.isfile(path / name) for name in _OUTPUT_FILES):
        return False
    return not (path.is_symlink() and any(path.samefile(parent) for parent in path.absolute().parents))


def _fold(name: str) -> str:
    """Normalise a name's letter case, spaces and accents, for comparing."""
    # In an ASCII locale, a listing holds UTF-8 names as escaped bytes.
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()
