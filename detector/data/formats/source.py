"""What a reader is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detector.config.data import DataConfig
from detector.data.annotations import Annotations
from detector.data.problems import Problems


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
    masks: bool = False  # whether the objects' outlines are kept

    @property
    def image_folders(self) -> Sequence[Path]:
        return [self.named_folder] if self.named_folder else self.likely_folders


class Parsed(NamedTuple):
    """What a source says, before any image is opened."""

    annotations: Annotations  # with the images' names as written
    other_names: Sequence[str] = ()  # for each image a second name, tried if the first leads nowhere
    normalised: bool = False  # the boxes are in fractions of their image's size
    likely_folders: Sequence[Path] = ()  # where to look for the images, if the reader knows better than `Reading`
    located: bool = False  # the names are paths already, because the labels were found from the images
