"""Finding and naming the images and videos of a `source`: a file, a folder or a glob."""

# ruff: noqa: PTH110, PTH112, PTH113, PTH114
# Unlike pathlib's, the tests of os.path never raise.

import glob
import os
import re
from collections import deque
from contextlib import suppress
from fnmatch import fnmatch
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from detector.datasets.problems import some
from detector.errors import UserError
from detector.inference.sources.video import NEEDS_PYAV, VIDEO_SUFFIXES, is_video, starts_as_video
from detector.portable.images import (
    HEIF_SUFFIXES,
    IMAGE_SUFFIXES,
    NEEDS_DEVELOPING,
    NEEDS_HEIF,
    RAW_SUFFIXES,
    is_animated,
)
from detector.runtime.log import log
from detector.runtime.outputs import without_outputs

READ_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".csv")  # labels, which are too many to open
_UNREAD_SUFFIXES = (
    *(".jxl", ".jxr", ".psd", ".exr", ".hdr", ".tga", ".pcx", ".pbm", ".pnm", ".pfm", ".dds", ".qoi", ".svg", ".dcm"),
    *(".fits", ".czi", ".nd2", ".lif", ".rm", ".rmvb", ".r3d", ".braw", ".cine", ".seq", ".266", ".vvc"),
)
# How JPEG, PNG, GIF, TIFF, WebP, AVI, MP4 and its kin but for sound, and Matroska begin.
_PICTURE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II[*+]\0|MM\0[*+]|RIFF....(WEBP|AVI )|....ftyp(?!M4[ABP])|\x1aE\xdf\xa3", re.DOTALL
)


class SourceFile(NamedTuple):
    path: Path
    name: str  # its path within the source
    id: int  # its image_id in the results; 0 for a video, whose frames get theirs as they are read


class Skipped:
    """The files that are missing from a result, wholly or in part, by the reason."""

    def __init__(self) -> None:
        self._paths: dict[str, dict[Path, None]] = {}

    def __len__(self) -> int:
        return len({path for paths in self._paths.values() for path in paths})

    def add(self, path: Path, reason: str) -> None:
        self._paths.setdefault(reason, {})[path] = None

    def report(self, path: Path, fault: object) -> None:
        """Add a file with a fault of its own, and say that now."""
        log.info(f"Skipped: {fault}".partition("\n")[0])
        self.add(path, "The reason is given above.")

    def lines(self) -> list[str]:
        return [f"Skipped {len(paths):,}: {some(list(paths), most=3)}. {why}" for why, paths in self._paths.items()]


def list_files(source: Path, skipped: Skipped) -> list[SourceFile]:
    """Give each of the source's files its name and id in the results."""
    folder = _split_glob(source)[0]
    root = folder.resolve() if ".." in folder.parts else folder.absolute()
    paths = [root / path.relative_to(folder) for path in find_files(source, skipped)]
    if any(".." in path.parts for path in paths):  # after a wildcard. It would lead a picture out of the output folder
        paths = [path.parent.resolve() / path.name for path in paths]
        root = Path(os.path.commonpath([root.resolve(), *paths]))
    images = [path for path in paths if not is_video(path)]
    ids = dict(zip(images, _image_ids(images)))
    return [SourceFile(path, path.relative_to(root).as_posix(), ids.get(path, 0)) for path in paths]


def find_files(source: Path, skipped: Skipped) -> list[Path]:
    """Return the file itself, or the images and videos under a folder or at a glob: sorted, and each once."""
    source = source.expanduser()
    if is_named := os.path.isfile(source):
        matches = found = [source]
    else:
        folder, pattern = _split_glob(source)
        matches = _each_once(list(filter(_may_be_picture, _matches(folder, pattern, skipped))))
        found = without_outputs(matches, folder)
    paths, unread = [], _unread_suffixes()
    for path in found:
        if reason := unread.get(path.suffix.lower()):
            skipped.add(path, reason)
        elif path.suffix.lower() in READ_SUFFIXES or (is_named and not starts_as_video(path)):
            paths.append(path)
        else:
            skipped.add(path, "Files with this suffix are not read. Convert or rename them, as to .jpg, .png or .mp4.")
    if not paths:
        ours = [f"Earlier results are read only if named, as by source={matches[0].parent}."] if matches else []
        raise UserError("\n".join([f"There is no image at {source}, and no video.", *(skipped.lines() or ours)]))
    if animated := list(filter(is_animated, paths)):
        log.info(
            f"Only the first of several frames is read: {some(animated, most=3)}. "
            "docs/prediction.md shows under 'Animated images' how to detect in each."
        )
    return paths


