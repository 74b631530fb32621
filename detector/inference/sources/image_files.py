"""Finding and naming the images and videos of a `source`: a file, a folder or a glob."""

import glob
import os
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from detector.datasets.problems import some
from detector.errors import UserError
from detector.inference.sources.video import NEEDS_PYAV, VIDEO_SUFFIXES, is_video
from detector.portable.images import IMAGE_SUFFIXES, is_animated
from detector.runtime.log import log


class SourceFile(NamedTuple):
    path: Path
    name: str  # its path within the source
    id: int  # its image_id in the results; 0 for a video, whose frames get theirs as they are read


def list_files(source: Path, pictures: Path | None) -> list[SourceFile]:
    """List the source's files, except those in the folder `pictures`, which are results or would be overwritten."""
    pictures = pictures.expanduser().resolve() if pictures else None
    paths = [path for path in find_files(source) if pictures not in path.resolve().parents]
    if not paths:
        raise UserError(f"source: {source} lies in {pictures}, where the pictures go. Choose another output=.")
    folder = _source_folder(source)
    root = folder.resolve() if ".." in folder.parts else folder.absolute()
    paths = [root / path.relative_to(folder) for path in paths]
    if any(".." in path.parts for path in paths):
        # A ".." after a wildcard would lead a picture out of the output folder, and may reach one file in two ways.
        paths = list(dict.fromkeys(path.parent.resolve() / path.name for path in paths))
        root = Path(os.path.commonpath([root.resolve(), *paths]))
    images = [path for path in paths if not is_video(path)]
    ids = dict(zip(images, _image_ids(images)))
    return [SourceFile(path, path.relative_to(root).as_posix(), ids.get(path, 0)) for path in paths]


def find_files(source: Path) -> list[Path]:
    """Return the file itself, or the images and videos under a folder or at a glob, sorted."""
    source = source.expanduser()
    if source.is_file():
        paths = [source]
    else:
        pattern = f"{glob.escape(str(source))}/**" if source.is_dir() else str(source)
        found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        paths = [path for path in found if path.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES and not path.is_dir()]
    if not paths:
        raise UserError(f"There is no image at {source}, and no video.")
    if (videos := list(filter(is_video, paths))) and not find_spec("av"):
        if videos == paths:
            raise UserError(f"{videos[0]} is a video. {NEEDS_PYAV}")
        log.warning(f"Left out: {some(videos, most=3)}. {NEEDS_PYAV}")
        paths = [path for path in paths if not is_video(path)]
    if animated := list(filter(is_animated, paths)):
        log.info(
            f"Only the first of several frames is read: {some(animated, most=3)}. "
            "docs/prediction.md shows under 'Animated images' how to detect in each."
        )
    return paths


def _source_folder(source: Path) -> Path:
    """Return the folder itself, a file's parent, or a glob's folders before its first wildcard."""
    source = source.expanduser()
    if source.exists():
        return source if source.is_dir() else source.parent
    return Path(*takewhile(lambda part: not glob.has_magic(part), source.parts))


def _image_ids(paths: list[Path]) -> list[int]:
    """Return the files' own numbers where they are named as COCO's are, or else their places in the list, from 1."""
    numbers = [int(path.stem) for path in paths if path.stem.isdecimal()]
    return numbers if len(set(numbers)) == len(paths) else list(range(1, len(paths) + 1))
