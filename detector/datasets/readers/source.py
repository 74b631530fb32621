"""What a reader is given, and what it returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detector.config.data import DataConfig
from detector.datasets.annotations import Annotations, clean_name
from detector.datasets.problems import Problems

IMAGE_FOLDER = "image_folder"  # the key under which our labels record it, as a path from their own folder
_OUTLINE_NOTE = "polygons, masks and other outlines, given the box around them"


class Source(NamedTuple):
    """Where one split's annotations are."""

    format: str
    path: Path
    subset: str = ""  # the split to take, should the file hold several
    settings: Path | None = None  # for a folder of YOLO images, the file that names its classes


@dataclass(frozen=True)
class Reading:
    """The settings for reading one source, and the record of what was read and repaired."""

    config: DataConfig
    images_key: str = "data.images"  # for messages
    named_folder: Path | None = None  # that key's value
    likely_folders: Sequence[Path] = ()  # where the images are looked for without it
    problems: Problems = field(default_factory=Problems)
    files_read: set[Path] = field(default_factory=set)
    folders_read: set[Path] = field(default_factory=set)  # those whose every label should have been read
    masks: bool = False  # the model has masks
    keeps_outlines: bool = False  # with masks or rotated boxes, or so that check-data can tell of them
    keypoints: bool = False  # the model has keypoints
    rotated: bool = False  # the model has rotated boxes

    @property
    def mask_problems(self) -> Problems:
        """Where faults of masks are counted. Those go unsaid for a model without masks."""
        return self.problems if self.masks else Problems()

    def note_outline(self, where: object, kind: str = _OUTLINE_NOTE) -> None:
        """Count an outline, if only its box is used."""
        if not (self.masks or self.rotated):
            self.problems.add(kind, where)

    def note_rotated(self, where: object) -> None:
        if not self.rotated:
            self.problems.add(
                "rotated boxes, given the upright box around them (model.rotated=true learns them)", where
            )

    def note_keypoints(self, where: object, count: int = 1) -> None:
        if not self.keypoints:
            self.problems.add(
                "objects with keypoints, read without them (model.keypoints=true learns them)", where, count
            )

    def is_named(self, name: str) -> bool:
        """Tell whether data.classes or data.rename names this class, so that the user takes it for one."""
        return clean_name(name) in (
            clean_name(str(one)) for one in (*(self.config.classes or ()), *(self.config.rename or ()))
        )

    @property
    def image_folders(self) -> Sequence[Path]:
        return [self.named_folder] if self.named_folder else self.likely_folders

    def with_recorded(self, home: Path, image_folder: object) -> Sequence[Path]:
        """Return the likely folders, led by the one that `predict` recorded with the labels in `home`, if any."""
        is_path = isinstance(image_folder, str) and "\0" not in image_folder
        return [Path(os.path.realpath(home / str(image_folder))), *self.likely_folders] if is_path else ()


class Parsed(NamedTuple):
    """What a source says, before any image is opened."""

    annotations: Annotations  # with the images' names as written
    other_names: Sequence[str] = ()  # for each image a second name, tried if the first leads nowhere
    normalised: bool = False  # the boxes are in fractions of their image's size
    likely_folders: Sequence[Path] = ()  # where to look for the images, if the reader knows better than `Reading`
    located: bool = False  # the names are paths already, because the labels were found from the images