def _split_glob(source: Path) -> tuple[Path, tuple[str, ...]]:
    """Return the folder before the first wildcard and the parts from there. A folder stands for all under it."""
    source = source.expanduser()
    if os.path.exists(source):
        return (source, ("**", "*")) if source.is_dir() else (source.parent, (glob.escape(source.name),))
    fixed = list(takewhile(lambda part: not glob.has_magic(part), source.parts))
    return Path(*fixed), source.parts[len(fixed) :] + (("*",) if source.name == "**" else ())


def _matches(folder: Path, pattern: tuple[str, ...], skipped: Skipped) -> list[Path]:
    """Expand a glob as the standard library does, whose `**` would follow a loop of links."""
    paths = [folder]
    for part in pattern:
        folders = list(filter(os.path.isdir, paths))
        if part == "**":
            paths = _with_subfolders(folders, skipped)
        elif glob.has_magic(part):
            paths = [one / entry.name for one in folders for entry in _entries(one, part, skipped)]
        else:
            paths = [one / part for one in folders]
    # A broken link stays, to be reported. Reading a pipe would never end.
    return [path for path in paths if os.path.isfile(path) or (os.path.islink(path) and not os.path.exists(path))]


def _with_subfolders(roots: list[Path], skipped: Skipped) -> list[Path]:
    """Return each folder once, by a path without links if it has one. A link that leads upwards is not followed."""
    above = {_real(parent) for root in roots for parent in (*_real(root).parents, *root.absolute().parents)}
    found: dict[Path, Path] = {}
    waiting = deque(roots)
    while waiting:
        folder = waiting.popleft()
        if (real := _real(folder)) in found:
            continue
        found[real] = folder
        for entry in _entries(folder, "*", skipped):
            if not os.path.isdir(entry):
                continue
            if (target := _real(folder / entry.name)) == real / entry.name:
                waiting.appendleft(folder / entry.name)
            elif target not in above and target not in real.parents:
                waiting.append(folder / entry.name)
    return list(found.values())


def _entries(folder: Path, pattern: str, skipped: Skipped) -> list[os.DirEntry[str]]:
    """List what matches in a folder. A hidden name matches only a pattern that starts with a dot."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        skipped.add(folder, f"A folder cannot be listed: {error.strerror}.")
        return []
    return [entry for entry in entries if fnmatch(entry.name, pattern) and (entry.name[0] != "." or pattern[0] == ".")]


def _each_once(paths: list[Path]) -> list[Path]:
    """Of several names for a file, keep one that is read, and of those one that is no link."""
    best_first = sorted(paths, key=lambda path: (path.suffix.lower() not in READ_SUFFIXES, os.path.islink(path), path))
    return sorted({_real(path): path for path in reversed(best_first)}.values())


def _may_be_picture(path: Path) -> bool:
    """Tell an image or a video, also of a kind that is not read, by its suffix or else by its first bytes."""
    if path.suffix.lower() in READ_SUFFIXES + RAW_SUFFIXES + _UNREAD_SUFFIXES:
        return True
    if path.suffix.lower() not in _TEXT_SUFFIXES:
        with suppress(OSError), path.open("rb") as file:
            return bool(_PICTURE_START.match(file.read(12))) or starts_as_video(path)
    return False


def _unread_suffixes() -> dict[str, str]:
    """Return the suffixes that this installation cannot read, each with what to do."""
    return (
        dict.fromkeys(RAW_SUFFIXES, NEEDS_DEVELOPING)
        | dict.fromkeys(() if find_spec("av") else VIDEO_SUFFIXES, NEEDS_PYAV)
        | dict.fromkeys(() if find_spec("pi_heif") else HEIF_SUFFIXES, NEEDS_HEIF)
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike resolve(), it does not raise at a link to itself


def _image_ids(paths: list[Path]) -> list[int]:
    """Return the files' own numbers where they are named as COCO's are, or else their places in the list, from 1."""
    numbers = [int(path.stem) for path in paths if path.stem.isdecimal()]
    return numbers if len(set(numbers)) == len(paths) else list(range(1, len(paths) + 1))
